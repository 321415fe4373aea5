"""Orders candidates by time, given a way to sample each."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

Name = TypeVar("Name")

ROUNDS = 9
MIN_ROUNDS = 3
MARGIN = 0.02
# A candidate whose best sample is this much over the leader's median is sampled no further.
HOPELESS = 1.15
# Rounds past `MIN_ROUNDS` are skipped once the samples add up to this many seconds.
TIME_BUDGET = 0.5


def race(
    samplers: Mapping[Name, Callable[[], float]], favourite: Name | None, rounds: int | None = None
) -> dict[Name, float]:
    """Median seconds, best first. `favourite` leads unless it is beaten repeatedly by `MARGIN`.

    Samples are interleaved, so that a change of clock speed or load falls on all alike. Explicit
    `rounds` are all run.
    """
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    running = list(samplers)
    for done in range(1, (rounds or ROUNDS) + 1):
        for name in running if done % 2 else reversed(running):
            samples[name].append(samplers[name]())
        if rounds is not None or done < MIN_ROUNDS:
            continue
        best = min(statistics.median(samples[name]) for name in running)
        running = [name for name in running if min(samples[name]) <= best * HOPELESS]
        if len(running) == 1 or sum(map(sum, samples.values())) > TIME_BUDGET:
            break

    medians = {name: statistics.median(times) for name, times in samples.items()}
    order = sorted(medians, key=medians.__getitem__)
    if favourite is not None and favourite in samples:
        winners = [name for name in order if _beats(samples[name], samples[favourite])]
        order = list(dict.fromkeys([*winners, favourite, *order]))
    return {name: medians[name] for name in order}


def _beats(challenger: list[float], holder: list[float]) -> bool:
    bar = 1 - MARGIN
    wins = [a < b * bar for a, b in zip(challenger, holder, strict=False)]
    return 3 * sum(wins) >= 2 * len(wins) and (
        statistics.median(challenger) < statistics.median(holder) * bar
    )
