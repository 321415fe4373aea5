"""A tensor on a device, inside a buffer whose other bytes must stay as they are."""

from __future__ import annotations

from typing import NamedTuple

import torch

_GUARD_BYTE = 0x5B
_MARGIN = 256  # Elements, so it keeps any alignment.


class Layout(NamedTuple):
    offset: int = 0
    step: int = 1  # Along the fastest dimension.
    padding: int = 0  # After it.
    is_reversed: bool = False


LAYOUTS = {
    "dense": Layout(),
    "offset": Layout(offset=1),
    "padded": Layout(padding=8),
    "stepped": Layout(offset=3, step=2, padding=3),
    "transposed": Layout(is_reversed=True),
}


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)


class Guarded:
    """Asks of the device's torch only a copy each way and a view."""

    def __init__(self, values: torch.Tensor, layout: Layout, device: torch.device) -> None:
        self._dtype = values.dtype
        if values.is_floating_point() and values.itemsize == 1:  # Torch has few kernels for these.
            values = _bytes(values)
        order = sorted(range(values.dim()), key=lambda dim: (values.stride(dim), -dim))
        strides, stride = [0] * values.dim(), layout.step
        for position, dim in enumerate(order[::-1] if layout.is_reversed else order):
            strides[dim] = stride
            stride = stride * max(values.shape[dim], 1) + (0 if position else layout.padding)
        self._geometry = (values.shape, strides, _MARGIN + layout.offset)
        self._before = values.new_empty(stride + 3 * _MARGIN)
        _bytes(self._before).fill_(1 if values.dtype is torch.bool else _GUARD_BYTE)
        self._before.as_strided(*self._geometry).copy_(values)
        self.buffer = self._before.to(device, copy=True)
        self.tensor = self.buffer.as_strided(*self._geometry)
        if values.dtype is not self._dtype:
            self.tensor = self.tensor.view(self._dtype)

    def read(self, is_written: bool) -> tuple[torch.Tensor, bool]:
        """Its values on the host, and whether all that must not change is as it was."""
        after = self.buffer.to("cpu", copy=True)
        values = after.as_strided(*self._geometry).clone()
        if is_written:
            after.as_strided(*self._geometry).copy_(self._before.as_strided(*self._geometry))
        return values.view(self._dtype), torch.equal(_bytes(after), _bytes(self._before))
