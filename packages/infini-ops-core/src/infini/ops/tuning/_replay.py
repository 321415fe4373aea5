"""Settles the order of short kernels in real graphs.

A graph saves each kernel up to a microsecond of the gap that it leaves in a stream, and saves some
kinds of launch more than others.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping

from infini.ops.tuning._entry import Outcome
from infini.ops.tuning._sampler import Sampler
from infini.ops.tuning._store import WRITER_NAME

_MOST_SAVED_SECONDS = 2e-6
_LONGEST_SECONDS = 50e-6  # Past this the gaps hardly count.
# By which another must beat the leader. A chain of overlapping launches is that much quicker in
# some replays than in others.
_MARGIN_SECONDS = 0.25e-6


def is_alone() -> bool:
    """Waiting for the whole device raises, in any thread, while a graph is being captured."""
    return all(
        thread is threading.current_thread()
        or thread.name == WRITER_NAME
        or type(thread).__module__ == "tqdm._monitor"  # Any progress bar leaves it behind.
        for thread in threading.enumerate()
    )


def contenders(queued: Mapping[Outcome, float]) -> list[Outcome]:
    """The best variant of each slot that could win in a graph, if there are several."""
    best: dict[tuple[str, ...], Outcome] = {}
    least = min(queued.values(), default=0)
    for name, seconds in queued.items():
        if seconds <= min(least + _MOST_SAVED_SECONDS, _LONGEST_SECONDS):
            best.setdefault(name[:2], name)
    return list(best.values()) if len(best) > 1 else []


def settled(
    queued: Mapping[Outcome, float], samplers: Mapping[Outcome, Sampler], rotation: int
) -> dict[Outcome, float]:
    """`queued` as in a graph, best first. A slot's variants all save what its best one does."""
    saved: dict[tuple[str, ...], float] = {}
    for name in contenders(queued):
        if (seconds := samplers[name].replayed(rotation)) is not None:
            saved[name[:2]] = queued[name] - seconds
    if len(saved) < 2:
        return dict(queued)
    least = min(saved.values())
    times = {name: seconds - saved.get(name[:2], least) for name, seconds in queued.items()}
    leader = next(iter(queued))
    order = sorted(times, key=lambda name: times[name] - _MARGIN_SECONDS * (name == leader))
    return {name: times[name] for name in order}
