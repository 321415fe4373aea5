"""Slot 9 beside slot 10, both pinned, by the methods of `host_time.py` and `throughput.py`.

It needs `ninetoothed`.
"""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterator
from typing import Any

import torch
from host_time import microseconds, randn
from report import Row, print_table
from throughput import ROWS, WIDTH, seconds
from torch import Tensor

import infini.ops as ops

SLOTS = [ops.Config(implementation_index=index, strict=True) for index in (9, 10)]


def cases(rows: int) -> Iterator[tuple[str, Any, tuple[Tensor, ...]]]:
    a, b, out = (randn(rows, WIDTH) for _ in range(3))
    yield "add", ops.add, (a, b, out)
    yield "rms_norm", ops.rms_norm, (a, randn(WIDTH), out)
    yield "rms_norm, rows of 128", ops.rms_norm, (a.view(-1, 128), randn(128), out.view(-1, 128))
    yield "silu_and_mul", ops.silu_and_mul, (a, randn(rows, WIDTH // 2))


def bandwidth_rows() -> Iterator[Row]:
    for label, operator, tensors in cases(ROWS):
        sides = [functools.partial(operator, *tensors, config=slot) for slot in SLOTS]
        torch.testing.assert_close(*(side().clone() for side in sides))
        nine, ten = (sum(t.nbytes for t in tensors) / time / 1e12 for time in seconds(*sides))
        yield Row(label, f"{nine:.2f} TB/s", f"{ten:.2f} TB/s", nine / ten)


def host_rows() -> Iterator[Row]:
    statements = tuple(f"operator(*tensors, config=slots[{i}])" for i in range(len(SLOTS)))
    for label, operator, tensors in cases(1):
        names = {"operator": operator, "tensors": tensors, "slots": SLOTS}
        nine, ten = microseconds(statements, names, 1)
        yield Row(label, f"{nine:.2f} us", f"{ten:.2f} us", nine / ten)


if __name__ == "__main__":
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("ninetoothed", "triton"))
    machine = ", ".join([torch.cuda.get_device_name(), *versions])
    print_table(
        f"Slot 9's bandwidth over 10's at [{ROWS}, {WIDTH}]: {machine}", [*bandwidth_rows()]
    )
    print_table(f"Its host time over 10's at [1, {WIDTH}]", [*host_rows()])
