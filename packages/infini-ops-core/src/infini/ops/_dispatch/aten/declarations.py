"""An ATen overload as a declared operator, with torch as its reference and its slot 8."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from infini.ops import _torch_probes
from infini.ops._cases.judging import are_distinct
from infini.ops._dispatch.aten import running
from infini.ops._dispatch.aten.forms import Form
from infini.ops._dispatch.aten.routes import torch_binding
from infini.ops._dispatch.aten.samples import samples
from infini.ops._dispatch.aten.schemas import Argument, Overload
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import (
    REQUIRED,
    Accuracy,
    Autocast,
    Declaration,
    Kind,
    Parameter,
    Result,
    Run,
    Values,
    output,
)
from infini.ops.declare._inference import infer_by_running
from infini.ops.declare._validation import MAX_PARAMETERS

_KINDS = {
    "Tensor": Kind.TENSOR,
    "Scalar": Kind.NUMBER,
    "float": Kind.NUMBER,
    "int": Kind.INTEGER,
    "bool": Kind.FLAG,
    "str": Kind.TEXT,
    "ScalarType": Kind.DTYPE,
}
_LIST_KINDS = {"Tensor": Kind.TENSORS, "int": Kind.INTEGERS}
# Torch promises no order among ties in these.
_ANY_TIE = ("sort", "argsort", "kthvalue", "mode", "median.dim", "nanmedian.dim")


def _kind(argument: Argument) -> Kind | None:
    is_code = argument.kind == "ScalarType" and argument.default is not None
    if argument.has_optional_items or is_code:
        return None
    return (_KINDS if argument.size is None else _LIST_KINDS).get(argument.kind)


def _parameter(position: int, argument: Argument) -> Parameter:
    kind, default = _kind(argument), argument.default
    return Parameter(
        argument.name,
        kind or Kind.OPERAND,  # Without plans, nothing binds by it.
        REQUIRED if argument.is_required else tuple(default) if type(default) is list else default,
        nullable=argument.is_optional,
        trials=(None, 0.25 + position / 8) if kind is Kind.NUMBER else (),  # A least, then a most.
        values=Values.LIKE_SAMPLES,
    )


def has_plans(overload: Overload) -> bool:
    """Whether its outputs can be made beforehand, and a result can be checked."""
    arguments = [argument for argument in overload.inputs if argument.kind != "Generator"]
    return (
        all(_kind(argument) and not argument.is_written for argument in arguments)
        and any(a.kind == "Tensor" and not a.is_optional for a in arguments)
        and all(argument.size is None for argument in overload.outputs)
        and len(arguments) + len(overload.outputs) <= MAX_PARAMETERS
        and not (overload.is_random or overload.has_dynamic_shape or overload.is_factory)
    )


def _in_order(call: Call, values: Tensor) -> Tensor:
    return values if call["sorted"] else values.sort(call["dim"]).values


def _are_same(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _top_values(call: Call, actual: Tensor, expected: Tensor) -> str | None:
    is_right = _are_same(_in_order(call, actual), _in_order(call, expected))
    return None if is_right else "they are not the top `k`"


def _top_indices(call: Call, actual: Tensor, expected: Tensor) -> str | None:
    input, dim = call["input"], call["dim"]
    size = input.shape[dim] if input.dim() else 1
    if not (((actual >= 0) & (actual < size)).all() and are_distinct(actual, dim)):
        return "an index is out of range, or is repeated"
    found = input.gather(dim, actual.long()).to(call["values"].dtype)
    return None if _are_same(found, call["values"]) else "they do not point to `values`"


class _Torch:
    """Takes the canonical arguments."""

    def __init__(self, form: Form) -> None:
        self._overload = overload = form.overload
        names = [argument.name for argument in form.positional]
        self._order = [names.index(a.name) if a.name in names else -1 for a in overload.inputs]
        self._count = len(names) - len(overload.outputs)

    def _inputs(self, values: Any) -> list[Any]:
        found = [None if position < 0 else values[position] for position in self._order]
        return [list(value) if isinstance(value, tuple) else value for value in found]

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        inputs, outputs = self._inputs(values), list(values[self._count :])
        with _torch_probes.without_autocast():
            if outputs and outputs[0] is not None:
                return tuple(running.compute_aside(self._overload, inputs, outputs))
            made = running.allocate(self._overload, inputs)
        return tuple(made) if len(self._overload.outputs) > 1 else (made,)

    def infer(self, *values: Any) -> tuple[Result, ...]:
        results = infer_by_running(self, values[: self._count])
        return tuple(result._replace(convertible=True) for result in results)

    def direct(self, call: Call) -> Run:
        overload, outputs = self._overload, call.arguments[self._count :]
        dtypes = [result.dtype for result in call.results]
        function, inputs = torch_binding(overload.writing), overload.inputs
        is_in_order = self._order == list(range(self._count))
        is_bound = function and torch.Tag.generated not in overload.writing.tags
        if not (is_bound and is_in_order and running.may_write(overload, outputs, dtypes)):
            return self
        count, is_one = self._count, len(outputs) == 1
        named = {a.keyword: i for i, a in enumerate(inputs) if a.keyword}
        first = count - len(named)

        def write(*values: Any) -> None:
            keywords = {name: values[index] for name, index in named.items()} if named else {}
            function(*values[:first], **keywords, out=values[count] if is_one else values[count:])

        return write


def declare(name: str, form: Form) -> Declaration:
    overload, in_torch = form.overload, _Torch(form)
    inputs = form.positional[: -len(overload.outputs)]
    parameters = [_parameter(position, argument) for position, argument in enumerate(inputs)]
    if has_plans(overload):
        parameters += [output(a.name, any_tie=name in _ANY_TIE) for a in overload.outputs]
    if name == "topk":
        judges = zip(parameters[-2:], (_top_values, _top_indices), strict=True)
        parameters[-2:] = [dataclasses.replace(p, judge=judge) for p, judge in judges]
    is_checkable = not overload.is_random
    return Declaration(
        name,
        f"`torch.ops.{overload.allocating}`",
        tuple(parameters),
        infer=in_torch.infer if has_plans(overload) else lambda *values: (),
        reference=in_torch,
        samples=functools.partial(samples, inputs, in_torch),
        family="aten",
        accuracy=Accuracy.POINTWISE if overload.is_pointwise else Accuracy.PRODUCT,
        rounds_midway=True,
        direct=in_torch.direct,
        eager=in_torch.direct,
        substitutes=lambda *values: {} if is_checkable else None,
        autocast=Autocast(),
    )
