"""What each operator is, in one module per family."""

from infini.ops._operators import (
    activation,
    arithmetic,
    attention,
    embedding,
    kv_cache,
    matrix,
    movement,
    norm,
    sampling,
    softmax,
)
from infini.ops._operators.declaration import Declaration

_FAMILIES = (
    arithmetic,
    movement,
    matrix,
    activation,
    norm,
    softmax,
    embedding,
    kv_cache,
    attention,
    sampling,
)

DECLARATIONS: dict[str, Declaration] = {
    declaration.name: declaration for family in _FAMILIES for declaration in family.DECLARATIONS
}
