"""Kernel throughput on the GPU: bandwidth beside a device copy, and `gemm` beside torch.

Bandwidth counts each byte read or written once. Each sample is 10 calls between two events, on
random bf16 data; the two sides alternate, and the medians of 21 samples are compared.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from time import sleep
from typing import Any

import torch
from host_time import randn
from report import Row, print_table

import infini.ops as ops

ROWS, WIDTH = 32768, 4096
SIDE = 8192
CALLS = 10
SAMPLES = 21


def seconds(
    *functions: Callable[[], object], calls: int = CALLS, pause: float = 0, samples: int = SAMPLES
) -> list[float]:
    taken: list[list[float]] = [[] for _ in functions]
    for turn in range(samples):
        sides = list(zip(functions, taken, strict=True))
        for function, times in sides if turn % 2 else reversed(sides):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            sleep(pause)
            function()
            start.record()
            for _ in range(calls):
                function()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3 / calls)
    return [statistics.median(times) for times in taken]


def slot_of(operator: Any, *arguments: Any) -> str:
    choice = ops.explain(operator, *arguments)
    return f"slot {choice.implementation_index}"


def bandwidth_rows() -> list[Row]:
    a, b, out = (randn(ROWS, WIDTH) for _ in range(3))
    row, wide = randn(WIDTH), torch.empty(ROWS, WIDTH, device="cuda")
    halves = [randn(ROWS, WIDTH // 2) for _ in range(2)]
    ours, triton = (ops.Config(implementation_index=index, strict=True) for index in (0, 10))

    def measure(
        case: str, operator: Any, *arguments: Any, bars: tuple[float, float] = (0.93, 1.0)
    ) -> Row:
        moved = sum(
            tensor.numel() * tensor.element_size()
            for value in arguments
            for tensor in (value if isinstance(value, list) else [value])
            if torch.is_tensor(tensor)
        )
        call = functools.partial(operator, *arguments)
        tuned, pinned, copy = seconds(call, lambda: call(config=ours), lambda: out.copy_(a))
        rate, ceiling = moved / tuned / 1e12, 2 * a.numel() * a.element_size() / copy / 1e12
        detail = f"{rate:.2f} TB/s in {slot_of(operator, *arguments)}"
        detail += f"; {moved / pinned / 1e12:.2f} pinned to 0"
        if operator in (ops.layer_norm, ops.gelu_and_mul):
            detail += f"; {moved / seconds(lambda: call(config=triton))[0] / 1e12:.2f} to 10"
        return Row(case, detail, f"{ceiling:.2f} TB/s", rate / ceiling, *bars)

    return [
        measure("add", ops.add, a, b, out),
        measure("add, one row broadcast", ops.add, a, row, out),
        measure("cast to fp32", ops.cast, a, wide),
        measure("cast from fp32", ops.cast, wide, out),
        measure("cast to fp16", ops.cast, a, out.view(torch.float16)),
        measure("cat, dimension 0", ops.cat, [a[: ROWS // 2], b[: ROWS // 2]], 0, out),
        measure("cat, dimension 1", ops.cat, halves, 1, out),
        measure("rms_norm", ops.rms_norm, a, row, out),
        measure("layer_norm", ops.layer_norm, a, row, row, 1e-5, out, bars=(0.92, 1.0)),
        measure("silu_and_mul", ops.silu_and_mul, a, halves[0]),
        *(
            measure(f"gelu_and_mul, {form}", ops.gelu_and_mul, a, form, halves[0], bars=(0.92, 1.0))
            for form in ("none", "tanh")
        ),
        measure(
            "copy, transposing", ops.copy, a.T, False, out.view(WIDTH, ROWS), bars=(0.80, 0.95)
        ),
        measure(
            "copy, transposing back", ops.copy, a.view(WIDTH, ROWS).T, False, out, bars=(0.80, 0.95)
        ),
    ]


def gemm_rows() -> list[Row]:
    a, b, out = (randn(SIDE, SIDE) for _ in range(3))
    cublaslt = ops.Config(implementation_index=1, strict=True)
    tuned, pinned, theirs = (
        2 * SIDE**3 / time / 1e12
        for time in seconds(
            lambda: ops.gemm(a, b, out),
            lambda: ops.gemm(a, b, out, config=cublaslt),
            lambda: torch.mm(a, b, out=out),
        )
    )
    detail = f"{tuned:.0f} TFLOP/s in {slot_of(ops.gemm, a, b, out)}; {pinned:.0f} pinned to 1"
    return [Row(f"gemm {SIDE}^3", detail, f"{theirs:.0f} TFLOP/s", tuned / theirs, 0.97, 1.02)]


def main() -> None:
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print_table(f"Tuned bandwidth over a copy's at [{ROWS}, {WIDTH}]: {machine}", bandwidth_rows())
    print_table("Tuned rate over torch's", gemm_rows())


if __name__ == "__main__":
    main()
