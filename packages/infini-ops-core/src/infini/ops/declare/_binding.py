"""Which argument of a call is which parameter.

The answer depends on keywords and types alone, so the native binder asks once per form of call.
Dynamo traces this module: keep it to plain Python.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare._declaration import Declaration, Kind, Parameter, ShortForm

CONTROLS = ("stream", "implementation_index", "config")
SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)

_Convert = Callable[[Any], Any]


class Source(NamedTuple):
    """Positions count the positional arguments, then the keywords; -1 is none."""

    position: int
    fallback: Any = None
    convert: _Convert | None = None
    flag_position: int = -1
    transpose_when: bool = True


def number_type(value: Any) -> type | None:
    """The builtin that a Python, NumPy or symbolic number stands for."""
    if type(value) in (int, float):
        return type(value)
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, (bool, torch.SymBool)):
        return bool
    if isinstance(value, (int, torch.SymInt, numbers.Integral)):
        return int
    if isinstance(value, (float, torch.SymFloat, numbers.Real)):
        return float
    if isinstance(value, numbers.Complex):
        return complex
    is_numpy_bool = type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")
    return bool if is_numpy_bool else None


def _accepts(kind: Kind, value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return kind in (Kind.TENSOR, Kind.OPERAND, Kind.OUTPUT, Kind.COUNT)
    if kind in (Kind.OPERAND, Kind.NUMBER):
        return number_type(value) is not None
    if kind is Kind.SETTING:
        return number_type(value) in (int, float)
    if kind in (Kind.INTEGER, Kind.COUNT):
        return number_type(value) is int
    if kind is Kind.FLAG:
        return number_type(value) in (bool, int)
    if kind in (Kind.TENSORS, Kind.PAIR, Kind.INTEGERS):
        return isinstance(value, (list, tuple))
    if kind is Kind.TEXT:
        return isinstance(value, str)
    return kind is Kind.DTYPE and isinstance(value, torch.dtype)


def _is_default(parameter: Parameter, value: Any) -> bool:
    return value is None and (parameter.default is None or parameter.none_is_default)


def _fits(
    declaration: Declaration, form: ShortForm, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    if form.least is None:
        if len(args) != len(form.names) or not all(name in CONTROLS for name in kwargs):
            return False
    elif not form.least <= len(args) <= len(form.names) or args[form.least - 1] is None:
        return False
    parameters = {parameter.name: parameter for parameter in declaration.parameters}
    for name, value in zip(form.names, args):  # noqa: B905
        parameter = parameters.get(name)
        kind = Kind.FLAG if parameter is None else parameter.kind
        omitted = parameter is not None and (
            _is_default(parameter, value) or (value is None and parameter.nullable)
        )
        if not (_accepts(kind, value) or (omitted and kind is not Kind.OUTPUT)):
            return False
    return True


def _refuse(declaration: Declaration, problem: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"`{declaration.name}`: {problem}; call it as `{declaration.usage}`")


def _positions(
    declaration: Declaration, order: Sequence[str], count: int, keywords: Sequence[str]
) -> dict[str, int]:
    names, most = [parameter.name for parameter in declaration.parameters], len(order)
    if count > most:
        raise _refuse(declaration, f"got {count} positional arguments, but takes at most {most}")
    positions = {order[position]: position for position in range(count)}
    for offset, name in enumerate(keywords):
        if name in positions:
            raise _refuse(declaration, f"`{name}` is given twice")
        if name not in names and name not in CONTROLS:
            raise _refuse(declaration, f"there is no parameter `{name}`")
        positions[name] = count + offset
    return positions


def locate(
    declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Source]:
    """Where each parameter's value comes from."""
    form = None
    for candidate in declaration.short_forms:
        if form is None and _fits(declaration, candidate, args, kwargs):
            form = candidate
    order = declaration.positional if form is None else form.names
    positions = _positions(declaration, order, len(args), list(kwargs))
    if form is not None:
        for name, original in form.aliases.items():
            positions[name] = positions[original]

    given = [*args, *kwargs.values()]
    sources = []
    for parameter in declaration.parameters:
        position = positions.get(parameter.name, -1)
        if position < 0 and parameter.is_required:
            raise _refuse(declaration, f"`{parameter.name}` is missing")
        if position < 0 or _is_default(parameter, given[position]):
            sources.append(Source(-1, parameter.default))
            continue
        value = given[position]
        if value is None and parameter.none_means is not None:
            sources.append(Source(-1, parameter.none_means))
            continue
        if not (_accepts(parameter.kind, value) or (value is None and parameter.nullable)):
            raise _refuse(
                declaration,
                f"`{parameter.name}` must be {parameter.kind.value}, not {type(value).__name__}",
            )
        if parameter.kind is Kind.COUNT and isinstance(value, torch.Tensor):
            sources.append(Source(position, None, _count_reader(declaration, parameter)))
        elif form is not None and parameter.name in form.transposes:
            flag, when = form.transposes[parameter.name]
            sources.append(Source(position, None, None, positions[flag], when))
        else:
            sources.append(Source(position, None, _converter(parameter.kind, value)))
    return sources


def _count_reader(declaration: Declaration, parameter: Parameter) -> _Convert:
    def read(tensor: torch.Tensor) -> Any:
        if tensor.numel() != 1 or tensor.is_floating_point() or tensor.is_complex():
            raise _refuse(declaration, f"`{parameter.name}` must hold one whole number")
        return tensor.long().item()

    return read


def _converter(kind: Kind, value: Any) -> _Convert | None:
    if kind not in (Kind.OPERAND, Kind.NUMBER, Kind.SETTING, Kind.INTEGER, Kind.COUNT, Kind.FLAG):
        return None
    builtin = bool if kind is Kind.FLAG else number_type(value)
    if builtin is None or type(value) is builtin or isinstance(value, SYMBOLIC_TYPES):
        return None
    return builtin


def bind(declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every parameter's value, as the native binder gives them."""
    given = [*args, *kwargs.values()]
    values = []
    for index, source in enumerate(locate(declaration, args, kwargs)):
        parameter = declaration.parameters[index]
        value = source.fallback if source.position < 0 else given[source.position]
        if source.convert is not None:
            value = source.convert(value)
        if source.flag_position >= 0 and bool(given[source.flag_position]) == source.transpose_when:
            if value.dim() < 2:
                raise ArgumentValueError(
                    f"`{declaration.name}`: `{parameter.name}` needs 2 dimensions to be transposed"
                )
            value = value.mT
        values.append(checked_items(declaration, parameter, value))
    return values


def checked_items(declaration: Declaration, parameter: Parameter, value: Any) -> Any:
    """What a list holds is no part of a call's form, so it is checked apart."""
    if value is None:
        return None
    if parameter.kind is Kind.INTEGERS:
        if not all(number_type(item) is int for item in value):
            raise _refuse(declaration, f"`{parameter.name}` must be {parameter.kind.value}")
        return tuple([item if isinstance(item, SYMBOLIC_TYPES) else int(item) for item in value])
    if parameter.kind is Kind.TENSORS:
        for item in value:
            if not isinstance(item, torch.Tensor):
                raise _refuse(declaration, f"`{parameter.name}` holds a {type(item).__name__}")
    elif parameter.kind is Kind.PAIR:
        if len(value) == 2 and parameter.none_is_default:
            value = [parameter.default[i] if value[i] is None else value[i] for i in (0, 1)]
        if len(value) != 2 or number_type(value[0]) is not int or number_type(value[1]) is not int:
            raise _refuse(declaration, f"`{parameter.name}` must be {parameter.kind.value}")
        return int(value[0]), int(value[1])
    return value
