"""A filled slot, and the plans made from it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from infini.ops import _native
from infini.ops._config import TORCH_SLOT
from infini.ops._errors import describe
from infini.ops._registry.delivery import Delivery, without_outputs
from infini.ops._registry.records import Backend, Implementation
from infini.ops._registry.runtime import Placement
from infini.ops.declare._call import Call, Guard

# Below this, taking the GIL back could cost more than the call.
_LONG_CALL_WORK = 1 << 17


class Slot(NamedTuple):
    backend: Backend
    implementation: Implementation

    @property
    def index(self) -> int:  # type: ignore[override]
        return self.implementation.index

    @property
    def compiles(self) -> bool:
        """Whether `prepare` may take seconds."""
        return self.implementation._search is not None

    def view(self, call: Call) -> Call:
        """The call as the implementation knows it."""
        version = self.implementation.schema_version
        return call if version == call.declaration.schema_version else call._as_of(version)

    def declines(self, call: Call) -> str | None:
        declines, version = self.implementation.declines, self.implementation.schema_version
        declaration = call.declaration
        if version < declaration.schema_version and (
            newer := declaration.why_newer(call.arguments, version)
        ):
            return newer
        try:
            reason = declines and declines(self.view(call))
        except Exception as error:
            return f"raised {describe(error)}"
        return str(reason) if reason else None

    def prepare(self, call: Call, variant: str = "") -> Candidate | str:
        """A string is the reason for declining. An implementation that raises declines."""
        implementation = self.implementation
        runner: Callable[..., Any] | _native.Kernel | str | None
        if reason := self.declines(call):
            return reason
        call = self.view(call)
        try:
            if call._is_empty:
                runner = None
            elif implementation.library:
                runner = implementation.library.prepare(call, self.index, variant)
            elif implementation.prepare:
                runner = implementation.prepare(call, variant)
                if not (callable(runner) or isinstance(runner, (str, _native.Kernel))):
                    return f"its `prepare` returned {runner!r}, which is not callable"
            else:
                runner = implementation.run
            if callable(runner) and self.index != TORCH_SLOT:
                runner = without_outputs(runner, call)
        except Exception as error:
            return f"raised {describe(error)}"
        return runner if isinstance(runner, str) else Candidate(self, variant, runner)

    def variants(self, call: Call) -> list[str]:
        implementation, call = self.implementation, self.view(call)
        if implementation.variants:
            return [str(name) for name in implementation.variants(call)]
        if implementation.library:
            return implementation.library.list_variants(call, self.index)
        return []

    def extra_variants(self, call: Call) -> list[str]:
        listing = self.implementation.extra_variants
        return [str(name) for name in listing(self.view(call))] if listing else []


class Candidate(NamedTuple):
    """One variant of a slot, prepared for a call."""

    slot: Slot
    variant: str
    runner: Callable[..., Any] | _native.Kernel | None  # `None`: there is nothing to write.

    def plan(
        self, call: Call, placement: Placement, guards: Sequence[Guard] = (), traced: bool = False
    ) -> _native.Plan:
        slot, _, runner = self
        index = slot.implementation.index
        releases_gil = isinstance(runner, _native.Kernel) and (
            slot.implementation.synchronizes or (call._on_cpu and call._work >= _LONG_CALL_WORK)
        )
        outputs = []
        for position in call._omitted:
            tensor = call.arguments[position]
            outputs.append((position, tuple(tensor.shape), tensor.stride(), tensor.dtype))
        return _native.Plan(
            runner,
            len(slot.view(call).arguments),
            call.written,
            call._returned,
            placement.native,
            outputs,
            [*call._guards, *guards],
            index == TORCH_SLOT and runner is not None,
            releases_gil,
            f"`{call.operator}` failed in slot {index}",
            trace_line(call.operator, call.device, index, slot.backend.name, self.variant)
            if traced
            else None,
            Delivery(call) if call._returned else None,
        )


def trace_line(operator: str, device: object, index: int, backend: str, variant: str) -> str:
    fields = {
        "operator": operator,
        "device": str(device),
        "implementation": index,
        "backend": backend,
        "variant": variant,
    }
    return json.dumps(fields) + "\n"
