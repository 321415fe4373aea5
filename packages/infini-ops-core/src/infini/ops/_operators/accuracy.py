"""How close to its reference a result must be."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from infini.ops._operators.declaration import Accuracy
from infini.ops._operators.dtypes import SIGNED_TWINS, compute_dtype, is_integral

_TF32_TOLERANCE = 1e-2
_CHUNK_ELEMENTS = 1 << 24


def tolerance(accuracy: Accuracy, *dtypes: torch.dtype, tf32: bool = False) -> float:
    """Two units in the last place of 16-bit floats; room for reordered sums in wider ones."""
    if accuracy is Accuracy.EXACT or all(map(is_integral, dtypes)):
        return 0.0
    epsilon = max(torch.finfo(dtype).eps for dtype in dtypes if not is_integral(dtype))
    if epsilon > torch.finfo(torch.float32).eps:
        return 2 * epsilon
    if accuracy is Accuracy.PRODUCT:
        return _TF32_TOLERANCE if tf32 else 1024 * epsilon
    return 64 * epsilon


def _chunks(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if a.numel() <= _CHUNK_ELEMENTS:
        yield a, b
        return
    dim = a.shape.index(max(a.shape))
    pieces = -(-a.numel() // _CHUNK_ELEMENTS)
    yield from zip(a.chunk(pieces, dim), b.chunk(pieces, dim), strict=True)


def mismatch(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    """Why `actual` is wrong, or `None`.

    An element may differ by `tolerance * (|expected| + rms(expected))`. With no fixed absolute
    term, zeros never pass for an output that is merely small.
    """
    wrong = 0
    for got, wanted in _chunks(actual, expected):
        wrong += got.numel() - int(_agrees(got, wanted.to(got.dtype), tolerance).sum())
    if wrong == 0:
        return None
    return f"wrong result: {wrong} of {actual.numel()} elements differ from the reference"


def _agrees(got: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> torch.Tensor:
    if twin := SIGNED_TWINS.get(got.dtype):
        return got.view(twin) == wanted.view(twin)
    if is_integral(got.dtype):
        return got == wanted
    # Among subnormals, where a wide fp16 softmax lies, the last place stops shrinking.
    floor = torch.finfo(got.dtype).tiny
    dtype = compute_dtype(got.dtype)
    got, wanted = got.to(dtype), wanted.to(dtype)
    magnitude = wanted.abs().nan_to_num_(0, 0)
    peak = magnitude.max().clamp_min(torch.finfo(dtype).tiny) if got.numel() else 1
    rms = (magnitude / peak).square_().mean().sqrt_() * peak
    close = (got - wanted).abs() <= (magnitude + rms).clamp_(min=floor).mul_(tolerance)
    return close | (got == wanted) | (got.isnan() & wanted.isnan())
