"""Writes what follows from the declarations. With `--check`, fails if any of it is out of date."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from stubs import stub

from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare import Declaration
from infini.ops.plugin import operand_header

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "packages/infini-ops-core/src/infini/ops"
INTRODUCTION = """\
<!-- Written by `ci/derive.py`, from the declarations. -->
# Reference

Semantics are PyTorch's unless stated. [Operators](operators.md) says how they are called, and
[Transformer operators](transformer.md) has more on caches, attention and sampling.
Each heading is a family, which `--operator` takes as well as an operator's name.
"""


def row(declaration: Declaration) -> str:
    summary = declaration.summary[0].upper() + declaration.summary[1:]
    forms = "; ".join(f"`({', '.join(form.names)})`" for form in declaration.short_forms)
    text = f"{summary}. {declaration.details}".strip() + f" Also called as {forms}." * bool(forms)
    ways = (declaration.gradients, declaration.recorded, declaration.differentiates_reference)
    return f"| `{declaration.usage}` | {text} | {'Yes' if any(ways) else 'No'} |"


def reference() -> Iterator[str]:
    yield INTRODUCTION
    for family, members in itertools.groupby(DECLARATIONS.values(), lambda d: d.family):
        yield f"## {family}\n\n| Form | Computes | Gradient |\n|---|---|---|"
        yield from map(row, members)
        yield ""


def main(only_checks: bool) -> None:
    for path, text in {
        PACKAGE / "__init__.pyi": stub(),
        PACKAGE / "include/infini_ops/operands.h": operand_header(*DECLARATIONS),
        ROOT / "docs/reference.md": "\n".join(reference()),
    }.items():
        if not only_checks:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date; run `ci/derive.py`")


if __name__ == "__main__":
    main("--check" in sys.argv[1:])
