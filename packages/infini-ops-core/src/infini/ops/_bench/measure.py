"""Runs one case: its accuracy, its slot, and its time beside eager torch."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import infini.ops as ops
from infini.ops._bench.workloads import Case
from infini.ops._errors import ArgumentValueError, describe
from infini.ops._operators.accuracy import mismatch
from infini.ops._operators.binding import bind
from infini.ops._operators.checking import check
from infini.ops.plugin._platform import Platform
from infini.ops.tuning._queries import describe_call

_ROUNDS = 7
_ROUND_SECONDS = 0.02
_MAX_CALLS = 500


def _rms_norm(input: Any, weight: Any, eps: float, out: Any) -> Any:
    if hasattr(functional, "rms_norm"):
        return torch.rms_norm(input, weight.shape, weight, eps)
    return input * (input.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _silu_and_mul(input: Any, out: Any) -> Any:
    gate, value = input.chunk(2, -1)
    return torch.mul(functional.silu(gate), value, out=out)


# What a torch user would write, from the canonical arguments.
_EAGER: dict[str, Callable[..., Any]] = {
    "add": lambda input, other, alpha, out: torch.add(input, other, out=out),
    "mul": lambda input, other, out: torch.mul(input, other, out=out),
    "div": lambda input, other, mode, out: torch.div(input, other, out=out),
    "cast": lambda input, out: out.copy_(input),
    "copy": lambda src, non_blocking, out: out.copy_(src),
    "fill": lambda input, value, out: out.fill_(value),
    "cat": lambda tensors, dim, out: torch.cat(tensors, dim, out=out),
    "rms_norm": _rms_norm,
    "silu_and_mul": _silu_and_mul,
    "linear": lambda input, weight, bias, out: functional.linear(input, weight, bias),
    "mm": lambda input, mat2, out: torch.mm(input, mat2, out=out),
    "bmm": lambda input, mat2, out: torch.bmm(input, mat2, out=out),
}


@dataclass(frozen=True)
class Measurement:
    failure: str | None
    slot: str | None = None  # `None`: the case did not run.
    error: float = math.nan
    seconds: float = math.nan
    torch_seconds: float = math.nan


def arguments_of(case: Case, platform: Platform) -> tuple[Any, ...]:
    """The canonical arguments, on seeded data, with a contiguous output."""
    device, declaration = platform.device, getattr(ops, case.operator)._declaration
    # Each input, and its fp32 copy in the reference.
    size = sum(map(math.prod, case.shapes)) * (case.dtype.itemsize + 4)
    if not platform.runtime.has_memory(device, size):
        raise MemoryError(f"it needs {size / 2**30:.1f} GiB, more than {device} has free")
    generator = torch.Generator(device).manual_seed(0)
    tensors = [
        torch.randn(shape, dtype=case.dtype, device=device, generator=generator)
        for shape in case.shapes
    ]
    values = bind(declaration, case.arrange(*tensors), case.options)
    (result,) = check(declaration, values)[1]
    out = torch.empty(result.shape, dtype=result.dtype, device=device)
    return (*values[: declaration.output_positions[0]], out)


def measure(case: Case, platform: Platform) -> Measurement:
    try:
        with platform.placement.on(None):
            return _measure(case, platform)
    except ArgumentValueError:
        raise  # A bad setting, which would fail every case.
    except Exception as error:
        return Measurement(describe(error))


def _measure(case: Case, platform: Platform) -> Measurement:
    operator, arguments = getattr(ops, case.operator), arguments_of(case, platform)
    choice = ops.explain(operator, *arguments)
    call, _ = describe_call(operator, arguments, {})
    (expected,) = operator._declaration.reference(*arguments)
    arguments[-1].fill_(math.nan)
    actual = operator(*arguments)
    failure = mismatch(actual, expected, call._tolerances[0])
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    del expected
    seconds, torch_seconds = _time_in_turn(platform, (operator, _EAGER[case.operator]), arguments)
    slot = f"{choice.implementation_index} {choice.backend}"
    return Measurement(failure, slot, float(error), seconds, torch_seconds)


def _time_in_turn(
    platform: Platform, functions: tuple[Callable[..., Any], ...], arguments: tuple[Any, ...]
) -> list[float]:
    def sample(function: Callable[..., Any], calls: int) -> float:
        def work() -> None:
            for _ in range(calls):
                function(*arguments)

        return platform.runtime.time(platform.device, work) / calls

    slowest = max(min(sample(function, 1) for _ in range(2)) for function in functions)
    calls = int(min(_MAX_CALLS, 1 + _ROUND_SECONDS / slowest))
    rounds = _ROUNDS if slowest < 10 * _ROUND_SECONDS else 1
    samples = [[sample(function, calls) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]
