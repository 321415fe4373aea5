"""The declaration of a plain PyTorch function, from its type hints."""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops import _torch_probes
from infini.ops._errors import ArgumentTypeError, ArgumentValueError, describe
from infini.ops.declare._declaration import (
    REQUIRED,
    Declaration,
    Kind,
    Parameter,
    Result,
    Run,
    Values,
    output,
)
from infini.ops.declare._dtypes import FLOATS
from infini.ops.declare._inference import infer_by_running, is_traced

_KINDS: dict[object, Kind] = {
    Tensor: Kind.TENSOR,
    float: Kind.NUMBER,
    int: Kind.INTEGER,
    bool: Kind.FLAG,
    str: Kind.TEXT,
    torch.dtype: Kind.DTYPE,
}
_LIST_KINDS = {Kind.TENSOR: Kind.TENSORS, Kind.INTEGER: Kind.INTEGERS}
_UNION_KINDS = {
    frozenset({Kind.NUMBER, Kind.INTEGER}): Kind.NUMBER,
    frozenset({Kind.TENSOR, Kind.NUMBER}): Kind.OPERAND,
    frozenset({Kind.TENSOR, Kind.NUMBER, Kind.INTEGER}): Kind.OPERAND,
}
# The numbers suit a scale, an epsilon and a probability alike, and show in a result.
_TRIALS = (None, 0.5, 0.125)


def _members(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _kind(hint: Any) -> Kind | None:
    members = [member for member in _members(hint) if member is not type(None)]
    if len(members) != 1:
        return _UNION_KINDS.get(frozenset(map(_kind, members)))  # type: ignore[arg-type]
    origin, items = typing.get_origin(members[0]), set(typing.get_args(members[0])) - {...}
    if origin is typing.Literal:
        kinds = {_KINDS.get(type(item)) for item in items}
        return kinds.pop() if len(kinds) == 1 else None
    if origin in (list, tuple, Sequence) and len(items) == 1:
        return _LIST_KINDS.get(_kind(items.pop()))  # type: ignore[arg-type]
    return _KINDS.get(members[0])


def _parameter(given: inspect.Parameter, hint: Any) -> Parameter:
    if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
        raise ArgumentTypeError(f"`{given}` takes any number of arguments; name each")
    if (kind := _kind(hint)) is None:
        raise ArgumentTypeError(
            f"`{given.name}` needs one of these type hints, which may be optional: `Tensor`, "
            "`float`, `int`, `bool`, `str`, `torch.dtype`, `list[Tensor]`, `list[int]`, "
            "`Tensor | float`"
        )
    default = REQUIRED if given.default is given.empty else given.default
    return Parameter(
        given.name,
        kind,
        tuple(default) if isinstance(default, list) else default,
        nullable=type(None) in _members(hint),
        keyword_only=given.kind is given.KEYWORD_ONLY,
        trials=_TRIALS if kind in (Kind.NUMBER, Kind.OPERAND) else (),
        values=Values.LIKE_SAMPLES,
    )


def _output_names(hint: Any) -> Sequence[str]:
    if hint is Tensor:
        return ["out"]
    if hasattr(hint, "_fields") and set(typing.get_type_hints(hint).values()) == {Tensor}:
        return list(hint._fields)
    if typing.get_origin(hint) is tuple and set(typing.get_args(hint)) == {Tensor}:
        return [f"out{index}" for index in range(len(typing.get_args(hint)))]
    raise ArgumentTypeError(
        "the type hint of its result must be `Tensor`, or a tuple or named tuple of them"
    )


def _parameters(
    function: Callable[..., Any], changes: Mapping[str, Mapping[str, Any]]
) -> tuple[Parameter, ...]:
    try:
        hints = typing.get_type_hints(function)
    except Exception as error:
        raise ArgumentTypeError(f"its type hints cannot be read: {describe(error)}") from None
    given = inspect.signature(function).parameters.values()
    found = [_parameter(parameter, hints.get(parameter.name)) for parameter in given]
    found += [output(name, any_tie=True) for name in _output_names(hints.get("return", Tensor))]
    for name in changes.keys() - {parameter.name for parameter in found}:
        raise ArgumentValueError(f"`parameters` names `{name}`, which it does not have")
    found = [dataclasses.replace(p, **changes.get(p.name, {})) for p in found]
    return tuple(sorted(found, key=lambda parameter: parameter.since))


class _Function:
    """Takes the canonical arguments."""

    def __init__(self, function: Callable[..., Any], parameters: Sequence[Parameter]) -> None:
        self._function, self._parameters = function, parameters
        positions = {parameter.name: index for index, parameter in enumerate(parameters)}
        given = inspect.signature(function).parameters.values()
        self._positional = [positions[p.name] for p in given if p.kind is not p.KEYWORD_ONLY]
        self._keywords = {p.name: positions[p.name] for p in given if p.kind is p.KEYWORD_ONLY}
        self._count = sum(parameter.is_output for parameter in parameters)

    def __call__(self, *values: Any) -> tuple[Tensor, ...]:
        keywords = {name: values[index] for name, index in self._keywords.items()}
        made = self._function(*[values[index] for index in self._positional], **keywords)
        made = tuple(made) if isinstance(made, (tuple, list)) else (made,)
        if len(made) != self._count or not all(isinstance(item, Tensor) for item in made):
            raise ArgumentTypeError(
                f"its function returned ({', '.join(type(item).__name__ for item in made)}), "
                f"where its type hint says {self._count} of `Tensor`"
            )
        return made

    def run(self, *values: Any) -> tuple[Tensor, ...]:
        with _torch_probes.without_autocast():
            return self(*values)

    def infer(self, *values: Any) -> tuple[Result, ...]:
        inputs = [None if p.is_output else v for p, v in zip(self._parameters, values, strict=True)]
        results = infer_by_running(self, inputs)
        if not is_traced(inputs):
            self._require_fixed_by_plan(inputs, results)
        return results

    def _require_fixed_by_plan(self, inputs: list[Any], results: tuple[Result, ...]) -> None:
        for index, parameter in enumerate(self._parameters):
            number = inputs[index]
            if parameter.is_keyed or type(number) not in (int, float):
                continue
            other = type(number)(number / 2 if number >= 0.5 and number != 1 else number * 2 or 1)
            try:
                changed = infer_by_running(self, [*inputs[:index], other, *inputs[index + 1 :]])
            except Exception:
                continue  # That value is not valid.
            if changed != results:
                raise ArgumentValueError(
                    f"the shape of its result depends on `{parameter.name}`; declare it with "
                    f"`parameters={{{parameter.name!r}: {{'kind': Kind.SETTING}}}}`"
                )


def from_function(
    name: str,
    function: Callable[..., Any],
    parameters: Mapping[str, Mapping[str, Any]],
    fields: Mapping[str, Any],
) -> Declaration:
    try:
        declared = _parameters(function, parameters)
        plain = _Function(function, declared)

        def runner(call: Any) -> Run:
            return plain.run

        defaults: dict[str, Any] = {
            "summary": f"what `{getattr(function, '__name__', name)}` returns",
            "details": inspect.getdoc(function) or "",
            "infer": plain.infer,
            "reference": plain,
            "dtypes": FLOATS,
            "rounds_midway": True,
            "direct": runner,
            "eager": runner,
            "differentiates_reference": not ("gradients" in fields or "recorded" in fields),
        }
        return Declaration(name, parameters=declared, **{**defaults, **fields})
    except (TypeError, ValueError) as error:
        own = ArgumentTypeError if isinstance(error, TypeError) else ArgumentValueError
        raise own(f"`{name}`: {error}") from None
