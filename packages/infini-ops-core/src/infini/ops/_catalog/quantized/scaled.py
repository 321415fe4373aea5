"""Products of two 8-bit factors, each with its scales."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infini.ops._catalog.common.requirements import require_dtype, require_shape
from infini.ops._catalog.quantized import formats
from infini.ops._catalog.quantized.formats import E4M3
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import (
    Call,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    Run,
    ShortForm,
    Values,
    bucket,
    output,
)
from infini.ops.declare._dtypes import FLOATS, widen_factor

_FORMATS = {E4M3: "e4m3", torch.int8: "int8"}
_TORCH_BLOCK = 128


def random_codes(make: Make, dtype: torch.dtype, *shape: int) -> Tensor:
    """For samples. Integers come from their whole range."""
    values = make(*shape).float()
    if dtype.is_floating_point:
        return values.to(dtype)
    return (values.view(torch.int32).long() * 2654435761 >> 24).to(dtype)


def _result_dtype(dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    dtype = dtype or (torch.float16 if out is None else out.dtype)
    if dtype not in FLOATS:
        raise ArgumentTypeError(f"the result must be fp16, bf16 or fp32, not {dtype}")
    return dtype


def _valid_scales(generator: torch.Generator, **scales: Tensor) -> dict[str, Tensor]:
    return {name: formats.valid_scales(generator, given) for name, given in scales.items()}


def _infer_blocks(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block: Sequence[int], out: Any, dtype: Any
) -> tuple[Result]:
    require_dtype("A", A, *_FORMATS)
    require_dtype("B", B, A.dtype)
    if A.dim() == 0 or min(block) < 1:
        raise ArgumentValueError("`A` must have a dimension, and `block_size` must be positive")
    require_shape("B", B, "N", A.shape[-1])
    blocks, groups = ((B.shape[i] + block[i] - 1) // block[i] for i in (0, 1))
    for name, scales, shape in (("As", As, A.shape[:-1]), ("Bs", Bs, (blocks,))):
        require_dtype(name, scales, torch.float32)
        require_shape(name, scales, *shape, groups)
    return (Result((*A.shape[:-1], B.shape[0]), _result_dtype(dtype, out)),)


def _blocks(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block: Sequence[int], *_: Any) -> Any:
    rows, format, (block_rows, group) = math.prod(A.shape[:-1]), _FORMATS[A.dtype], block
    codes, scales = A.reshape(rows, A.shape[-1]), As.reshape(rows, As.shape[-1])
    left = widen_factor(formats.dequantized(codes, scales, None, None, format, group, 1))
    chunks = formats.dequantized_chunks(B, Bs, None, None, format, group, block_rows)
    product = torch.cat([left @ widen_factor(right).T for _, right in chunks], 1)
    return (product.reshape(*A.shape[:-1], len(B)),)


@functools.cache
def _torch_scales_blocks(device: torch.device) -> bool:
    toolkit = tuple(map(int, (torch.version.cuda or "0").split(".")))
    is_recent = device.type == "cuda" and toolkit >= (12, 9) and torch.__version__ >= "2.10"
    return is_recent and torch.cuda.get_device_capability(device)[0] == 9


def _direct_blocks(call: Call) -> Run | None:
    """Torch's kernel. Some releases read the scales wrongly unless a row has a multiple of 4."""
    A, B, _, Bs, block, out = call.arguments
    rows, (width, depth) = math.prod(A.shape[:-1]), B.shape
    is_whole = width % _TORCH_BLOCK == depth % (4 * _TORCH_BLOCK) == 0 and depth > 0
    is_dense = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (A, B, Bs, out))
    is_usual = A.dtype is E4M3 and tuple(block) == (_TORCH_BLOCK, _TORCH_BLOCK)
    is_usual &= out.dtype is torch.bfloat16  # Its sums are too coarse for any other.
    if not (is_whole and is_dense and is_usual and _torch_scales_blocks(call.device)):
        return None

    def run(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, _: Any, out: Tensor) -> None:
        A, As, out = A.view(rows, depth), As.reshape(rows, -1), out.view(rows, width)
        result = out
        if extra := -rows % 4:  # The kernel takes no other count of rows.
            A = pad(A.view(torch.uint8), (0, 0, 0, extra)).view(E4M3)
            As, result = pad(As, (0, 0, 0, extra)), out.new_empty(len(A), width)
        scales = As.T.clone(memory_format=torch.contiguous_format).T, Bs.view(len(Bs), -1).T
        torch._scaled_mm(A, B.T, *scales, out_dtype=out.dtype, out=result)
        if extra:
            out.copy_(result[:rows])

    return run


