"""The candidates of one tuning."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from infini.ops._registry.platform import Platform
from infini.ops._registry.search import Search
from infini.ops._registry.slot import Candidate, Slot
from infini.ops.declare._call import Call
from infini.ops.tuning._entry import Outcome, name_of

# Seconds that a first call may spend in `prepare`, which is where kernels are compiled.
COMPILE_BUDGET = 2.0


@dataclass
class Field:
    candidates: dict[Outcome, Candidate] = field(default_factory=dict)
    failures: dict[Outcome, str] = field(default_factory=dict)  # Those that did not compile.
    is_partial: bool = False

    def enter(self, call: Call, slot: Slot, variant: str) -> bool:
        name, prepared = name_of(slot, variant), slot.prepare(call, variant)
        if isinstance(prepared, Candidate):
            self.candidates[name] = prepared
        elif slot.compiles:
            self.failures[name] = prepared
        return isinstance(prepared, Candidate)


def requested(call: Call, slot: Slot, search: Search) -> Field:
    """Those that the call's options name, however long they take to compile."""
    entrants = Field()
    for variant in search.variants:
        entrants.enter(call, slot, variant)
    if not entrants.candidates:  # Nothing to store: the cause may pass, as a full disk does.
        raise RuntimeError(next(iter(entrants.failures.values())))
    return entrants


def _names(listing: Callable[[Call], list[str]], call: Call) -> list[str]:
    with contextlib.suppress(Exception):  # The plain variant still competes.
        return listing(call)
    return []


def offered(call: Call, platform: Platform, thorough: bool) -> Field:
    """Each slot's plain variant, then others for as long as the budget allows.

    A compilation cannot be interrupted, so none begins that would overrun if it took as long as
    the slowest so far.
    """
    entrants, started, slowest = Field(), time.perf_counter(), 0.0

    def enter(slot: Slot, variant: str) -> bool:
        nonlocal slowest
        before = time.perf_counter()
        entered = entrants.enter(call, slot, variant)
        slowest = max(slowest, time.perf_counter() - before)
        return entered

    slots = platform.slots[call.operator].values()
    for slot in [slot for slot in slots if not slot.declines(call) and enter(slot, "")]:
        variants, extra = _names(slot.variants, call), _names(slot.extra_variants, call)
        entrants.is_partial |= bool(extra) and not thorough
        for variant in dict.fromkeys(variants + extra) if thorough else variants:
            if thorough or time.perf_counter() - started + slowest <= COMPILE_BUDGET:
                enter(slot, variant)
            else:
                entrants.is_partial = True
    entrants.is_partial |= bool(entrants.failures) and not thorough
    return entrants
