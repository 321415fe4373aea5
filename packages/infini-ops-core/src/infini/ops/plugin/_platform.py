"""One device's backends and slots."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from infini.ops._errors import ArgumentValueError
from infini.ops._operators import DECLARATIONS
from infini.ops.plugin._call import Call
from infini.ops.plugin._kv_cache import KVCacheLayout
from infini.ops.plugin._plugin import Plugin
from infini.ops.plugin._records import Backend, Implementation
from infini.ops.plugin._runtime import Placement, Runtime
from infini.ops.plugin._search import Search
from infini.ops.plugin._slot import TORCH_SLOT, Slot
from infini.ops.plugin._triton_runtime import TritonRuntime

_OWNER_SLOTS = range(8)
_RESERVED_SLOTS = {TORCH_SLOT: "torch", 9: "ninetoothed", 10: "triton"}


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

        self.slots: dict[str, dict[int, Slot]] = {name: {} for name in DECLARATIONS}
        self.slots_by_name: dict[tuple[str, str, str], Slot] = {}
        self.refusals: dict[str, list[str]] = {backend.name: [] for backend in self.backends}
        for backend, offered in serving:
            for implementation in offered:
                operator, index = implementation.operator, implementation.index
                if reason := self._refusal(backend, implementation):
                    self.refusals[backend.name].append(f"`{operator}` in slot {index}: {reason}")
                else:
                    slot = self.slots[operator][index] = Slot(backend, implementation)
                    self.slots_by_name[operator, backend.name, implementation.name] = slot
        self.slots = {name: dict(sorted(slots.items())) for name, slots in self.slots.items()}

    def _refusal(self, backend: Backend, implementation: Implementation) -> str | None:
        index = implementation.index
        declaration = DECLARATIONS.get(implementation.operator)
        if declaration is None:
            return "this infini-ops-core has no such operator"
        if not 1 <= implementation.schema_version <= declaration.schema_version:
            return (
                f"written for schema version {implementation.schema_version}, but this "
                f"infini-ops-core has version {declaration.schema_version}"
            )
        if index in _OWNER_SLOTS and self.owner is not None and backend is not self.owner:
            return f"slots 0 to 7 belong to the device's owner, `{self.owner.name}`; use 11 to 31"
        if _RESERVED_SLOTS.get(index, backend.name) != backend.name:
            return f"the slot is reserved for `{_RESERVED_SLOTS[index]}`; use 11 to 31"
        filled = self.slots[declaration.name]
        if index in filled:
            return f"the slot is already taken by `{filled[index].backend.name}`"
        if twin := self.slots_by_name.get((declaration.name, backend.name, implementation.name)):
            return f"its slot {twin.index} is also named `{implementation.name}`"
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
