"""Random values of every dtype, and the calls that a declaration makes of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from infini.ops._errors import ArgumentTypeError, ArgumentValueError, describe
from infini.ops.declare._binding import bind
from infini.ops.declare._declaration import Declaration, Make, Parameter, Values
from infini.ops.declare._dtypes import compute_dtype, is_integral, is_packed

_EXPONENTS_ONLY = getattr(torch, "float8_e8m0fnu", None)


def random_values(
    count: int, dtype: torch.dtype, generator: torch.Generator, kind: Values = Values.RANDOM
) -> torch.Tensor:
    """On the host, and away from zero, so that they can divide."""
    draw: dict[str, Any] = {"generator": generator, "device": "cpu"}
    if dtype is torch.bool:
        return torch.randint(2, (count,), **draw).bool()
    if is_packed(dtype) or (kind is Values.BITS and is_integral(dtype)):
        return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, **draw).view(dtype)
    if dtype is _EXPONENTS_ONLY:
        return torch.randint(124, 130, (count,), dtype=torch.uint8, **draw).view(dtype)
    if is_integral(dtype):
        # A byte may hold two values, so it gets all its bits.
        limits = torch.iinfo(dtype)
        values = torch.randint(1, limits.max + 1 if dtype.itemsize == 1 else 10, (count,), **draw)
        if limits.min < 0 and kind is not Values.POSITIVE:
            values *= 2 * torch.randint(2, (count,), **draw) - 1
        return values.to(dtype)
    values = torch.randn(count, dtype=compute_dtype(dtype), **draw)
    values.add_(values.sgn(), alpha=0.25)
    return (values.abs() if kind is Values.POSITIVE else values).to(dtype)


def maker(usual: torch.dtype) -> Make:
    """A `make` for a declaration's samples."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape: int, dtype: torch.dtype = usual) -> torch.Tensor:
        return random_values(math.prod(shape), dtype, generator).view(shape)

    return make


def sampled_calls(
    declaration: Declaration,
    dtype: torch.dtype,
    samples: Callable[[Make], Iterable[dict[str, Any]]] | None = None,
) -> list[list[Any]]:
    """Every parameter's value in each sample. Torch's generator is left as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        try:
            found = list((samples or declaration.samples)(maker(dtype)))
        except Exception as error:
            raise ArgumentValueError(
                f"`{declaration.name}`: its `samples` raised {describe(error)}"
            ) from error
    if not all(isinstance(sample, Mapping) for sample in found):
        raise ArgumentTypeError(f"`{declaration.name}`: `samples` must give a list of dicts")
    if not declaration.writable:  # ATen's, whose kinds are more than a parameter can say.
        return [[k.get(p.name, p.default) for p in declaration.parameters] for k in found]
    return [bind(declaration, (), keywords) for keywords in found]


def _kind_shown_by(tensors: list[torch.Tensor], dtype: torch.dtype) -> Values:
    if dtype is torch.bool or is_packed(dtype) or dtype.is_complex:
        return Values.RANDOM
    if not is_integral(dtype):
        floats = [t for t in tensors if t.is_floating_point() and not is_packed(t.dtype)]
        is_positive = floats and all((tensor.float() >= 0).all() for tensor in floats)
        return Values.POSITIVE if is_positive else Values.RANDOM
    limits = torch.iinfo(dtype)
    spreads = (float(t.double().max() - t.double().min()) for t in tensors if t.dtype is dtype)
    return (
        Values.BITS if max(spreads, default=0) > 0.75 * (limits.max - limits.min) else Values.GIVEN
    )


@functools.cache
def kind_of_values(declaration: Declaration, parameter: Parameter, dtype: torch.dtype) -> Values:
    if parameter.values is not Values.LIKE_SAMPLES:
        return parameter.values
    calls = sampled_calls(declaration, declaration.dtypes[0])
    tensors = (pair for values in calls for pair in declaration.tensors(values))
    shown = [tensor for owner, tensor in tensors if owner is parameter and tensor.numel()]
    return _kind_shown_by(shown, dtype)
