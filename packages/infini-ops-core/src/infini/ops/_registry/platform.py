"""One device's backends and slots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from infini.ops._config import TORCH_SLOT
from infini.ops._errors import ArgumentValueError
from infini.ops._registry import operators
from infini.ops._registry.kv_cache import KVCacheLayout
from infini.ops._registry.plugin import Plugin
from infini.ops._registry.records import EVERY_OPERATOR, Backend, Implementation
from infini.ops._registry.runtime import Placement, Runtime
from infini.ops._registry.search import Search
from infini.ops._registry.slot import Slot
from infini.ops._registry.triton_runtime import TritonRuntime
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Declaration

_OWNER_SLOTS = range(8)
_RESERVED_SLOTS = {TORCH_SLOT: "torch", 9: "ninetoothed", 10: "triton"}


class _Slots(dict[str, dict[int, Slot]]):
    """By operator. Each is filled on first use, since one may be declared at any time."""

    def __init__(self, fill: Callable[[str], dict[int, Slot]]) -> None:
        self._fill = fill

    def __missing__(self, operator: str) -> dict[int, Slot]:
        filled = self._fill(operator)
        return self.setdefault(operator, filled) if filled else filled


class Platform:
    def __init__(self, device: torch.device, plugins: Sequence[Plugin]) -> None:
        """Of two claims, the one earlier in `plugins` holds."""
        self.device = device

        def offers(plugins: Iterable[Plugin]) -> list[tuple[Backend, list[Implementation]]]:
            return [
                (plugin.backend, plugin.implementations or [])
                for plugin in plugins
                if plugin.backend and plugin.serves(device)
            ]

        serving = offers(plugin for plugin in plugins if not plugin.builds_on_owner)
        claimants = [backend for backend, _ in serving if backend.owns] or [
            backend for backend, offered in serving if any(i.index in _OWNER_SLOTS for i in offered)
        ]
        self.owner = claimants[0] if claimants else None
        self.runtime = (self.owner and self.owner.runtime) or Runtime()
        self.kv_cache_layout = self.owner.kv_cache_layout if self.owner else KVCacheLayout()
        serving += offers(
            plugin
            for plugin in plugins
            if plugin.builds_on_owner and not plugin.why_absent(device, self.runtime)
        )
        self.backends = [backend for backend, _ in serving]
        self.placement = Placement(self.runtime, device)

        self.slots = _Slots(self._fill)
        self._offers: dict[str, list[Slot]] = {}
        self._refused: dict[str, list[tuple[Backend, str]]] = {}
        for backend, offered in serving:
            for implementation in offered:
                offer = Slot(backend, implementation)
                self._offers.setdefault(implementation.operator, []).append(offer)

    def _fill(self, operator: str) -> dict[int, Slot]:
        declaration, filled, refused = operators.find(operator), dict[int, Slot](), []
        for backend, implementation in self._offers.get(EVERY_OPERATOR, ()):
            if backend.name == _RESERVED_SLOTS[TORCH_SLOT] and declaration:
                version = declaration.schema_version
                own = replace(implementation, operator=operator, schema_version=version)
                filled[TORCH_SLOT] = Slot(backend, own)
        for slot in self._offers.get(operator, ()):
            if reason := self._refusal(slot, declaration, filled):
                refused.append((slot.backend, f"`{operator}` in slot {slot.index}: {reason}"))
            else:
                filled[slot.index] = slot
        self._refused[operator] = refused
        return dict(sorted(filled.items()))

    def _refusal(
        self, slot: Slot, declaration: Declaration | None, filled: dict[int, Slot]
    ) -> str | None:
        (backend, implementation), index = slot, slot.index
        if declaration is None:
            return "this infini-ops-core has no such operator"
        if not 1 <= implementation.schema_version <= declaration.schema_version:
            return (
                f"written for schema version {implementation.schema_version}, but the operator "
                f"has version {declaration.schema_version}"
            )
        if index in _OWNER_SLOTS and self.owner is not None and backend is not self.owner:
            return f"slots 0 to 7 belong to the device's owner, `{self.owner.name}`; use 11 to 31"
        if _RESERVED_SLOTS.get(index, backend.name) != backend.name:
            return f"the slot is reserved for `{_RESERVED_SLOTS[index]}`; use 11 to 31"
        if index in filled:
            return f"the slot is already taken by `{filled[index].backend.name}`"
        if not (declaration.writable or implementation.run):
            return "it has no plans, so it takes only a `run` that returns its results"
        for twin in filled.values():
            if twin.backend is backend and twin.implementation.name == implementation.name:
                return f"its slot {twin.index} is also named `{implementation.name}`"
        return None

    def is_offered(self, operator: str) -> bool:
        """Whether a backend has something for it beside slot 8."""
        return operator in self._offers and len(self.slots[operator]) > 1

    def slots_of(self, backend: Backend) -> list[Slot]:
        names = dict.fromkeys([*operators.DECLARATIONS, *self._offers])
        filled = (self.slots[name] for name in names if name != EVERY_OPERATOR)
        return [slot for slots in filled for slot in slots.values() if slot.backend is backend]

    def refusals(self, backend: Backend) -> list[str]:
        self.slots_of(backend)
        lines = (pair for refused in self._refused.values() for pair in refused)
        return [line for owner, line in lines if owner is backend]

    def named(self, operator: str, backend: str, name: str) -> Slot | None:
        for slot in self.slots[operator].values():
            if slot.backend.name == backend and slot.implementation.name == name:
                return slot
        return None

    def slot(self, operator: str, index: int) -> Slot:
        filled = self.slots[operator]
        if index not in filled:
            raise ArgumentValueError(
                f"`{operator}`: `implementation_index` {index} is not a registered slot on "
                f"{self.device}; choose from {list(filled)}, or see `infini-ops list-backends`"
            )
        return filled[index]

    def defaults(self, operator: str) -> list[Slot]:
        """Those that may serve unmeasured, best first. Slot 8 comes after them."""
        found = []
        for slot in self.slots[operator].values():
            tested = self.owner if slot.backend._why_absent else slot.backend
            is_trusted = tested is not None and tested.hardware_tested
            if is_trusted and slot.implementation.unmeasured and slot.index != TORCH_SLOT:
                found.append(slot)
        return sorted(found, key=lambda slot: slot.index in _RESERVED_SLOTS)

    def search(self, call: Call) -> tuple[Slot, Search] | None:
        """The slot that takes the call's `extension`, and what that asks of it.

        With no pin it is the lowest for which the options are valid. If there is none, the error
        is raised, unless they may be meant for another kind of implementation.
        """
        if not call.extension:
            return None
        slots = list(self.slots[call.operator].values())
        if call._pin is not None:
            slots = [self.slot(call.operator, call._pin)]
        errors = []
        for slot in slots:
            if read := slot.implementation._search:
                try:
                    return slot, read(call)
                except ArgumentValueError as error:
                    errors.append(error)
        if errors and all(
            slot.compiles or slot.implementation.library or slot.index == TORCH_SLOT
            for slot in slots
        ):
            raise errors[0]
        return None

    @cached_property
    def triton(self) -> TritonRuntime | None:
        return self.runtime.triton(self.device)

    @cached_property
    def environment(self) -> tuple[tuple[str, str], ...]:
        """What a tuning result holds for."""
        facts = {str(key): str(value) for key, value in self.runtime.identity(self.device).items()}
        facts["device_type"] = self.device.type
        facts |= {f"backend.{backend.name}": backend.version for backend in self.backends}
        return tuple(sorted(facts.items()))

    def bystanders(self, operator: str) -> set[str]:
        """The names of the facts in `environment` that do not bear on that operator."""
        serving = [self.owner, *(slot.backend for slot in self.slots[operator].values())]
        return {f"backend.{b.name}" for b in self.backends if not any(b is s for s in serving)}
