"""What a backend imports."""

from typing import TYPE_CHECKING

from infini.ops._native import ALIGNMENT, Program, misalignment
from infini.ops._registry import operators as _operators
from infini.ops._registry.kv_cache import KVCacheLayout
from infini.ops._registry.records import Backend, Implementation, Library
from infini.ops._registry.registry import register
from infini.ops._registry.runtime import Runtime
from infini.ops._registry.triton_runtime import TritonBinary, TritonRuntime
from infini.ops.declare import Call

if TYPE_CHECKING:
    from infini.ops._registry.hooks import hookimpl
else:

    def __getattr__(name: str) -> object:
        """Pluggy would add a tenth to `import infini.ops`."""
        if name != "hookimpl":
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        from infini.ops._registry.hooks import hookimpl

        return hookimpl


def get_include() -> str:
    """The folder that holds `infini_ops_abi.h`, and the rest under `infini_ops/`."""
    from pathlib import Path

    return str(Path(__file__).parent.parent / "include")


def operand_header(*operators: object) -> str:
    """The text of a C and C++ header that names the operands of these operators, or names."""
    from infini.ops._errors import ArgumentValueError
    from infini.ops.declare import _header

    declarations = []
    for operator in operators:
        found = _operators.find(operator) if isinstance(operator, str) else operator
        if (declaration := _operators.declaration_of(found)) is None:
            raise ArgumentValueError(f"{operator!r} is neither an operator nor the name of one")
        declarations.append(declaration)
    return _header.operand_header(declarations)


__all__ = [
    "ALIGNMENT",
    "Backend",
    "Call",
    "Implementation",
    "KVCacheLayout",
    "Library",
    "Program",
    "Runtime",
    "TritonBinary",
    "TritonRuntime",
    "get_include",
    "hookimpl",
    "misalignment",
    "operand_header",
    "register",
]
