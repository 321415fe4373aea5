"""Orders candidates by time, given a way to sample each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

Name = TypeVar("Name")
Samples = dict[Name, list[float]]  # One for each round that it took part in.

ROUNDS = 11
MIN_ROUNDS = 3
MARGIN = 0.02
# A candidate this much behind the leader in every round is sampled no further.
HOPELESS = 1.15
# Rounds past `MIN_ROUNDS` are skipped after this many samples, or once they add up to this long.
SAMPLE_BUDGET = 64
TIME_BUDGET = 0.5


def race(
    samplers: Mapping[Name, Callable[[], Sequence[float]]],
    favourite: Name | None,
    rounds: int | None = None,
) -> list[dict[Name, float]]:
    """For each of the measures in a sample: median seconds, best first.

    `favourite` leads unless it is beaten repeatedly by `MARGIN`. Samples are interleaved, and
    compared only within a round, so that a change of clock speed or load falls on all alike.
    Explicit `rounds` are all run.
    """
    measures: dict[int, Samples[Name]] = {}
    running = list(samplers)
    for done in range(1, (rounds or ROUNDS) + 1):
        for name in running if done % 2 else reversed(running):
            for measure, seconds in enumerate(samplers[name]()):
                measures.setdefault(measure, {}).setdefault(name, []).append(max(seconds, 1e-12))
        if rounds is not None or done < MIN_ROUNDS:
            continue
        hopeful = [_hopeful(running, samples) for samples in measures.values()]
        running = [name for name in running if any(name in names for names in hopeful)]
        taken = [time for times in measures[0].values() for time in times]
        if max(map(len, hopeful)) == 1 or len(taken) >= SAMPLE_BUDGET or sum(taken) > TIME_BUDGET:
            break
    return [_ranked(samples, favourite) for samples in measures.values()]


def _median(values: list[float]) -> float:
    """Importing `statistics` would add 4 ms to every process."""
    ordered, middle = sorted(values), len(values) // 2
    return (ordered[middle] + ordered[~middle]) / 2


def _ratios(times: list[float], others: list[float]) -> list[float]:
    return [time / other for time, other in zip(times, others, strict=False)]


def _ordered(names: Collection[Name], samples: Samples[Name]) -> list[Name]:
    rounds = itertools.zip_longest(*(samples[name] for name in names), fillvalue=math.inf)
    best = list(map(min, rounds))
    return sorted(names, key=lambda name: _median(_ratios(samples[name], best)))


def _hopeful(names: list[Name], samples: Samples[Name]) -> list[Name]:
    leader = samples[_ordered(names, samples)[0]]
    return [name for name in names if min(_ratios(samples[name], leader)) <= HOPELESS]


def _ranked(samples: Samples[Name], favourite: Name | None) -> dict[Name, float]:
    order = _ordered(samples, samples)
    if favourite is not None:
        winners = [name for name in order if _beats(samples[name], samples[favourite])]
        order = list(dict.fromkeys([*winners, favourite, *order]))
    return {name: _median(samples[name]) for name in order}


def _beats(challenger: list[float], holder: list[float]) -> bool:
    ratios = _ratios(challenger, holder)
    return 3 * sum(ratio < 1 - MARGIN for ratio in ratios) >= 2 * len(ratios)
