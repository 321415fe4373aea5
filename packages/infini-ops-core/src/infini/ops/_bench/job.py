"""One case as `bench` runs it, whatever it came from."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from infini.ops._cases.values import random_values
from infini.ops.declare._sizes import span_bytes

# Larger tensors repeat this many values. A prime, so that no row repeats another soon.
_PERIOD = 65537

METRIC_UNITS = {
    "operator.latency": "ms",
    "operator.tensor_accuracy": "",
    "operator.flops": "TFLOPS",
    "operator.bandwidth": "GB/s",
}


class Code(enum.IntEnum):
    SUCCESS = 0
    BAD_CASE = 1
    FAILED = 2
    UNAVAILABLE = 3


class CaseError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Tensors:
    """Makes seeded tensors. On the meta device, it shows what a case needs at no cost."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    @property
    def are_real(self) -> bool:
        return self.device.type != "meta"

    def random(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> torch.Tensor:
        model = torch.empty(shape, dtype=dtype, device="meta")
        if strides is not None:
            model = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if not self.are_real:
            return model
        count = max(span_bytes(model) // dtype.itemsize, 1)
        block = random_values(min(count, _PERIOD), dtype, self.generator).to(self.device)
        return block.repeat(-(-count // len(block))).as_strided(shape, model.stride())


class Tolerance(NamedTuple):
    atol: float
    rtol: float


@dataclass(frozen=True)
class Job:
    """Holds no tensor, so that one case's are freed before the next one's are made."""

    label: str
    document: Mapping[str, Any]  # The case, as its result repeats it.
    source: str = ""  # Its file, for messages.
    problem: str | None = None  # Why it cannot run.
    operator: str = ""
    values: Callable[[Tensors], list[Any]] | None = None  # Of every parameter.
    device: str | None = None
    slot: int | None = None
    warmup: int | None = None
    iterations: int | None = None
    tolerance: Tolerance | None = None
    metrics: Sequence[str] = tuple(METRIC_UNITS)
    switches: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
