"""What there is to check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from infini.ops._config import TORCH_SLOT
from infini.ops._errors import ArgumentValueError
from infini.ops._registry.platform import Platform
from infini.ops._registry.plugin import Plugin
from infini.ops._registry.registry import REGISTRY


@dataclass(frozen=True)
class Subject:
    """One filled slot."""

    backend: str
    device: torch.device
    operator: str
    index: int

    def __str__(self) -> str:
        return f"{self.backend}-{self.device.type}-{self.operator}-slot{self.index}"


def chosen_plugins(backend: str | None) -> list[Plugin]:
    plugins = list(REGISTRY.plugins())
    chosen = [p for p in plugins if backend is None or p.name.lower() == backend.lower()]
    if not chosen:
        names = ", ".join(plugin.name for plugin in plugins)
        raise ArgumentValueError(f"no backend is named `{backend}`; the installed ones are {names}")
    return chosen


def served_platforms(plugin: Plugin) -> list[Platform]:
    """The first of each device type."""
    served = [p for p in REGISTRY.platforms_for(plugin) if plugin.backend in p.backends]
    return list({p.device.type: p for p in reversed(served)}.values())


def subjects(backend: str | None = None, operators: Sequence[str] = ()) -> list[Subject]:
    """The slots of that backend, or of all, on the first device of each type.

    Slot 8 is among them for the operators that it declares. `operators` keeps to those with these
    names or families. Raises if there is none, so that nothing passes for lack of a device.
    """
    found, refusals, chosen = [], [], chosen_plugins(backend)
    for plugin in chosen:
        host = torch.device("cpu")
        if not (plugin.failure or plugin.unavailable):
            found += [Subject("torch", host, d.name, TORCH_SLOT) for d in plugin.operators]
        for platform in served_platforms(plugin):
            assert plugin.backend is not None
            refusals += platform.refusals(plugin.backend)
            found += [
                Subject(plugin.name, platform.device, slot.implementation.operator, slot.index)
                for slot in platform.slots_of(plugin.backend)
            ]
    if operators:
        names = {declaration.name for declaration in REGISTRY.declarations(operators)}
        found = [subject for subject in found if subject.operator in names]
    if not found:
        reasons = (chosen[0].unavailable, chosen[0].failure, *refusals)
        reason = next(filter(None, reasons), "see `infini-ops list-backends`")
        raise ArgumentValueError(f"backend `{backend}` fills no slot here: {reason}")
    return list(dict.fromkeys(found))
