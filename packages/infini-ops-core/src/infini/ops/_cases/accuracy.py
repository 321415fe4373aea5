"""How close to its reference a result must be."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from infini.ops.declare._declaration import Accuracy
from infini.ops.declare._dtypes import SIGNED_TWINS, compute_dtype, is_integral, is_packed

# For fp32 products whose factors torch allows to be rounded to these.
_ROUNDED_TOLERANCES = {"tf32": 1e-2, "bf16": 4e-2}
_CHUNK_ELEMENTS = 1 << 24


def is_coarse(dtype: torch.dtype) -> bool:
    """Its steps are too wide for a tolerance to tell rounding from error."""
    return dtype is not torch.bool and dtype.itemsize <= (2 if is_integral(dtype) else 1)


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that torch has kernels for."""
    if is_packed(tensor.dtype):
        return tensor.view(torch.uint8)
    if twin := SIGNED_TWINS.get(tensor.dtype):
        return tensor.view(twin)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def tolerance(accuracy: Accuracy, *dtypes: torch.dtype, rounding: str = "") -> float:
    """For the last dtype, after roundings to the others.

    It is two units in the last place of 16-bit floats, and room for reordered sums in wider ones.
    """
    if accuracy is Accuracy.EXACT or all(map(is_integral, dtypes)) or is_coarse(dtypes[-1]):
        return 0.0
    epsilon = max(torch.finfo(dtype).eps for dtype in dtypes if not is_integral(dtype))
    if epsilon > torch.finfo(torch.float32).eps:
        return 2 * epsilon
    if accuracy.is_product:
        return _ROUNDED_TOLERANCES.get(rounding, 1024 * epsilon)
    return 64 * epsilon


def _chunks(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if a.numel() <= _CHUNK_ELEMENTS:
        yield a, b
        return
    dim = a.shape.index(max(a.shape))
    pieces = -(-a.numel() // _CHUNK_ELEMENTS)
    yield from zip(a.chunk(pieces, dim), b.chunk(pieces, dim), strict=True)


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

    def like(self, values: torch.Tensor) -> Expected:
        return Expected(values, self._tolerance, self._by_row)

    def count_wrong(self, actual: torch.Tensor) -> int:
        masks = (self._wrong(*pair) for pair in _chunks(actual, self.values))
        return sum(int(mask.sum()) for mask in masks if mask is not None)

    def wrong(self, actual: torch.Tensor) -> torch.Tensor:
        """A mask."""
        mask = self._wrong(actual, self.values)
        return actual.new_zeros(actual.shape, dtype=torch.bool) if mask is None else mask

    def _wrong(self, got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor | None:
        if is_integral(got.dtype) or is_packed(got.dtype):
            return comparable(got) != comparable(wanted.to(got.dtype))
        bounds = self._bounds or self._bound(wanted.to(got.dtype))
        if wanted is self.values:
            self._bounds = bounds
        wanted, allowed = bounds
        got = got.to(wanted.dtype)
        close = (got - wanted).abs() <= allowed
        if close.all():
            return None
        return ~(close | (got == wanted) | (got.isnan() & wanted.isnan()))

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
