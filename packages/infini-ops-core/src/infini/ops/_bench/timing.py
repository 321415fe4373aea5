"""Times several ways to do one thing, in turn."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from infini.ops._registry.platform import Platform

_ROUNDS = 7
_FEW_ROUNDS = 3
_ROUND_SECONDS = 0.02
_MAX_CALLS = 500


class Timing(NamedTuple):
    seconds: float  # The median over rounds, of one call.
    noise: float | None  # The rounds' interquartile range over that; `None` with too few.


def sample(platform: Platform, function: Callable[[], object], calls: int) -> float:
    def work() -> None:
        for _ in range(calls):
            function()

    return max(platform.runtime.time(platform.device, work) / max(calls, 1), 1e-12)


def _summary(samples: Sequence[float]) -> Timing:
    if len(samples) < _FEW_ROUNDS:
        return Timing(statistics.median(samples), None)
    low, median, high = statistics.quantiles(samples)
    return Timing(median, (high - low) / median)


def time_in_turn(
    platform: Platform,
    functions: Sequence[Callable[[], object]],
    warmup: int | None = None,
    iterations: int | None = None,
) -> list[Timing]:
    """Each gets exactly the calls that are asked for. Otherwise, about 20 ms in each round."""
    for function in functions:
        sample(platform, function, 1 if warmup is None else warmup)
    if iterations is None:
        estimates = [sample(platform, function, 1) for function in functions]
        calls = [int(min(_MAX_CALLS, 1 + _ROUND_SECONDS / seconds)) for seconds in estimates]
        rounds = [calls] * (_ROUNDS if max(estimates) < 10 * _ROUND_SECONDS else _FEW_ROUNDS)
    else:
        count = min(_ROUNDS, iterations)
        rounds = [[(iterations + i) // count] * len(functions) for i in range(count)]
    samples = [
        [sample(platform, *pair) for pair in zip(functions, calls, strict=True)] for calls in rounds
    ]
    return [_summary(column) for column in zip(*samples, strict=True)]