def _block_samples(make: Make) -> Iterator[dict[str, Any]]:
    for dtype, rows, width, depth, block in (
        (torch.int8, (5,), 72, 256, (64, 128)),
        (torch.int8, (2, 3), 7, 40, (3, 32)),
        (E4M3, (37,), 136, 320, (128, 128)),
    ):
        groups, small = -(-depth // block[1]), 1 if dtype is E4M3 else 1 / 64
        yield {
            "A": random_codes(make, dtype, *rows, depth),
            "B": random_codes(make, dtype, width, depth),
            "As": make(*rows, groups).float().abs() * small,
            "Bs": make(-(-width // block[0]), groups).float().abs() * small,
            "block_size": block,
            "output_dtype": make(0).dtype,
        }


def _infer_lines(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any, out: Any, dtype: Any
) -> tuple[Result]:
    require_dtype("a", a, *_FORMATS)
    require_dtype("b", b, a.dtype)
    require_shape("a", a, "M", "K")
    require_shape("b", b, a.shape[1], "N")
    rows, width = a.shape[0], b.shape[1]
    for name, scale, shape in (("scale_a", scale_a, (rows, 1)), ("scale_b", scale_b, (1, width))):
        require_dtype(name, scale, torch.float32)
        if scale.dim() > 2 or scale.numel() != 1:
            require_shape(name, scale, *shape)
    dtype = _result_dtype(dtype, out)
    if bias is not None:
        require_dtype("bias", bias, dtype)
        require_shape("bias", bias, width)
    return (Result((rows, width), dtype),)


def _lines(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any, *_: Any) -> Any:
    left, chunks = widen_factor(a.float()), formats.row_chunks(b.T)
    product = torch.cat([left @ widen_factor(b[:, some].float()) for some, _ in chunks], 1)
    product = product * scale_a * scale_b
    return (product if bias is None else product + bias,)


def _line_samples(make: Make) -> Iterator[dict[str, Any]]:
    for dtype, rows, width, depth, by_line in (
        (torch.int8, 5, 72, 272, True),
        (torch.int8, 12, 7, 9, False),
        (E4M3, 37, 40, 128, True),
    ):
        shapes = ((rows, 1), (1, width)) if by_line else ((1,), (1,))
        b = random_codes(make, dtype, width, depth).T
        small = 1 if dtype is E4M3 else 1 / 64
        yield {
            "a": random_codes(make, dtype, rows, depth),
            "b": b if by_line else b.contiguous(),
            "scale_a": make(*shapes[0]).float().abs() * small,
            "scale_b": make(*shapes[1]).float().abs() * small,
            "bias": make(width) if by_line else None,
            "out_dtype": make(0).dtype,
        }


def _sizes(left: Tensor, *others: Any) -> dict[str, int]:
    rows, width = math.prod(left.shape[:-1]), others[-1].shape[-1]
    return {"m": bucket(rows), "n": width, "k": left.shape[-1]}


def _flops(left: Tensor, *others: Any) -> int:
    return 2 * left.numel() * int(others[-1].shape[-1])


DECLARATIONS = (
    Declaration(
        "w8a8_block_scaled_mm",
        "`(A * As) @ (B * Bs).T`, in which each scale serves a block",
        (
            Parameter("A", values=Values.BITS),
            Parameter("B", is_weight=True, values=Values.BITS),
            *(Parameter(name, values=Values.POSITIVE) for name in ("As", "Bs")),
            Parameter("block_size", Kind.PAIR, (_TORCH_BLOCK, _TORCH_BLOCK)),
            output(),
            Parameter("output_dtype", Kind.DTYPE, None, keyword_only=True),
        ),
        short_forms=(ShortForm(("A", "B", "As", "Bs", "block_size", "output_dtype"), least=6),),
        infer=_infer_blocks,
        reference=_blocks,
        samples=_block_samples,
        dtypes=FLOATS,
        details=(
            "The factors are both e4m3 or both int8. `block_size` is along `B`'s rows and columns, "
            "and `As` is by token and group. The result is fp16 by default."
        ),
        sizes=_sizes,
        direct=_direct_blocks,
        flops=_flops,
        valid_values=lambda generator, A, B, As, Bs, *_: _valid_scales(generator, As=As, Bs=Bs),
    ),
    Declaration(
        "cutlass_scaled_mm",
        "`(a @ b) * scale_a * scale_b + bias`",
        (
            Parameter("a", values=Values.BITS),
            Parameter("b", is_weight=True, values=Values.BITS),
            *(Parameter(name, values=Values.POSITIVE) for name in ("scale_a", "scale_b")),
            Parameter("bias", default=None),
            output(),
            Parameter("out_dtype", Kind.DTYPE, None, keyword_only=True),
        ),
        short_forms=(
            ShortForm(("a", "b", "scale_a", "scale_b", "bias", "out_dtype", "out"), least=6),
        ),
        infer=_infer_lines,
        reference=_lines,
        samples=_line_samples,
        dtypes=FLOATS,
        details=(
            "The factors are both int8 or both e4m3. A scale is fp32, and holds one value or is "
            "`[M, 1]` or `[1, N]`. The result is fp16 by default."
        ),
        sizes=_sizes,
        flops=_flops,
        valid_values=lambda generator, a, b, scale_a, scale_b, *_: _valid_scales(
            generator, scale_a=scale_a, scale_b=scale_b
        ),
    ),
)
