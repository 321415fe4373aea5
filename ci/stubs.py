"""Prints the type stub of `infini.ops`, from the operators' declarations."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator

import infini.ops as ops
from infini.ops._operators import DECLARATIONS
from infini.ops._operators.declaration import Declaration, Kind, Parameter

HEADER = """\
# Written by `ci/stubs.py`. Some short forms have the types of a canonical call.
# mypy: disable-error-code="overload-cannot-match"

from collections.abc import Mapping
from typing import Any, TypedDict, overload

from torch import Stream, Tensor, dtype
from typing_extensions import Unpack

from infini.ops._dispatch.operator_class import OperatorClass
{imports}

class _Controls(TypedDict, total=False):
    stream: Stream | int | None
    implementation_index: int | None
    config: Config | Mapping[str, Any] | None

# The ATen operators, which follow the installed torch.
def __getattr__(name: str) -> Any: ...
"""
TYPES = {
    Kind.TENSOR: "Tensor",
    Kind.TENSORS: "list[Tensor] | tuple[Tensor, ...]",
    Kind.OPERAND: "Tensor | complex",
    Kind.NUMBER: "complex",
    Kind.SETTING: "float",
    Kind.INTEGER: "int",
    Kind.COUNT: "int",
    Kind.PAIR: "tuple[int, int] | list[int]",
    Kind.FLAG: "bool | int",
    Kind.TEXT: "str",
    Kind.DTYPE: "dtype",
    Kind.OUTPUT: "Tensor",
}


def annotated(parameter: Parameter) -> str:
    takes_none = parameter.default is None or parameter.none_is_default or parameter.nullable
    return f"{parameter.name}: {TYPES[parameter.kind]}{' | None' * takes_none}"


def returned(declaration: Declaration) -> str:
    outputs = [parameter for parameter in declaration.parameters if parameter.is_output]
    if any(parameter.only_with for parameter in outputs):
        return "Any"  # A flag decides between a tensor and a tuple.
    types = ", ".join(["Tensor"] * len(outputs))
    return f"tuple[{types}]" if len(outputs) > 1 else types or "None"


def forms(declaration: Declaration) -> Iterator[list[str]]:
    canonical, default = [], ""
    for parameter in declaration.parameters:
        if not parameter.is_required:
            default = f" = {parameter.default!r}"
        elif default:
            default = " = ..."  # No later one may lack a default.
        canonical += ["*"] * parameter.keyword_only + [annotated(parameter) + default]
    yield canonical
    words = {
        p.name: f"{p.name}: Tensor" if p.is_output else annotated(p) for p in declaration.parameters
    }
    for form in declaration.short_forms:
        yield [*(words.get(name, f"{name}: {TYPES[Kind.FLAG]}") for name in form.names), "/"]


def definitions(declaration: Declaration) -> Iterator[str]:
    signatures = list(forms(declaration))
    summary = f'\n    """Computes {declaration.summary}."""\n'
    for words in signatures:
        if len(signatures) > 1:
            yield "@overload"
        parameters = ", ".join([*words, "**controls: Unpack[_Controls]"])
        body = summary if words is signatures[0] else " ..."
        yield f"def {declaration.name}({parameters}) -> {returned(declaration)}:{body}"
    yield f"class {declaration.class_name}(OperatorClass): ..."


def stub() -> str:
    generated = {name for d in DECLARATIONS.values() for name in (d.name, d.class_name)}
    imports = "\n".join(
        f"from {getattr(getattr(ops, name), '__module__', 'infini.ops')} import {name} as {name}"
        for name in sorted(vars(ops)["__all__"])
        if name not in generated
    )
    lines = (line for declaration in DECLARATIONS.values() for line in definitions(declaration))
    text = "\n".join([HEADER.format(imports=imports), *lines])
    for command in (["check", "--quiet", "--select=I", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename=__init__.pyi"]
        text = subprocess.check_output(ruff, input=text, text=True)
    return text


if __name__ == "__main__":
    print(stub(), end="")
