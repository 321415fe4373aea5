"""What each operator is, in one module per family."""

from infini.ops._operators import activation, arithmetic, matrix, movement, norm
from infini.ops._operators.declaration import Declaration

DECLARATIONS: dict[str, Declaration] = {
    declaration.name: declaration
    for family in (arithmetic, movement, matrix, norm, activation)
    for declaration in family.DECLARATIONS
}
