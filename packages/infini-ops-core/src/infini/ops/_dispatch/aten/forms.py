"""The ways to call an ATen operator, and which of them a call takes.

The answer depends on keywords and types alone. Dynamo traces this module: keep it to plain Python.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from infini.ops._dispatch.aten.schemas import KINDS, Argument, Overload
from infini.ops.declare._binding import CONTROLS, SYMBOLIC_TYPES, number_type

_NUMBERS: dict[str, tuple[type, ...]] = {
    "Scalar": (bool, int, float, complex),
    "float": (int, float),
    "int": (int,),
    "bool": (bool,),
}


class Form(NamedTuple):
    overload: Overload
    positional: tuple[Argument, ...]
    is_canonical: bool

    def usage(self, name: str) -> str:
        words = [a.name if a.is_required else f"{a.name}={_shown(a)}" for a in self.positional]
        rest = [f"{a.name}=None" for a in self.overload.inputs if a.kind == "Generator"]
        return f"{name}({', '.join(words + ['*'] * bool(rest) + rest)})"


def _shown(argument: Argument) -> str:
    is_code = argument.kind in ("ScalarType", "Layout", "MemoryFormat")
    return "..." if is_code and argument.default is not None else repr(argument.default)


class Binding(NamedTuple):
    overload: Overload
    # For each input and then each output: its position among the call's values, or -1 for its
    # default, and whether it needs `converted`.
    sources: tuple[tuple[Argument, int, bool], ...]


def forms_of(overloads: Sequence[Overload]) -> list[Form]:
    """In the order to try them."""
    originals = [[a for a in overload.inputs if a.kind != "Generator"] for overload in overloads]
    taken = [[argument.kind for argument in inputs] for inputs in originals]
    forms = []
    for overload, inputs in zip(overloads, originals, strict=True):
        reordered = sorted(inputs, key=lambda argument: argument.kind != "Tensor")
        # With its tensor first, `pow(2, x)` would be `pow(x, 2)`.
        is_new = [argument.kind for argument in reordered] not in taken
        if is_new:
            forms.append(Form(overload, (*reordered, *overload.outputs), True))
        forms.append(Form(overload, (*inputs, *overload.outputs), not is_new))
    return sorted(forms, key=lambda form: not form.is_canonical)


def _is_of_kind(kind: str, value: Any, lenient: bool) -> bool:
    if kind in _NUMBERS:
        found = number_type(value)
        return found in _NUMBERS[kind] or (lenient and kind == "bool" and found is int)
    return isinstance(value, KINDS[kind]) or (kind == "Device" and isinstance(value, str))


def _accepts(argument: Argument, value: Any, lenient: bool) -> bool:
    if value is None:
        return argument.is_optional or (argument.default is None and not argument.is_required)
    if lenient and argument.takes_number and number_type(value) is not None:
        return True
    if argument.size is None:
        return _is_of_kind(argument.kind, value, lenient)
    if not isinstance(value, (list, tuple)):
        return lenient and argument.size > 0 and _is_of_kind(argument.kind, value, lenient)
    return all(
        argument.has_optional_items if item is None else _is_of_kind(argument.kind, item, lenient)
        for item in value
    )


def converted(argument: Argument, value: Any) -> Any:
    """NumPy's numbers as Python's, and a lone number as a list."""
    if isinstance(value, (list, tuple)):
        return [_as_builtin(argument.kind, item) for item in value]
    value = _as_builtin(argument.kind, value)
    return [value] * argument.size if argument.size and value is not None else value


def _as_builtin(kind: str, value: Any) -> Any:
    if kind == "Device" and isinstance(value, str):
        return torch.device(value)
    if kind not in _NUMBERS or value is None or isinstance(value, SYMBOLIC_TYPES):
        return value
    builtin = bool if kind == "bool" else number_type(value)
    return value if builtin is None or type(value) is builtin else builtin(value)


def _bind(
    form: Form, args: Sequence[Any], kwargs: Mapping[str, Any], lenient: bool
) -> Binding | None:
    if len(args) > len(form.positional):
        return None
    arguments = (*form.overload.inputs, *form.overload.outputs)
    names = [argument.name for argument in arguments]
    positions = {form.positional[position].name: position for position in range(len(args))}
    for offset, name in enumerate(kwargs):
        if name in positions or not (name in names or name in CONTROLS):
            return None
        positions[name] = len(args) + offset
    given, sources = [*args, *kwargs.values()], []
    for argument in arguments:
        position = positions.get(argument.name, -1)
        if position < 0 and argument.is_required:
            return None
        if position >= 0 and not _accepts(argument, given[position], lenient):
            return None
        is_tensor = argument.kind == "Tensor" and argument.size is None
        sources.append((argument, position, position >= 0 and not is_tensor))
    return Binding(form.overload, tuple(sources))


def overloads_taking(forms: Sequence[Form], args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """How many could take calls that differ from this one only in what its lists hold."""

    def emptied(value: Any) -> Any:
        return () if isinstance(value, (list, tuple)) else value

    if not any(isinstance(value, (list, tuple)) for value in (*args, *kwargs.values())):
        return 1
    args, kwargs = list(map(emptied, args)), {name: emptied(kwargs[name]) for name in kwargs}
    takers = {
        tuple((a.kind, a.name) for a in form.overload.inputs if a.size is not None)
        for form in forms
        if _bind(form, args, kwargs, True)
    }
    return len(takers)


def find_binding(
    forms: Sequence[Form], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Binding | None:
    """A form whose every parameter is given by position wins, as a short form does."""
    whole = [form for form in forms if len(form.positional) == len(args)]
    for candidates in (whole, forms):
        for lenient in (False, True):
            for form in candidates:
                binding = _bind(form, args, kwargs, lenient)
                if binding is not None:
                    return binding
    return None
