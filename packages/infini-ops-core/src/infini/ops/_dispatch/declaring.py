"""From a declaration to the operator that users call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from infini.ops._dispatch.operator import Operator
from infini.ops._dispatch.torch_library import define
from infini.ops._errors import ArgumentTypeError
from infini.ops._registry import operators
from infini.ops.declare._declaration import Declaration, Make
from infini.ops.declare._validation import require_namespace

OPERATORS: dict[Declaration, Operator] = {}
_lock = threading.RLock()


def operator_for(declaration: Declaration) -> Operator:
    """The first call also fills `torch.ops.infini`."""
    with _lock:
        if declaration not in OPERATORS:
            operator = Operator(declaration)
            define(declaration, operator)
            OPERATORS[declaration] = operator
        return OPERATORS[declaration]


@overload
def declare(name: Declaration, /) -> Operator: ...


@overload
def declare(
    name: str,
    /,
    *,
    samples: Callable[[Make], Iterable[dict[str, Any]]],
    parameters: Mapping[str, Mapping[str, Any]] | None = None,
    **fields: Any,
) -> Callable[[Callable[..., Any]], Operator]: ...


def declare(
    name: Any, /, *, parameters: Mapping[str, Mapping[str, Any]] | None = None, **fields: Any
) -> Any:
    """Makes an operator of a `Declaration`, or of the PyTorch function that it decorates.

    Args:
        name: Such as "acme::fused_thing".
        samples: Takes `make`, and returns the keywords of valid calls, for `check` and `bench`.
        parameters: Fields of `Parameter` to set, by the parameter's name.
        fields: Fields of `Declaration`, in place of what the function implies.
    """
    if isinstance(name, Declaration):
        if parameters or fields:
            raise ArgumentTypeError(f"`{name.name}`: a `Declaration` takes no further keyword")
        operators.add(name)
        return operator_for(name)
    require_namespace(name)
    if "samples" not in fields:
        raise ArgumentTypeError(
            f"`{name}` needs `samples`, such as `lambda make: [dict(x=make(4, 64))]`"
        )

    def decorate(function: Callable[..., Any]) -> Operator:
        from infini.ops.declare._from_function import from_function  # Not loaded at import.

        operator = declare(from_function(name, function, parameters or {}, fields))
        operator._take_place_of(function)
        return operator

    return decorate
