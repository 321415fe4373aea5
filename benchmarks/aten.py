"""Host time of small calls of ATen's operators, beside torch. Takes the device as its argument.

Each sample is the wall clock over 400 calls. The two sides alternate, and each figure is the median
of the ratios of 101 pairs.
"""

from __future__ import annotations

import statistics
import sys
import timeit
from typing import Any

import torch
from report import Row, print_table

import infini.ops as ops

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
CALLS = 400
SAMPLES = 101
PAIRS = {
    "exp(x)": "exp(x)",
    "exp(x, out)": "exp(x, out=out)",
    "neg(out, out)": "neg(out, out=out)",
    "maximum(x, x, out)": "maximum(x, x, out=out)",
    "sum(x, 0)": "sum(x, 0)",
    "cumsum(x, 1, out=out)": "cumsum(x, 1, out=out)",
    "stack([x, x])": "stack([x, x])",
    "topk(x, 2)": "topk(x, 2)",
    "topk(x, 2, values=values, indices=indices)": "topk(x, 2, out=(values, indices))",
}


def row(ours: str, theirs: str, names: dict[str, Any]) -> Row:
    timers = [timeit.Timer(text, globals=names) for text in (f"ops.{ours}", f"torch.{theirs}")]

    def microseconds(timer: timeit.Timer) -> float:
        if DEVICE != "cpu":
            torch.cuda.synchronize()
        return timer.timeit(CALLS) / CALLS * 1e6

    samples = [list(map(microseconds, timers)) for _ in range(SAMPLES + 1)][1:]
    mine, base = (f"{statistics.median(times):.2f} us" for times in zip(*samples, strict=True))
    return Row(ours, mine, base, statistics.median(a / b for a, b in samples), 1.25, None, True)


def main() -> None:
    x, out = torch.randn(2, 4, 8, device=DEVICE)
    values, indices = x.topk(2)
    names = {"ops": ops, "torch": torch, "x": x, "out": out, "values": values, "indices": indices}
    machine = "CPU" if DEVICE == "cpu" else torch.cuda.get_device_name()
    rows = [row(ours, theirs, names) for ours, theirs in PAIRS.items()]
    print_table(f"Host time over torch's: {machine}, torch {torch.__version__}", rows)


if __name__ == "__main__":
    main()
