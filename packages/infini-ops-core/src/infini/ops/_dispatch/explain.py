"""`explain`: which implementation a call gets, and why."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from infini.ops._config import TORCH_SLOT
from infini.ops._dispatch.selection import prepare, select
from infini.ops._interrupts import interruptible
from infini.ops._registry.registry import REGISTRY
from infini.ops._text import printable
from infini.ops.tuning._entry import Entry, Outcome
from infini.ops.tuning._manager import resolve
from infini.ops.tuning._queries import describe_call

_SOURCES = {
    "pinned": "it is pinned",
    "stored": "it is the stored choice",
    "tuned": "it was tuned just now",
    "default": "it is the default, and nothing was measured",
}


@dataclass(frozen=True)
class Explanation:
    implementation_index: int
    backend: str
    variant: str
    source: str  # "pinned", "stored", "tuned" or "default".
    timings: dict[int, float]  # Seconds per call, for each slot's leading variant.
    declined: dict[int, str]
    note: str  # Why the chosen implementation is slower to call than it could be, if it is.
    device_timings: dict[int, float] = field(default_factory=dict)  # As in a graph's replay.
    _backends: dict[int, str] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        chosen = " ".join(filter(None, (self.backend, self.variant)))
        lines = [f"Slot {self.implementation_index} ({chosen}) serves: {_SOURCES[self.source]}."]
        indices = [*sorted(self.timings, key=self.timings.__getitem__), *self.declined]
        names = {index: f"{index:>3} {self._backends.get(index, '')}" for index in indices}
        width = max(map(len, names.values()), default=0)
        lines += [f"{name:{width}}  {self._fate(index)}" for index, name in names.items()]
        lines += [f"Note: {self.note}"] * bool(self.note)
        return "\n".join(map(printable, lines))

    def _fate(self, index: int) -> str:
        if index in self.declined:
            return f"declines: {self.declined[index]}"
        seconds, torchs = self.timings[index], self.timings.get(TORCH_SLOT)
        text = f"{seconds * 1e6:9,.1f} µs"
        if torchs and seconds:
            text += f"  {torchs / seconds:6.2f} x slot {TORCH_SLOT}"
        if index in self.device_timings:
            text += f"  {self.device_timings[index] * 1e6:9,.1f} µs in a graph"
        return text


@interruptible
def explain(operator: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Selects as `operator(*args, **kwargs)` would, tuning if need be. Writes to no argument."""
    from infini.ops._dispatch.aten.operator import AtenOperator  # Not loaded at import.

    aten = getattr(operator, "_operator", operator)
    if isinstance(getattr(aten, "_target", None), AtenOperator):
        aten, args, kwargs = aten._forwarded(args, kwargs)
    if isinstance(aten, AtenOperator) and not aten._with_slots(args, kwargs):
        config = aten._check(args, kwargs)
        slot = aten._unplanned_slot(*aten._bind(args, kwargs), config)
        index, backend = (slot.index, slot.backend.name) if slot else (TORCH_SLOT, "torch")
        source = "pinned" if config.implementation_index == index else "default"
        return Explanation(index, backend, "", source, {}, {}, "")
    call, config = describe_call(aten, args, kwargs)
    platform = REGISTRY.platform(call.device)
    declined: dict[int, str] = {}

    def by_slot(outcomes: Sequence[Outcome]) -> dict[int, float]:
        best: dict[int, float] = {}
        for slot, outcome in resolve(outcomes, call, platform):
            if outcome.seconds is not None:
                best.setdefault(slot.index, outcome.seconds)
        return dict(sorted(best.items()))

    with platform.placement.on(kwargs.get("stream")):
        selection = select(call, platform, config)
        capturing = platform.placement.is_capturing()
        for slot in platform.slots[call.operator].values():
            reason = slot.declines(call) if slot.compiles else prepare(slot, call, capturing)
            if isinstance(reason, str):
                declined[slot.index] = reason
    chosen, entry = selection.candidate, selection.entry or Entry(0, ())
    timings = by_slot(entry.ranking)
    for slot, outcome in resolve(entry.rejected, call, platform):
        if slot.index not in timings:
            declined.setdefault(slot.index, outcome.reason)
    declined |= selection.declined
    declined.pop(chosen.slot.index, None)
    return Explanation(
        chosen.slot.index,
        chosen.slot.backend.name,
        chosen.variant,
        selection.source,
        timings,
        dict(sorted(declined.items())),
        getattr(chosen.runner, "note", ""),
        by_slot(entry.in_graph),
        {index: slot.backend.name for index, slot in platform.slots[call.operator].items()},
    )
