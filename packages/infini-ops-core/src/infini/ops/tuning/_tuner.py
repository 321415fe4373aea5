"""One tuning: gathers the candidates, checks them, and times those that are right."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from infini.ops import _torch_probes
from infini.ops._errors import describe
from infini.ops._native import Plan
from infini.ops.plugin._call import Call
from infini.ops.plugin._platform import Platform
from infini.ops.plugin._slot import TORCH_SLOT, Candidate, Slot
from infini.ops.tuning._entry import Entry, Outcome
from infini.ops.tuning._operands import Operands, span_bytes, with_cold_weights
from infini.ops.tuning._race import race
from infini.ops.tuning._verification import find_faults, is_out_of_memory

MEMORY_BUDGET = 4 << 30

_WARMUP = 2
_SAMPLE_SECONDS = 500e-6
_LONG_SECONDS = 5e-3
_MAX_BATCH = 24
# Smaller weights take less time to read than a launch does, cached or not.
_MIN_COLD_BYTES = 1 << 20


class Runs(NamedTuple):
    """Per candidate; `None` leaves it to the tuner."""

    warmup: int | None
    samples: int | None


def name_of(slot: Slot, variant: str = "") -> Outcome:
    return Outcome(slot.backend.name, slot.implementation.name, variant)


def _weight_copies(call: Call, platform: Platform) -> tuple[int, int]:
    """How many copies of the weights overflow the cache, and the bytes in each."""
    tensors = call._declaration.tensors(call.arguments)
    size = sum(span_bytes(tensor) for parameter, tensor in tensors if parameter.is_weight)
    if size < _MIN_COLD_BYTES:
        return 1, size
    return -(-2 * platform.runtime.cache_bytes(call.device) // size), size


def memory_needed(call: Call, platform: Platform) -> int:
    """The stand-ins, the reference's fp32 copy of each, and its result."""
    total = 0
    for parameter, tensor in call._declaration.tensors(call.arguments):
        widened = tensor.numel() * max(4, tensor.element_size())
        total += span_bytes(tensor) + widened * (2 if parameter.is_output else 1)
    copies, size = _weight_copies(call, platform)
    return total + (copies - 1) * size


def tune(call: Call, platform: Platform, runs: Runs) -> Entry:
    """Never touches the caller's tensors or torch's generators."""
    with (
        platform.runtime.measuring(call.device),
        torch.no_grad(),
        _torch_probes.without_autocast(),
    ):
        needed = 2 * memory_needed(call, platform)
        if not platform.runtime.has_memory(call.device, needed):
            raise MemoryError(f"tuning needs {needed / 2**30:.1f} GiB free on {call.device}")
        operands = Operands(call)
        stand_in = call._with(operands.trials()[0])
        candidates = {
            name_of(candidate.slot, candidate.variant): candidate
            for candidate in _candidates(stand_in, platform)
        }
        plans = {name: c.plan(stand_in, platform.placement) for name, c in candidates.items()}
        faults = find_faults(stand_in, operands, plans)
        sets = with_cold_weights(call, stand_in.arguments, _weight_copies(call, platform)[0])
        operand_sets = itertools.cycle(sets)
        samplers = {
            name: _Sampler(plan, operand_sets, platform, runs.warmup)
            for name, plan in plans.items()
            if name not in faults
        }
        trusted = (
            name
            for name, candidate in candidates.items()
            if name in samplers
            and candidate.slot.index <= TORCH_SLOT
            and candidate.slot.backend.hardware_tested
        )
        favourite = next(trusted, None)
        timings = race(samplers, favourite, runs.samples) if samplers else {}
    faults |= {name: sampler.fault for name, sampler in samplers.items() if sampler.fault}
    return Entry(
        round(time.time(), 3),
        tuple(
            name._replace(seconds=float(f"{seconds:.4g}"))
            for name, seconds in timings.items()
            if name not in faults
        ),
        tuple(name._replace(reason=reason[:300]) for name, reason in faults.items()),
    )


def _candidates(call: Call, platform: Platform) -> Iterator[Candidate]:
    for slot in platform.slots[call.operator].values():
        plain = slot.prepare(call)
        if isinstance(plain, str):
            continue
        yield plain
        variants: Sequence[str] = ()
        with contextlib.suppress(Exception):  # The plain variant still competes.
            variants = slot.variants(call)
        for variant in variants:
            if isinstance(prepared := slot.prepare(call, variant), Candidate):
                yield prepared


class _Sampler:
    """Times calls issued back to back, so that the slower of host and device shows."""

    def __init__(
        self,
        plan: Plan,
        operand_sets: Iterator[tuple[Any, ...]],
        platform: Platform,
        warmup: int | None,
    ) -> None:
        self._plan, self._operand_sets, self._platform = plan, operand_sets, platform
        self._warmup = _WARMUP if warmup is None else warmup
        self._estimate: float | None = None
        self.fault: str | None = None

    def __call__(self) -> float:
        try:
            if self._estimate is None:
                self._runs(self._warmup)()
                self._estimate = max(self._time(1), 1e-9)
            batch = int(min(_MAX_BATCH, 1 + _SAMPLE_SECONDS / self._estimate))
            if self._estimate < _LONG_SECONDS:
                # Undoes what the last candidate did to the caches, and keeps the device busy
                # while the first timed call is issued.
                self._runs(1 + batch // 4)()
            return self._time(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.fault = f"raised {describe(error.__cause__ or error)}"
            return 1e9  # Finite, so that ratios of it are numbers.

    def _runs(self, count: int) -> Callable[[], None]:
        operand_sets = list(itertools.islice(self._operand_sets, max(count, 1)))
        return functools.partial(self._plan.repeat, operand_sets, count)

    def _time(self, count: int) -> float:
        return self._platform.runtime.time(self._platform.device, self._runs(count)) / count
