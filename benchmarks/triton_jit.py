"""Slot 10 on the GPU, pinned, by the methods of `host_time.py` and `throughput.py`."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from host_time import microseconds, randn
from report import Row, print_table
from throughput import ROWS, WIDTH, seconds

import infini.ops as ops

SIDE = 4096
JIT = ops.Config(implementation_index=10, strict=True)


@triton.jit
def plain_add(a: tl.tensor, b: tl.tensor, out: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, i < n) + tl.load(b + i, i < n), i < n)


def host_rows() -> list[Row]:
    names: dict[str, Any] = {name: randn(1, 4096) for name in ("a", "b", "out")}
    names |= {"ops": ops, "torch": torch, "plain_add": plain_add, "jit": JIT}
    names |= {"slot0": ops.Config(implementation_index=0, strict=True)}
    names |= {"options": {"num_warps": 4, "constexprs": {"BLOCK_SIZE": 1024}}}
    statements = (
        "ops.add(a, b, out, config=jit)",
        "ops.add(a, b, out, config=options)",
        "plain_add[(4,)](a, b, out, 4096, 1024)",
        "torch.add(a, b, out=out)",
        "ops.add(a, b, out, config=slot0)",
    )
    jit, with_dict, launcher, eager, slot0 = microseconds(statements, names, 1)

    def row(case: str, ours: float, theirs: float, required: float | None = None) -> Row:
        return Row(case, f"{ours:.2f} us", f"{theirs:.2f} us", ours / theirs, required, None, True)

    return [
        row("add, over Triton's launcher", jit, launcher, 0.40),
        row("add, over torch's", jit, eager, 0.90),
        row("add, over slot 0", jit, slot0),
        row("add with a dict as `config`, over torch's", with_dict, eager, 0.90),
    ]


def bandwidth_rows() -> list[Row]:
    a, b, out = (randn(ROWS, WIDTH) for _ in range(3))

    def measure(operator: Any, case: str, *tensors: torch.Tensor) -> Row:
        ours, copy = seconds(lambda: operator(*tensors, config=JIT), lambda: out.copy_(a))
        rate, ceiling = sum(t.nbytes for t in tensors) / ours / 1e12, 2 * a.nbytes / copy / 1e12
        return Row(case, f"{rate:.2f} TB/s", f"{ceiling:.2f} TB/s", rate / ceiling, 0.90, 0.98)

    return [
        measure(ops.add, "add", a, b, out),
        measure(ops.add, "add, one row broadcast", a, randn(WIDTH), out),
        measure(ops.rms_norm, "rms_norm", a, randn(WIDTH), out),
        measure(ops.silu_and_mul, "silu_and_mul", a, randn(ROWS, WIDTH // 2)),
    ]


def matmul_row() -> Row:
    a, b, out = (randn(SIDE, SIDE) for _ in range(3))
    times = seconds(
        functools.partial(ops.matmul, a, b, out, config=JIT), lambda: torch.mm(a, b, out=out)
    )
    ours, cublas = (f"{2 * SIDE**3 / time / 1e12:.0f} TFLOP/s" for time in times)
    return Row(f"matmul {SIDE}^3, over cuBLAS", ours, cublas, times[1] / times[0], 0.80, 0.95)


def main() -> None:
    machine = f"{torch.cuda.get_device_name()}, Triton {triton.__version__}"
    print_table(f"Slot 10's host time: {machine}", host_rows())
    print_table(f"Its bandwidth over a copy's at [{ROWS}, {WIDTH}]", bandwidth_rows())
    print_table("Its rate", [matmul_row()])


if __name__ == "__main__":
    main()
