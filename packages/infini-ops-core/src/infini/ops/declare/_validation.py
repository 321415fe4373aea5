"""Refuses a declaration that the other layers could not serve."""

from __future__ import annotations

import keyword
import re

from infini.ops._errors import ArgumentValueError
from infini.ops.declare._binding import CONTROLS
from infini.ops.declare._declaration import Declaration, Kind, Parameter

MAX_PARAMETERS = 32
_WORD = r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*"
_RESERVED = (*CONTROLS, "auto_select", "strict")
_WITH_TENSORS = (Kind.TENSOR, Kind.TENSORS, Kind.OPERAND)


def require_namespace(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(f"{_WORD}::{_WORD}", name)):
        raise ArgumentValueError(
            f"an operator's name must be like 'acme::fused_thing', not {name!r}: letters, digits "
            "and single underscores, after a namespace of your own"
        )


def _problem(parameter: Parameter, earlier: tuple[Parameter, ...]) -> str | None:
    name = parameter.name
    if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
        return "is no name for a parameter"
    if name in _RESERVED or any(other.name == name for other in earlier):
        return "is a name that is taken"
    if parameter.since < max((other.since for other in earlier), default=1):
        return "must come before the parameters that were added after it"
    if parameter.since > 1 and parameter.is_required:
        return "needs a default, which is what older implementations assume"
    if parameter.since > 1 and not (parameter.is_keyed or parameter.default is None):
        return "must default to `None` or be a `Kind.SETTING`, since one plan serves every number"
    if parameter.since > 1 and parameter.is_output and not parameter.only_with:
        return "needs `only_with`, since older implementations do not write it"
    return None


def validate(declaration: Declaration) -> None:
    require_namespace(declaration.name)
    name, parameters = declaration.name, declaration.parameters
    if len(parameters) > MAX_PARAMETERS:
        raise ArgumentValueError(f"`{name}` is over the limit of {MAX_PARAMETERS} parameters")
    if not any(parameter.kind in _WITH_TENSORS for parameter in parameters):
        raise ArgumentValueError(f"`{name}` must take a tensor, which tells the device")
    if not declaration.writable:
        raise ArgumentValueError(f"`{name}` must have an output, or change a tensor")
    if not callable(declaration.samples):
        raise ArgumentValueError(
            f"`{name}`: `samples` must be like `lambda make: [dict(x=make(4, 64))]`"
        )
    for position, parameter in enumerate(parameters):
        if problem := _problem(parameter, parameters[:position]):
            raise ArgumentValueError(f"`{name}`: `{parameter.name}` {problem}")
