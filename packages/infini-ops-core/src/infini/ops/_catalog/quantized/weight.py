"""A quantised weight, and its product."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops._catalog.common.requirements import require_indices, require_shape
from infini.ops._catalog.quantized import formats
from infini.ops._errors import ArgumentTypeError, ArgumentValueError, UnsupportedError

TENSORS = ("codes", "scales", "zeros", "order", "factor")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A weight `[N, K]`, or a stack of experts' `[E, N, K]`, as `dequantized_linear` takes it."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    factor: Tensor | None = None
    _: dataclasses.KW_ONLY
    format: str
    group_size: int
    block_rows: int = 1

    def __post_init__(self) -> None:
        shape = formats.require_layout(*self._layout)
        if self.order is not None:
            require_indices("order", self.order, shape[-1])

    @staticmethod
    def from_checkpoint(
        tensors: Mapping[str, Tensor],
        quantization_config: Mapping[str, Any],
        *,
        name: str = "",
        parts: Sequence[int] = (),
    ) -> QuantizedWeight:
        """From one layer's tensors, by names such as "qweight", and that dict of `config.json`.

        The layer's `name` words the errors, and picks among the config's groups. A fused layer
        with a scale for each of its `parts` needs their heights.
        """
        from infini.ops._catalog.quantized.checkpoints.methods import read

        return read(tensors, quantization_config, [name] if name else [], parts)

    @property
    def _layout(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, str, int, int]:
        options = (self.format, self.group_size, self.block_rows)
        return (self.codes, self.scales, self.zeros, self.factor, *options)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.codes, self.scales, self.zeros, self.order, self.factor

    @property
    def shape(self) -> torch.Size:
        *leading, stored = self.codes.shape
        return torch.Size((*leading, stored * formats.FORMATS[self.format].per_byte))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight({list(self.shape)}, format={self.format!r}, "
            f"group_size={self.group_size}, block_rows={self.block_rows}, device='{self.device}')"
        )

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        device = torch.device(device)
        given = zip(TENSORS, self.tensors, strict=True)
        moved: dict[str, Any] = {name: t.to(device) for name, t in given if t is not None}
        return dataclasses.replace(self, **moved)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if not dtype.is_floating_point:
            raise ArgumentTypeError(f"`dtype` must be a floating-point one, not {dtype}")
        weight = torch.empty(self.shape, dtype=dtype, device=self.device)
        columns = slice(None) if self.order is None else self.order
        for rows, values in formats.dequantized_chunks(*self._layout):
            weight[..., rows, columns] = values.to(dtype)
        return weight


def joined(weights: Sequence[QuantizedWeight], is_stack: bool = False) -> QuantizedWeight:
    """Their rows one after another, or a stack of them. They have one format and no `order`."""
    first, combine = weights[0], torch.stack if is_stack else torch.cat
    is_aligned = is_stack or all(weight.shape[0] % first.block_rows == 0 for weight in weights)
    is_aligned &= all(weight.block_rows == first.block_rows for weight in weights)
    has_zeros = any(weight.zeros is not None for weight in weights)

    def parts(weight: QuantizedWeight) -> dict[str, Tensor]:
        by_block = {"scales": weight.scales}
        if has_zeros:
            usual = weight.codes.new_full((), formats.FORMATS[weight.format].zero or 0)
            zeros = usual.expand(weight.scales.shape) if weight.zeros is None else weight.zeros
            by_block["zeros"] = zeros
        for name, each in () if is_aligned else by_block.items():
            by_block[name] = each.repeat_interleave(weight.block_rows, 0)[: weight.shape[0]]
        factor = {} if weight.factor is None else {"factor": weight.factor}
        return {"codes": weight.codes, **by_block, **factor}

    each = [*map(parts, weights)]
    tensors: dict[str, Any] = {name: combine([one[name] for one in each]) for name in each[0]}
    return dataclasses.replace(first, **tensors, block_rows=first.block_rows if is_aligned else 1)


def multiplies_in_fp8(weight: QuantizedWeight) -> bool:
    is_plain = weight.format == "e4m3" and weight.order is None and weight.factor is None
    depth = weight.shape[-1]
    return is_plain and depth > 0 and depth % min(weight.group_size, depth) == 0


def product_in_fp8(
    input: Tensor,
    weight: QuantizedWeight,
    bias: Any,
    out: Any,
    gate: Tensor | None,
    **controls: Any,
) -> Tensor:
    """With `gate`, the input is `input * silu(gate)`, which is never stored."""
    if bias is not None:
        require_shape("bias", bias, weight.shape[0])
    if not multiplies_in_fp8(weight):
        raise ArgumentValueError(f"`quantize_input` needs an fp8 weight of whole groups: {weight}")
    if torch.is_grad_enabled() and input.requires_grad:
        raise UnsupportedError("a product with `quantize_input` has no gradient")
    block = weight.block_rows, min(weight.group_size, weight.shape[-1])
    codes, scales = ops.per_token_group_quant_fp8(input, block[1], gate=gate)
    factors = codes, weight.codes, scales, weight.scales.float()
    out = ops.w8a8_block_scaled_mm(*factors, block, out=out, output_dtype=input.dtype, **controls)
    return out if bias is None else ops.add(out, bias, out=out)


def quantized_linear(
    input: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    quantize_input: bool = False,
    **controls: Any,
) -> Tensor:
    """Computes `linear(input, weight.dequantize(), bias)`, without making that copy.

    With `quantize_input`, the input is rounded to fp8 too, in the groups of an fp8 weight.
    """
    if not isinstance(weight, QuantizedWeight):
        raise ArgumentTypeError(
            f"`weight` must be a QuantizedWeight, not {type(weight).__name__}; see `ops.quantize`"
        )
    if quantize_input:
        return product_in_fp8(input, weight, bias, out, None, **controls)
    return ops.dequantized_linear(
        input,
        *weight.tensors,
        bias,
        out,
        format=weight.format,
        group_size=weight.group_size,
        block_rows=weight.block_rows,
        **controls,
    )
