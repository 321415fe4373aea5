"""A stand-in rival for slot 8 on the CPU, which gives the tuner something to decide."""

from __future__ import annotations

from typing import Any

import numpy
import torch

from infini.ops.plugin import Backend, Call, Implementation, hookimpl


def add(input: Any, other: Any, alpha: Any, out: Any) -> None:
    scaled = other.numpy() if alpha == 1 else other.numpy() * numpy.float32(alpha)
    numpy.add(input.numpy(), scaled, out=out.numpy())


def rms_norm(input: Any, weight: Any, eps: float, out: Any) -> None:
    x, y = input.numpy(), out.numpy()
    mean_square = numpy.einsum("...i,...i->...", x, x)[..., None] / x.shape[-1]
    numpy.multiply(x, 1 / numpy.sqrt(mean_square + eps), out=y)
    y *= weight.numpy()


def silu_and_mul(input: Any, out: Any) -> None:
    x, half = input.numpy(), out.shape[-1]
    gate = x[..., :half]
    numpy.multiply(gate / (1 + numpy.exp(-gate)), x[..., half:], out=out.numpy())


def linear(input: Any, weight: Any, bias: Any, out: Any) -> None:
    y = numpy.matmul(input.numpy(), weight.numpy().T, out=out.numpy())
    if bias is not None:
        y += bias.numpy()


def cat(tensors: Any, dim: int, out: Any) -> None:
    numpy.concatenate([tensor.numpy() for tensor in tensors], dim, out=out.numpy())


def copy(src: Any, non_blocking: bool, out: Any) -> None:
    numpy.copyto(out.numpy(), src.numpy())


def _declines(call: Call) -> str | None:
    return None if call["out"].dtype is torch.float32 else "takes fp32 only"


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend("numpy", numpy.__version__, "cpu")


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    return [
        Implementation(run.__name__, 21, run, declines=_declines)
        for run in (add, rms_norm, silu_and_mul, linear, cat, copy)
    ]
