"""Which implementation serves a call: the pinned, stored, freshly tuned or default one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from infini.ops._config import TORCH_SLOT, Config
from infini.ops._dispatch.patience import with_stalls_counted
from infini.ops._errors import ExecutionError, UnsupportedError
from infini.ops._registry.platform import Platform
from infini.ops._registry.runtime import Placement
from infini.ops._registry.search import Search
from infini.ops._registry.slot import Candidate, Slot
from infini.ops._text import printable
from infini.ops.declare._call import Call, Guard
from infini.ops.tuning import _manager
from infini.ops.tuning._entry import Entry, Key, Outcome

_warned_pins: set[tuple[str, torch.device, int]] = set()


@dataclass(eq=False, repr=False)
class Selection:
    candidate: Candidate
    source: str
    entry: Entry | None = None
    guards: list[Guard] = field(default_factory=list)
    declined: dict[int, str] = field(default_factory=dict)  # The slot that was asked for.
    # Any call with this signature gets the first of these slots and variants that accepts it.
    ranking: Sequence[tuple[Slot, str]] = ()
    is_eager_only: bool = False  # A graph is better off with another.
    missed: Key | None = None

    def guards_on(self, placement: Placement) -> list[Guard]:
        """With the one that holds for this signature alone."""
        return [*self.guards, *[(placement.is_capturing, False)] * self.is_eager_only]


def prepare(slot: Slot, call: Call, capturing: bool, variant: str = "") -> Candidate | str:
    if capturing and slot.implementation.synchronizes:
        return "it synchronizes with the device, which graph capture forbids"
    return slot.prepare(call, variant)


def select(call: Call, platform: Platform, config: Config) -> Selection:
    """The call's device and stream must be current."""
    is_capturing = platform.placement.is_capturing
    capturing = is_capturing()
    if found := platform.search(call):
        selection = _select_requested(call, platform, config, capturing, *found)
    elif config.implementation_index is not None:
        slot = platform.slot(call.operator, config.implementation_index)
        selection = _select_pinned(call, platform, config, capturing, slot, [""])
        selection.ranking = [(slot, "")]
    elif config.auto_select:
        selection = _select_measured(call, platform, capturing)
    else:
        selection = Selection(_default(call, platform, capturing), "default")
    # A choice made during capture is provisional, and one that synchronizes cannot enter it.
    if capturing or selection.candidate.slot.implementation.synchronizes:
        selection.guards.append((is_capturing, capturing))
        selection.ranking = ()
    return selection


def _select_requested(
    call: Call, platform: Platform, config: Config, capturing: bool, slot: Slot, search: Search
) -> Selection:
    """Among the variants that the call's options name."""
    answer = _manager.Answer()
    if search.is_measured and config.auto_select:
        answer = _manager.consult(call, platform, may_measure=not capturing)
    entry = answer.entry
    if entry is None:
        selection = _select_pinned(call, platform, config, capturing, slot, search.variants)
    elif entry.ranking:
        variants = [outcome.variant for outcome in entry.ranking]
        selection = _select_pinned(call, platform, config, capturing, slot, variants)
        if selection.candidate.slot is slot:
            selection.source = "tuned" if answer.is_fresh else "stored"
    else:
        reason = entry.rejected[0].reason if entry.rejected else "no variant passed the tuner"
        selection = _hand_over(call, platform, config, slot, reason)
    selection.entry, selection.guards = entry, answer.guards
    selection.missed = None if entry else answer.missed
    return selection


def _select_pinned(
    call: Call,
    platform: Platform,
    config: Config,
    capturing: bool,
    slot: Slot,
    variants: Sequence[str],
) -> Selection:
    reason = ""
    for variant in variants:
        prepared = prepare(slot, call, capturing, variant)
        if isinstance(prepared, Candidate):
            return Selection(prepared, "pinned")
        reason = reason or prepared
    return _hand_over(call, platform, config, slot, reason)


def _hand_over(
    call: Call, platform: Platform, config: Config, slot: Slot, reason: str
) -> Selection:
    index = slot.index
    message = f"`{call.operator}`: slot {index} (`{slot.backend.name}`) declines the call: {reason}"
    if config.strict:
        raise UnsupportedError(f"{message}; pin another slot, or turn `strict` off")
    if (call.operator, call.device, index) not in _warned_pins:
        _warned_pins.add((call.operator, call.device, index))
        warnings.warn(printable(f"{message}; slot 8 takes it"), RuntimeWarning, stacklevel=2)
    return Selection(_fallback(call, platform), "default", declined={index: reason})


def _select_measured(call: Call, platform: Platform, capturing: bool) -> Selection:
    answer = _manager.consult(call, platform, may_measure=not capturing)
    entry, guards = answer.entry, answer.guards
    if entry is None:
        default = _default(call, platform, capturing)
        return Selection(default, "default", guards=guards, missed=answer.missed)
    outcomes: Sequence[Outcome] = entry.in_graph or entry.ranking
    countdown = None
    if not capturing:
        outcomes, countdown = with_stalls_counted(entry.ranking, call)
    resolved = _manager.resolve(outcomes, call, platform)
    ranking = [(slot, outcome.variant) for slot, outcome in resolved]
    for slot, variant in ranking:
        prepared = prepare(slot, call, capturing, variant)
        if isinstance(prepared, Candidate):
            selection = Selection(prepared, "tuned" if answer.is_fresh else "stored", entry, guards)
            selection.is_eager_only = _leaders(outcomes) != _leaders(entry.in_graph or outcomes)
            if countdown:
                guards.append(countdown)
            elif outcomes is entry.ranking:
                selection.ranking = ranking
            return selection
    # Not the default slot: it may be one that the tuner found wrong.
    return Selection(_fallback(call, platform), "default", entry, guards)


def _leaders(outcomes: Sequence[Outcome]) -> list[tuple[str, ...]]:
    """Down to the first plain variant. Another may be for some sizes only."""
    count = next((i for i, outcome in enumerate(outcomes) if not outcome.variant), len(outcomes))
    return [outcome[:3] for outcome in outcomes[: count + 1]]


def _default(call: Call, platform: Platform, capturing: bool) -> Candidate:
    for slot in platform.defaults(call.operator):
        prepared = prepare(slot, call, capturing)
        if isinstance(prepared, Candidate):
            return prepared
    return _fallback(call, platform)


def _fallback(call: Call, platform: Platform) -> Candidate:
    prepared = platform.slot(call.operator, TORCH_SLOT).prepare(call)
    if isinstance(prepared, str):
        raise ExecutionError(f"`{call.operator}`: slot 8 {prepared}")
    return prepared
