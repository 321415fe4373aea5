"""How the native router forwards one form of call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from infini.ops._dispatch.aten.forms import Binding, Form, converted, overloads_taking
from infini.ops._dispatch.aten.running import PLAIN_TYPES
from infini.ops._dispatch.aten.schemas import Argument, Overload
from infini.ops.declare._binding import CONTROLS

_MAX_ARGUMENTS = 32
_BINDINGS = ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft")

# A position among the call's values or -1, how often to repeat a lone number, and a constant.
Source = tuple[int, int, Any]


class Route(NamedTuple):
    probe: int = -1  # The position of the value whose device the route is for.
    target: Any = None  # `None` leaves the call to Python.
    sources: Sequence[Source] = ()
    keywords: tuple[str, ...] = ()  # Of the last sources. For torch, all outputs are one.
    keyed: int = 0  # A bit for each source whose value may bear on the outputs' shapes.
    first_output: int = 0
    outputs: int = 0
    is_torchs: bool = True
    in_place: bool = False  # The output may be an input itself.


def torch_binding(operator: Any) -> Any:
    """It is several times quicker to call than the overload itself."""
    name = operator._schema.name.removeprefix("aten::")
    modules = (getattr(torch._C, module, None) for module in _BINDINGS)
    return next(filter(None, (getattr(module, name, None) for module in modules)), None)


def _is_one_pass(overload: Overload) -> bool:
    """Torch generates its in-place form from the same kernel."""
    key = "CompositeExplicitAutogradNonFunctional"
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.allocating.name(), key))


def _source(argument: Argument, position: int, given: Sequence[Any]) -> Source | None:
    if position < 0:
        return -1, 0, argument.default
    value = given[position]
    if value is None or isinstance(value, (list, tuple)):
        return position, 0, None
    if argument.kind == "Tensor":
        return (position, 0, None) if type(value) in PLAIN_TYPES else None
    if argument.size:
        return (position, argument.size, None) if type(value) in (int, float) else None
    is_kept = converted(argument, value) is value and argument.kind != "Device"
    return (position, 0, None) if is_kept else None


def _for_torch(source: Source) -> Source:
    """It takes a number for a list of one, and reads that sooner."""
    position, copies, constant = source
    return position, 0 if copies == 1 else copies, constant


def probe_of(binding: Binding, given: Sequence[Any]) -> int:
    for argument, position, _ in binding.sources:
        if argument.kind == "Tensor" and position >= 0 and given[position] is not None:
            return position
    return -1


class Routing:
    """The routes that one call could take."""

    def __init__(
        self,
        forms: Sequence[Form],
        binding: Binding,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        given = [*args, *kwargs.values()]
        self._overload: Overload = binding.overload
        self.closed = Route(probe_of(binding, given))
        self._controls = {n: len(args) + i for i, n in enumerate(kwargs) if n in CONTROLS}
        self._sources = {a.name: _source(a, position, given) for a, position, _ in binding.sources}
        outputs = binding.sources[len(self._overload.inputs) :]
        self._outputs = sum(p >= 0 and given[p] is not None for _, p, _ in outputs)
        self._is_possible = (
            None not in self._sources.values()
            and len(self._sources) + len(self._controls) <= _MAX_ARGUMENTS
            and self._outputs in (0, len(outputs))
            and all(argument.size is None for argument in self._overload.outputs)
            and overloads_taking(forms, args, kwargs) <= 1
        )

    def to_operator(self, operator: Any, names: Sequence[str]) -> Route:
        """`names` are its parameters'."""
        if not self._is_possible:
            return self.closed
        sources = [self._sources[name] for name in names]
        controls = [(position, 0, None) for position in self._controls.values()]
        return self.closed._replace(
            target=operator,
            sources=[*filter(None, sources), *controls],
            keywords=tuple(self._controls),
            first_output=len(names) - len(self._overload.outputs),
            outputs=self._outputs,
            is_torchs=False,
        )

    def to_torch(self) -> Route:
        overload = self._overload
        can_write = overload.is_pointwise or overload.writes_on
        if not self._is_possible or self._controls or (self._outputs and not can_write):
            return self.closed
        inputs = overload.inputs if self._outputs else overload.twin_inputs
        sources = {name: _for_torch(source) for name, source in self._sources.items() if source}
        passed = [a for a in inputs if a.keyword is None or sources[a.name][0] >= 0]
        is_free = overload.is_pointwise
        outputs = [self._sources[argument.name] for argument in overload.outputs[: self._outputs]]
        return self.closed._replace(
            target=torch_binding(overload.writing if self._outputs else overload.allocating),
            sources=[*(sources[argument.name] for argument in passed), *filter(None, outputs)],
            keywords=(*(a.keyword for a in passed if a.keyword), *["out"] * bool(outputs)),
            keyed=sum(1 << i for i, a in enumerate(passed) if not is_free and a.kind != "Tensor"),
            first_output=len(passed),
            in_place=self._outputs == 1 and overload.is_pointwise and _is_one_pass(overload),
            outputs=self._outputs,
        )
