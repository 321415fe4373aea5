"""What the tuner remembers."""

from __future__ import annotations

from typing import NamedTuple

from infini.ops._registry.slot import Slot

Environment = tuple[tuple[str, str], ...]


class Key(NamedTuple):
    environment: Environment
    operator: str
    signature: str


class Outcome(NamedTuple):
    """How one candidate fared. It is named, since slots and variant lists change."""

    backend: str
    implementation: str
    variant: str = ""
    seconds: float | None = None
    reason: str = ""
    shape_seconds: float | None = None  # What its first call on each shape stalls for.


def name_of(slot: Slot, variant: str = "") -> Outcome:
    return Outcome(slot.backend.name, slot.implementation.name, variant)


class Entry(NamedTuple):
    recorded: float  # Unix time.
    ranking: tuple[Outcome, ...]
    rejected: tuple[Outcome, ...] = ()
    partial: bool = False  # Some variants were left for `infini-ops tune`.
    in_graph: tuple[Outcome, ...] = ()  # By the device's time alone, where that can be measured.


Entries = dict[Key, Entry]


def merge(*sources: Entries) -> Entries:
    """The later record of each key wins, whatever the order of `sources`."""
    merged = dict(sources[0]) if sources else {}
    for source in sources[1:]:
        for key, entry in source.items():
            known = merged.setdefault(key, entry)
            if known != entry and (entry.recorded, repr(entry)) > (known.recorded, repr(known)):
                merged[key] = entry
    return merged
