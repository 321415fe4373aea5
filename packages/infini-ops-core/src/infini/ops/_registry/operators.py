"""The operators that have been declared."""

from __future__ import annotations

from collections.abc import Callable

from infini.ops._errors import ArgumentValueError
from infini.ops.declare._declaration import Declaration
from infini.ops.declare._validation import validate

DECLARATIONS: dict[str, Declaration] = {}
# Each gives the declaration of a name, or `None`: ATen's are too many to make up front.
ON_DEMAND: list[Callable[[str], Declaration | None]] = []


def declaration_of(operator: object) -> Declaration | None:
    """Of an operator, or of a declaration itself."""
    found = getattr(operator, "_declaration", operator)
    return found if isinstance(found, Declaration) else None


def add(declaration: Declaration, is_built_in: bool = False) -> None:
    if DECLARATIONS.get(declaration.name) is declaration:
        return
    if not is_built_in:
        validate(declaration)
    if DECLARATIONS.setdefault(declaration.name, declaration) is not declaration:
        raise ArgumentValueError(
            f"`{declaration.name}` is already declared; use another name, or a new process"
        )


def find(name: str) -> Declaration | None:
    made = (make(name) for make in ON_DEMAND)
    return DECLARATIONS.get(name) or next(filter(None, made), None)
