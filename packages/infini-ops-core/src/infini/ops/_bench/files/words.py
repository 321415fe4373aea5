"""A call as the words of a command line."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import torch

from infini.ops._bench.files import families
from infini.ops._bench.files.fields import Field, plain
from infini.ops._bench.files.keywords import Draft, TensorSpec, build_values
from infini.ops._bench.job import Job
from infini.ops._errors import ArgumentValueError
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._declaration import Kind

_TENSOR = re.compile(r"(\d{1,18}(?:[x,]\d{1,18}){0,63}|scalar)(?::(\S+))?")


def _tensor(word: str, name: str, text: str) -> TensorSpec:
    if not (match := _TENSOR.fullmatch(text)):
        raise ArgumentValueError(f"`{word}` is no shape, such as 8x4096 or weight=4096:fp32")
    shape = tuple(map(int, re.findall(r"\d+", match[1])))
    return TensorSpec(word, name, shape, Field(match[2], word).dtype() if match[2] else None)


def job_of(operator: str, words: Sequence[str], dtype: torch.dtype) -> Job:
    """Tensors are `[NAME=]SHAPE[:DTYPE]`, and other arguments are `NAME=VALUE`."""
    if (declaration := REGISTRY.declaration(operator)) is None:
        raise ArgumentValueError(f"no operator is named `{operator}`; see `list-backends`")
    kinds = {parameter.name: parameter.kind for parameter in declaration.parameters}
    inputs, outputs, attributes = list[TensorSpec](), list[TensorSpec](), {}
    for word in words:
        name, _, text = word.rpartition("=")
        is_number = kinds.get(name) is Kind.OPERAND and not re.search("x|:|scalar", text)
        if kinds.get(name) is Kind.OUTPUT:
            outputs.append(_tensor(word, name, text))
        elif not name or (kinds.get(name) in (Kind.TENSOR, Kind.OPERAND) and not is_number):
            inputs.append(_tensor(word, name, text))
        else:
            is_list = kinds.get(name) in (Kind.PAIR, Kind.INTEGERS)
            attributes[plain(name)] = Field(text.split(",") if is_list else text, word)
    if not inputs:
        raise ArgumentValueError(f"give the shapes of the tensors of `{declaration.usage}`")
    draft = Draft(declaration, inputs, outputs, attributes, is_from_file=False)
    draft.dtype = dtype
    values = functools.partial(build_values, declaration.name, families.keywords_of(draft))
    return Job(operator, {}, operator=declaration.name, values=values)
