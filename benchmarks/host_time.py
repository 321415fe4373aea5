"""Host time per warm call on the GPU, beside torch.

Each sample is the wall clock over 400 calls with no synchronisation among them, which the launch
queue absorbs. The two sides alternate, and the medians of 101 samples are compared.
"""

from __future__ import annotations

import statistics
import timeit
from typing import Any

import torch
from report import Row, print_table

import infini.ops as ops

CALLS = 400
SAMPLES = 101


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def microseconds(statements: tuple[str, ...], names: dict[str, Any], each: int) -> list[float]:
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(SAMPLES + 1):
        for timer, times in zip(timers, samples, strict=True):
            torch.cuda.synchronize()
            times.append(timer.timeit(CALLS // each) / CALLS * 1e6)
    return [statistics.median(times[1:]) for times in samples]


def main() -> None:
    names: dict[str, Any] = {"ops": ops, "torch": torch, "w": randn(4096), "m": randn(4096, 4096)}
    names |= {name: randn(1, 4096) for name in ("a", "b", "out")}
    names |= {name: randn(256, 256) for name in ("p", "q", "r")}
    names["rotation"] = [[randn(rows, 4096) for _ in range(3)] for rows in range(1, 9)]
    for index in (1, 8):
        names[f"slot{index}"] = ops.Config(implementation_index=index, strict=True)
    names["handle"] = torch.cuda.current_stream().cuda_stream

    def row(case: str, ours: str, theirs: str, *targets: float, difference: bool = False) -> Row:
        mine, base = microseconds((ours, theirs), names, 8 if "rotation" in ours else 1)
        figure = mine - base if difference else mine / base
        required, goal = targets or (None, None)
        return Row(case, f"{mine:.2f} us", f"{base:.2f} us", figure, required, goal, True)

    add, loop = "torch.add(a, b, out=out)", "for a, b, out in rotation: "
    rows = [
        row("add", "ops.add(a, b, out)", add, 0.85, 0.65),
        row("rms_norm", "ops.rms_norm(a, w, out)", add, 0.85, 0.65),
        row("add, 8 shapes", loop + "ops.add(a, b, out)", loop + add, 0.92, 0.70),
        row("rms_norm, 8 shapes", loop + "ops.rms_norm(a, w, out)", loop + add, 0.92, 0.70),
        row("add, allocating", "ops.add(a, b)", "torch.add(a, b)", 1.05, 0.85),
        row("add, with `stream`", "ops.add(a, b, out, stream=handle)", add),
        row(
            "mm 1x4096x4096, slot 1",
            "ops.mm(a, m, out, config=slot1)",
            "torch.mm(a, m, out=out)",
            0.75,
            0.5,
        ),
        row(
            "mm 256x256x256, slot 1",
            "ops.mm(p, q, r, config=slot1)",
            "torch.mm(p, q, out=r)",
            0.75,
            0.5,
        ),
        row(
            "add, slot 8 (extra us)",
            "ops.add(a, b, out, config=slot8)",
            add,
            1.2,
            0.5,
            difference=True,
        ),
    ]
    print_table(
        f"Host time over torch's: {torch.cuda.get_device_name()}, torch {torch.__version__}", rows
    )


if __name__ == "__main__":
    main()
