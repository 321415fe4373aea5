"""Settings that are a number, or a tensor with a value for each row."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from infini.ops._catalog.common.indexing import take_rows
from infini.ops._catalog.common.philox import halves, philox
from infini.ops._catalog.common.requirements import require_real
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import Kind, Parameter, Residence
from infini.ops.declare._declaration import REQUIRED
from infini.ops.declare._dtypes import as_signed, is_integral

_INTEGERS = ("top_k", "seed", "offset")


def per_row(name: str, default: Any = REQUIRED, **fields: Any) -> Parameter:
    return Parameter(name, Kind.OPERAND, default, residence=Residence.HOST_TOO, **fields)


STREAM = (
    per_row("seed", None, trials=(1, 5 << 32, -7)),
    per_row("offset", None, trials=(0, 9, 1 << 32)),
)


def check(arguments: Any, parameters: tuple[Parameter, ...], *counts: int) -> None:
    for name in [parameter.name for parameter in parameters if parameter.kind is Kind.OPERAND]:
        if isinstance(value := getattr(arguments, name), Tensor):
            is_wrong = value.is_complex() or (name in _INTEGERS and not is_integral(value.dtype))
            if value.dim() > 1 or value.numel() not in (1, *counts):
                wanted = f"`{name}` must have one value, or one per row"
                raise ArgumentValueError(f"{wanted}, but has shape {list(value.shape)}")
        else:
            require_real(**{name: value})
            is_wrong = name in _INTEGERS and isinstance(value, float)
        if is_wrong:
            kind = "an integer" if name in _INTEGERS else "real"
            raise ArgumentTypeError(f"`{name}` must be {kind}")


class Rows(NamedTuple):
    """Those of `source`, or the ones that `indices` names."""

    source: Tensor
    indices: Tensor | None = None

    def column(self, value: Any, dtype: torch.dtype) -> Tensor:
        if not isinstance(value, Tensor):
            value = as_signed(value, dtype) if dtype is torch.int64 else value
            return torch.full((1, 1), value, dtype=dtype, device=self.source.device)
        values = value.to(self.source.device).to(dtype).reshape(-1, 1)
        if self.indices is not None and len(values) == len(self.source):
            return take_rows(values, self.indices, "indices")[0]
        return values

    def uniform(self, seed: Any, offset: Any, like: Tensor, is_numbered: bool = True) -> Tensor:
        """A draw from (0, 1) for each element of that matrix."""
        (draws, count), device = like.shape, like.device
        if seed is None:  # From torch's generator for the device, which a graph advances on replay.
            seed = torch.randint(-(1 << 63), (1 << 63) - 1, (1,), device=device)
        seed, offset = (self.column(0 if n is None else n, torch.int64) for n in (seed, offset))
        groups = torch.arange(-(-count // 4), device=device)
        numbers = torch.arange(draws, device=device)[:, None] * is_numbered
        words = torch.stack(philox([groups, numbers, *halves(offset)], halves(seed)), -1)
        # 23 bits, so that each midpoint is exact in fp32.
        return ((words.flatten(1)[:, :count] >> 9).to(like.dtype) + 0.5) / (1 << 23)
