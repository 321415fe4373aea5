"""How close to its reference a result must be."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from infini.ops._operators.declaration import Accuracy
from infini.ops._operators.dtypes import SIGNED_TWINS, compute_dtype, is_integral

PRODUCTS = (Accuracy.PRODUCT, Accuracy.ATTENTION)

# For fp32 products whose factors torch allows to be rounded to these.
_ROUNDED_TOLERANCES = {"tf32": 1e-2, "bf16": 4e-2}
_CHUNK_ELEMENTS = 1 << 24


def tolerance(accuracy: Accuracy, *dtypes: torch.dtype, rounding: str = "") -> float:
    """Two units in the last place of 16-bit floats; room for reordered sums in wider ones."""
    if accuracy is Accuracy.EXACT or all(map(is_integral, dtypes)):
        return 0.0
    epsilon = max(torch.finfo(dtype).eps for dtype in dtypes if not is_integral(dtype))
    if epsilon > torch.finfo(torch.float32).eps:
        return 2 * epsilon
    if accuracy in PRODUCTS:
        return _ROUNDED_TOLERANCES.get(rounding, 1024 * epsilon)
    return 64 * epsilon


def _chunks(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if a.numel() <= _CHUNK_ELEMENTS:
        yield a, b
        return
    dim = a.shape.index(max(a.shape))
    pieces = -(-a.numel() // _CHUNK_ELEMENTS)
    yield from zip(a.chunk(pieces, dim), b.chunk(pieces, dim), strict=True)


def mismatch(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float, by_row: bool = False
) -> str | None:
    """Why `actual` is wrong, or `None`."""
    return Expected(expected, tolerance, by_row).mismatch(actual)


class Expected:
    """A reference result, for any number of outputs of one dtype to be held to.

    An element may differ by `tolerance * (|expected| + rms(expected))`. With no fixed absolute
    term, zeros never pass for an output that is merely small. With `by_row`, a row's own rms
    counts where that is higher: attention rounds its weights for the tensor cores, so a row that
    sees few keys errs in proportion to its own, larger, size.
    """

    def __init__(self, values: torch.Tensor, tolerance: float, by_row: bool = False) -> None:
        self.values, self._tolerance, self._by_row = values, tolerance, by_row
        # Kept only for a result of one chunk, where launches cost more than memory.
        self._bounds: tuple[torch.Tensor, torch.Tensor] | None = None

    def mismatch(self, actual: torch.Tensor) -> str | None:
        wrong = sum(self._count_wrong(*pair) for pair in _chunks(actual, self.values))
        if wrong == 0:
            return None
        return f"wrong result: {wrong} of {actual.numel()} elements differ from the reference"

    def _count_wrong(self, got: torch.Tensor, wanted: torch.Tensor) -> int:
        if twin := SIGNED_TWINS.get(got.dtype):
            return int((got.view(twin) != wanted.to(got.dtype).view(twin)).sum())
        if is_integral(got.dtype):
            return int((got != wanted.to(got.dtype)).sum())
        bounds = self._bounds or self._bound(wanted.to(got.dtype))
        if wanted is self.values:
            self._bounds = bounds
        wanted, allowed = bounds
        got = got.to(wanted.dtype)
        close = (got - wanted).abs() <= allowed
        if close.all():
            return 0
        return got.numel() - int((close | (got == wanted) | (got.isnan() & wanted.isnan())).sum())

    def _bound(self, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """It widened, and how far each element may be from it."""
        # Among subnormals, where a wide fp16 softmax lies, the last place stops shrinking.
        floor = torch.finfo(wanted.dtype).tiny
        wanted = wanted.to(compute_dtype(wanted.dtype))
        magnitude = wanted.abs().nan_to_num_(0, 0)
        peak = magnitude.max().clamp_min(torch.finfo(wanted.dtype).tiny) if wanted.numel() else 1
        squares = (magnitude / peak).square_()
        mean = squares.mean()
        if self._by_row:
            mean = squares.mean(-1, keepdim=True).clamp_(min=mean)
        rms = mean.sqrt_() * peak
        return wanted, (magnitude + rms).clamp_(min=floor).mul_(self._tolerance)
