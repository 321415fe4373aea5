"""Valid calls of an ATen overload, found by trying likely arguments on torch."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops._dispatch.aten.schemas import Argument
from infini.ops.declare._declaration import Make
from infini.ops.declare._inference import map_tensors

_SHAPES = ((4, 6), (3, 5, 8), (16,), (6, 6), (5, 577), (2, 4, 6, 6), (2, 3, 4, 4, 4))
_MAX_TRIES = 200


def _tensors(name: str, make: Make, shape: tuple[int, ...]) -> list[Tensor]:
    shapes = [shape, (*shape[:-2], *shape[:-3:-1]), shape[-1:], shape[:1]]
    if name in ("mask", "condition"):
        return [make(*shape, dtype=torch.bool)]
    if name in ("index", "indices"):
        order = make(*shape, dtype=torch.float32)
        return [order.argsort(0) % min(shape), torch.tensor([1, 0], device=order.device)]
    labels = [make(*shape[:1], dtype=torch.bool).long()] if name == "target" else []
    return [make(*own) for own in shapes] + labels


def _likely(argument: Argument, make: Make, shape: tuple[int, ...]) -> Sequence[Any]:
    if argument.kind == "Tensor":
        tensors = _tensors(argument.name, make, shape)
        return tensors if argument.size is None else [[tensors[0], make(*shape)], tensors[1:2]]
    items: Sequence[Any] = {
        "Scalar": (0.5, 2),
        "float": (0.5, 2.0),
        "int": (2, 1, 0),
        "bool": (False, True),
        "str": ("sum", "mean", "none"),
        "ScalarType": (torch.float32,),
    }.get(argument.kind, ())
    if argument.size is None:
        return items
    sizes = dict.fromkeys((argument.size or 1, 2))
    whole = [list(shape)] if argument.kind == "int" else []
    return [[item] * size for size in sizes for item in items] + whole


def _with_ties(tensor: Tensor) -> Tensor:
    return tensor.round() if tensor.is_floating_point() else tensor


def samples(
    inputs: Sequence[Argument], compute: Callable[..., Any], make: Make
) -> Iterator[dict[str, Any]]:
    """`compute` takes a value for each of `inputs`."""

    def is_valid(keywords: dict[str, Any]) -> bool:
        values = [keywords.get(argument.name, argument.default) for argument in inputs]
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
                warnings.simplefilter("ignore")
                compute(*map_tensors(Tensor.clone, values))
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
        return True

    for shape in _SHAPES:
        likely = {argument.name: _likely(argument, make, shape) for argument in inputs}
        choices = {
            a.name: [*likely[a.name], *[None] * a.is_optional] for a in inputs if a.is_required
        }
        tries = itertools.islice(itertools.product(*choices.values()), _MAX_TRIES)
        required = [dict(zip(choices, values, strict=True)) for values in tries]
        # Some need one of their optional arguments.
        optional = [
            {name: likely[name][0]} for name in likely if name not in choices and likely[name]
        ]
        options = (one | other for other in ({}, *optional) for one in required)
        if (base := next(filter(is_valid, options), None)) is None:
            continue
        tied = dict(zip(base, map_tensors(_with_ties, list(base.values())), strict=True))
        varied = [
            base | {a.name: value}
            for a in inputs
            if a.name not in base or a.kind != "Tensor"
            for value in likely[a.name][:3]
            if a.kind == "Tensor" or value != base.get(a.name, a.default)
        ]
        yield from filter(is_valid, [base, tied, *varied])
