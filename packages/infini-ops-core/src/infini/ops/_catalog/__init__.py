"""Our own operators. Each module here with `DECLARATIONS` is a family."""

from __future__ import annotations

import importlib
import pkgutil

from infini.ops.declare import Declaration


def infini_ops_operators() -> list[Declaration]:
    """The hook that any package has. `infini.ops` calls this one itself, at import."""
    found = []
    for _, family, _ in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{family}")
        for declaration in getattr(module, "DECLARATIONS", ()):
            object.__setattr__(declaration, "family", family)  # A copy would slow the import.
            found.append(declaration)
    return found
