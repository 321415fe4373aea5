"""The type stub of `infini.ops`, from the operators' declarations."""

from __future__ import annotations

import subprocess
import sys
import textwrap
from collections.abc import Iterator

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._declaration import Declaration, Kind, Parameter

HEADER = """\
# Written by `ci/derive.py`. Some short forms have the types of a canonical call.
# mypy: disable-error-code="overload-cannot-match"

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, overload

from torch import Stream, Tensor, dtype
from typing_extensions import Unpack

from infini.ops._dispatch.operator_class import OperatorClass
{imports}

class _Controls(TypedDict, total=False):
    stream: Stream | int | None
    implementation_index: int | None
    config: Config | Mapping[str, Any] | None

# The ATen operators, which follow the installed torch, and the C++ InfiniOps's other forms.
def __getattr__(name: str) -> Any: ...
"""
TYPES = {
    Kind.TENSOR: "Tensor",
    Kind.TENSORS: "list[Tensor] | tuple[Tensor, ...]",
    Kind.OPERAND: "Tensor | complex",
    Kind.NUMBER: "complex",
    Kind.SETTING: "float",
    Kind.INTEGER: "int",
    Kind.COUNT: "int | Tensor",
    Kind.PAIR: "tuple[int, int] | list[int]",
    Kind.INTEGERS: "Sequence[int]",
    Kind.FLAG: "bool | int",
    Kind.TEXT: "str",
    Kind.DTYPE: "dtype",
    Kind.OUTPUT: "Tensor",
}


def annotated(parameter: Parameter, declaration: Declaration) -> str:
    takes_none = parameter.default is None or parameter.none_is_default or parameter.nullable
    takes_none |= parameter.none_means is not None
    quantized = " | QuantizedWeight" * bool(declaration.forwards and parameter.is_weight)
    return f"{parameter.name}: {TYPES[parameter.kind]}{quantized}{' | None' * takes_none}"


def returned(declaration: Declaration) -> str:
    outputs = [parameter for parameter in declaration.parameters if parameter.is_output]
    if any(parameter.only_with for parameter in outputs):
        return "Any"  # A flag decides between a tensor and a tuple.
    types = ", ".join(["Tensor"] * len(outputs))
    return f"tuple[{types}]" if len(outputs) > 1 else types or "None"


def forms(declaration: Declaration) -> Iterator[list[str]]:
    canonical, default = [], ""
    for parameter in sorted(declaration.parameters, key=lambda p: p.keyword_only):
        if not parameter.is_required:
            default = f" = {parameter.default!r}"
        elif default:
            default = " = ..."  # No later one may lack a default.
        canonical += ["*"] * (parameter.keyword_only and "*" not in canonical)
        canonical += [annotated(parameter, declaration) + default]
    yield canonical
    words = {
        p.name: f"{p.name}: Tensor" if p.is_output else annotated(p, declaration)
        for p in declaration.parameters
    }
    for form in declaration.short_forms:
        if form.least is not None:
            yield [words[name] + " = ..." * (i >= form.least) for i, name in enumerate(form.names)]
            continue
        yield [*(words.get(name, f"{name}: {TYPES[Kind.FLAG]}") for name in form.names), "/"]


def definitions(declaration: Declaration) -> Iterator[str]:
    signatures = list(forms(declaration))
    text = textwrap.fill(f"Computes {declaration.summary}.", 90, subsequent_indent="    ")
    summary = f'\n    """{text}"""\n'
    for words in signatures:
        if len(signatures) > 1:
            yield "@overload"
        parameters = ", ".join([*words, "**controls: Unpack[_Controls]"])
        body = summary if words is signatures[0] else " ..."
        yield f"def {declaration.name}({parameters}) -> {returned(declaration)}:{body}"
    yield f"class {declaration.class_name}(OperatorClass): ..."


def home_of(name: str) -> str:
    found = getattr(ops, name)
    function = type(found).__call__ if name == "declare" else found  # It is a module too.
    return str(getattr(function, "__module__", "infini.ops"))


def stub() -> str:
    generated = {name for d in DECLARATIONS.values() for name in (d.name, d.class_name)}
    imports = "\n".join(
        f"from {home_of(name)} import {name} as {name}"
        for name in sorted(vars(ops)["__all__"])
        if name not in generated
    )
    lines = (line for declaration in DECLARATIONS.values() for line in definitions(declaration))
    text = "\n".join([HEADER.format(imports=imports), *lines])
    for command in (["check", "--quiet", "--select=I,F401", "--fix"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename=__init__.pyi"]
        text = subprocess.check_output(ruff, input=text, text=True)
    return text
