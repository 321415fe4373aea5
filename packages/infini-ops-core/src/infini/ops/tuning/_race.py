"""Orders candidates by time, given a way to sample each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

Name = TypeVar("Name")

ROUNDS = 11
MIN_ROUNDS = 3
MARGIN = 0.02
# A candidate this much behind the leader in every round is sampled no further.
HOPELESS = 1.15
# Rounds past `MIN_ROUNDS` are skipped after this many samples, or once they add up to this long.
SAMPLE_BUDGET = 64
TIME_BUDGET = 0.5


def race(
    samplers: Mapping[Name, Callable[[], float]], favourite: Name | None, rounds: int | None = None
) -> dict[Name, float]:
    """Median seconds, best first. `favourite` leads unless it is beaten repeatedly by `MARGIN`.

    Samples are interleaved, and compared only within a round, so that a change of clock speed or
    load falls on all alike. Explicit `rounds` are all run.
    """
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    running, dropped = list(samplers), list[Name]()
    for done in range(1, (rounds or ROUNDS) + 1):
        for name in running if done % 2 else reversed(running):
            samples[name].append(max(samplers[name](), 1e-12))
        if rounds is not None or done < MIN_ROUNDS:
            continue
        order = _ordered(running, samples)
        hopeless = [n for n in order[1:] if min(_ratios(samples[n], samples[order[0]])) > HOPELESS]
        running, dropped = [name for name in running if name not in hopeless], hopeless + dropped
        taken = [time for times in samples.values() for time in times]
        if len(running) == 1 or len(taken) >= SAMPLE_BUDGET or sum(taken) > TIME_BUDGET:
            break

    order = _ordered(running, samples) + dropped
    if favourite is not None:
        winners = [name for name in order if _beats(samples[name], samples[favourite])]
        order = list(dict.fromkeys([*winners, favourite, *order]))
    return {name: _median(samples[name]) for name in order}


def _median(values: list[float]) -> float:
    """Importing `statistics` would add 4 ms to every process."""
    ordered, middle = sorted(values), len(values) // 2
    return (ordered[middle] + ordered[~middle]) / 2


def _ratios(times: list[float], others: list[float]) -> list[float]:
    return [time / other for time, other in zip(times, others, strict=False)]


def _ordered(names: list[Name], samples: Mapping[Name, list[float]]) -> list[Name]:
    best = [min(times) for times in zip(*(samples[name] for name in names), strict=True)]
    return sorted(names, key=lambda name: _median(_ratios(samples[name], best)))


def _beats(challenger: list[float], holder: list[float]) -> bool:
    ratios = _ratios(challenger, holder)
    return 3 * sum(ratio < 1 - MARGIN for ratio in ratios) >= 2 * len(ratios)
