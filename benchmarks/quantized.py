"""Quantised products from a bf16 input, at Llama-3.1-8B's MLP shapes and gpt-oss-20b's experts.

Calls are tuned, and replayed from graphs with weights in a rotation that overflows the L2 cache.
Each figure is the speed over bf16. Torch's FP8 product is timed without quantising its input, and
ours with that. Arguments name the tables to run.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from experts import calls_of, weights_of
from host_time import randn
from report import Row, print_table
from torch import Tensor
from torch.nn import functional
from transformer import COLD_BYTES, TRITON, Work, over, replayed

import infini.ops as ops

SHAPES = ((28672, 4096), (14336, 4096), (4096, 14336))
# By rows: the speed required, and the goal.
TARGETS: dict[str, dict[int, tuple[float, ...]]] = {
    "fp8": {1: (1.8, 2.1), 16: (1.8, 2.1), 64: (1.6, 2.0)},
    "int4": {1: (2.7, 3.7), 16: (2.7, 3.7), 64: (1.6, 2.5), 512: (), 4096: (0.85, 1.0)},
}
GROUP = 128


def _cold(weight: Any) -> list[Any]:
    return [copy.deepcopy(weight) for _ in range(1 + COLD_BYTES // weight.nbytes)]


def _side(function: Any, x: Tensor, weights: list[Any], *rest: Any, **options: Any) -> list[Work]:
    repeats = 4 if len(x) <= 64 else 1
    return over(function, [(x, weight, *rest) for weight in weights] * repeats, **options)


def _in_torch(scheme: str, x: Tensor, weights: list[ops.QuantizedWeight]) -> list[Work]:
    """On the same bytes. Only its time is of use."""
    if scheme == "int4":
        weights = weights if len(x) <= 64 else weights[:1]  # It then takes milliseconds.
        packed = [torch._convert_weight_to_int4pack(weight.codes, 8) for weight in weights]
        scales = randn(x.shape[1] // GROUP, weights[0].shape[0], 2)
        return _side(torch._weight_int4pack_mm, x, packed, GROUP, scales)
    one, codes = torch.ones((), device=x.device), [weight.codes.T for weight in weights]
    return _side(torch._scaled_mm, x.to(codes[0].dtype), codes, one, one, out_dtype=x.dtype)


def _require_close(actual: Tensor, expected: Tensor, share: float) -> None:
    error = float((actual - expected).float().norm() / expected.float().norm())
    if not error < share:
        raise AssertionError(f"the result is off by {error:.1%}")


def _row(label: str, slot: int, times: list[float], bars: tuple[float, ...]) -> Row:
    ours, baseline, *others = times
    rivals = zip(("slot 10", "torch's"), others, strict=False)
    beside = "".join(f"; {name} {baseline / time:.2f}" for name, time in rivals)
    texts = f"{ours * 1e6:.1f} us in slot {slot}", f"{baseline * 1e6:.1f} us{beside}"
    required, goal = (*bars, None, None)[:2]
    return Row(label, *texts, baseline / ours, required, goal)


def weight_rows(scheme: str) -> Iterator[Row]:
    for n, k in SHAPES:
        plain = _cold(randn(n, k) / k**0.5)
        weights = _cold(ops.quantize(plain[0], scheme))
        for rows, bars in TARGETS[scheme].items():
            x, first = randn(rows, k), weights[0]
            expected = functional.linear(x, first.dequantize(x.dtype))
            _require_close(ops.quantized_linear(x, first), expected, 0.01)
            times = replayed(
                _side(ops.quantized_linear, x, weights),
                _side(functional.linear, x, plain),
                _side(ops.quantized_linear, x, weights, config=TRITON),
                _in_torch(scheme, x, weights),
            )
            slot = ops.explain(ops.dequantized_linear, x, **vars(first)).implementation_index
            yield _row(f"{rows} x {n} x {k}", slot, times, bars)


def block_rows() -> Iterator[Row]:
    in_blocks = functools.partial(ops.quantized_linear, quantize_input=True)
    for n, k in SHAPES:
        x, plain = randn(4096, k), _cold(randn(n, k) / k**0.5)
        weights = _cold(ops.quantize(plain[0], "fp8_block"))
        _require_close(in_blocks(x, weights[0]), functional.linear(x, plain[0]), 0.05)
        times = replayed(
            _side(in_blocks, x, weights),
            _side(functional.linear, x, plain),
            _side(in_blocks, x, weights, config=TRITON),
            _in_torch("fp8", x, weights),
        )
        codes, scales = ops.per_token_group_quant_fp8(x, GROUP)
        factors = codes, weights[0].codes, scales, weights[0].scales
        choice = ops.explain(ops.w8a8_block_scaled_mm, *factors, output_dtype=x.dtype)
        yield _row(f"4096 x {n} x {k}", choice.implementation_index, times, (1.35, 1.9))


def gate_rows() -> Iterator[Row]:
    gate, x = randn(2, 4096, 14336)
    for size in (GROUP, 14336):
        quantize = functools.partial(ops.per_token_group_quant_fp8, group_size=size)
        fused, apart = replayed(
            [functools.partial(quantize, x, gate=gate)] * 2,
            [lambda: quantize(ops.swiglu(x, gate))] * 2,  # noqa: B023
        )
        yield Row(
            f"groups of {size}", f"{fused * 1e6:.1f} us", f"{apart * 1e6:.1f} us", apart / fused
        )


def expert_rows() -> Iterator[Row]:
    plain = weights_of(32, 2880, 2880)
    weights = [ops.quantize(weight, "mxfp4") for weight in plain]
    plain = [weight.dequantize(torch.bfloat16) for weight in weights]
    run: Any = functools.partial(ops.fused_experts, activation="swigluoai")
    for tokens, count in ((1, 32), (4, 16), (32, 8), (4096, 2)):
        theirs = calls_of(plain, tokens, 4, count)
        ours = [(x, *weights, *routing) for x, _, _, *routing in theirs]
        _require_close(run(*ours[0]), run(*theirs[0]), 0.01)
        times = replayed(over(run, ours), over(run, theirs), over(run, ours, config=TRITON))
        slot = ops.explain(run.func, *ours[0], **run.keywords).implementation_index
        used = sum(len(call[-1].unique()) for call in theirs) / count / 32
        rate = used * sum(weight.nbytes for weight in weights) / times[0] / 1e12
        yield _row(f"{tokens} tokens, {rate:.2f} TB/s", slot, times, ())


TABLES: dict[str, tuple[str, Any]] = {
    "fp8": ("FP8 weights, over `F.linear`", functools.partial(weight_rows, "fp8")),
    "int4": ("int4 in groups of 128, over `F.linear`", functools.partial(weight_rows, "int4")),
    "blocks": ("Both factors in FP8 blocks, over `F.linear`", block_rows),
    "gate": ("Quantising a gated [4096, 14336], over `swiglu` and that apart", gate_rows),
    "experts": ("4 of 32 MXFP4 experts, over `fused_experts` in bf16", expert_rows),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        title, table = TABLES[name]
        print_table(f"{title}: {torch.cuda.get_device_name()}", list(table()))
