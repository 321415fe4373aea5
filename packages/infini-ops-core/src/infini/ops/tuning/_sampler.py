"""Takes timing samples of one candidate."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from infini.ops._errors import describe
from infini.ops._native import Plan
from infini.ops.plugin._platform import Platform
from infini.ops.plugin._search import Search
from infini.ops.tuning._verification import is_out_of_memory

_WARMUP = 2
_SAMPLE_SECONDS = 500e-6
_LONG_SECONDS = 5e-3
_MAX_BATCH = 20
_MAX_OPERAND_SETS = 1024
_REQUESTED_SAMPLES = 5


class Runs(NamedTuple):
    """Per candidate; `None` leaves it to the tuner. Seconds win over counts."""

    warmup: int | None
    samples: int | None
    warmup_seconds: float | None = None
    sample_seconds: float | None = None

    def under(self, search: Search) -> Runs:
        runs = self._replace(warmup_seconds=search.warmup_seconds)
        if search.timed_seconds is None:
            return runs
        each = search.timed_seconds / _REQUESTED_SAMPLES
        return runs._replace(samples=_REQUESTED_SAMPLES, sample_seconds=each)


class Sampler:
    """Times calls issued back to back, so that the slower of host and device shows."""

    def __init__(
        self, plan: Plan, operand_sets: Iterator[tuple[Any, ...]], platform: Platform, runs: Runs
    ) -> None:
        self._plan, self._operand_sets, self._platform = plan, operand_sets, platform
        self._runs = runs
        self._estimate: float | None = None
        self.fault: str | None = None

    def __call__(self) -> float:
        try:
            if self._estimate is None:
                self._estimate = self._warm_up()
            if self._runs.sample_seconds is None:
                batch = int(min(_MAX_BATCH, 1 + _SAMPLE_SECONDS / self._estimate))
            else:
                batch = int(1 + self._runs.sample_seconds / self._estimate)
            if self._estimate < _LONG_SECONDS:
                # Undoes what the last candidate did to the caches, and keeps the device busy
                # while the first timed call is issued.
                self._calls(1 + batch // 4)()
            return self._time(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.fault = f"raised {describe(error.__cause__ or error)}"
            return 1e9  # Finite, so that ratios of it are numbers.

    def _warm_up(self) -> float:
        """Returns the rough time of one call."""
        count, _, seconds, _ = self._runs
        if seconds is None:
            self._calls(_WARMUP if count is None else count)()
        estimate = max(self._time(1), 1e-7)
        if seconds is not None:
            self._calls(int(seconds / estimate))()
        return estimate

    def _calls(self, count: int) -> Callable[[], None]:
        distinct = min(max(count, 1), _MAX_OPERAND_SETS)
        operand_sets = list(itertools.islice(self._operand_sets, distinct))
        return functools.partial(self._plan.repeat, operand_sets, count)

    def _time(self, count: int) -> float:
        return self._platform.runtime.time(self._platform.device, self._calls(count)) / count
