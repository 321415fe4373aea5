"""The kernels of a decoding step, on the device: bf16, tuned, and replayed from graphs.

Norms are beside FlashInfer's, with and without its programmatic launch, whichever is quicker. It
needs `flashinfer-python`. The fused products have cold weights, and are beside the tuned operators
that they replace. Arguments name the tables to run.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from host_time import randn
from report import Row, print_table
from transformer import COLD_BYTES, over, replayed

import infini.ops as ops

CALLS, WIDTH = 400, 5120


def norm_rows() -> Iterator[Row]:
    peer = importlib.import_module("flashinfer.norm")
    for rows in (1, 64):
        x, other, weight = randn(rows, WIDTH), randn(rows, WIDTH), randn(WIDTH)
        for operator, theirs, arguments in (
            (ops.rms_norm, peer.rmsnorm, (x, weight, 1e-6, other)),
            (ops.fused_add_rms_norm, peer.fused_add_rmsnorm, (x, other, weight, 1e-6)),
        ):
            sets = [arguments] * CALLS
            rivals = (over(theirs, sets, enable_pdl=early) for early in (False, True))
            ours, *others = replayed(over(operator, sets), *rivals)
            label, times = f"`{operator.__name__}`, {rows} rows", [f"{t * 1e6:.2f}" for t in others]
            yield Row(label, f"{ours * 1e6:.2f} us", ", ".join(times), min(others) / ours, 1, 1.2)


def _apart(x: Any, *weights: Any) -> Any:
    products = [ops.linear(x, weight) for weight in weights]
    return ops.swiglu(*products) if len(products) == 2 else products


def product_rows() -> Iterator[Row]:
    for operator, depth, widths in (
        (ops.qkv_linear, 4096, (4096, 1024, 1024)),
        (ops.gated_linear, 4096, (14336, 14336)),
        (ops.fused_linear, 4096, (4096,)),
        (ops.fused_linear, 14336, (4096,)),
    ):
        size = 2 * depth * sum(widths)
        weights = [[randn(n, depth) for n in widths] for _ in range(1 + COLD_BYTES // size)]
        for rows in (1, 8, 32):
            x = randn(rows, depth)
            sets = [(x, *each) for each in weights] * 4
            fused = functools.partial(operator, constant_weights=True)
            ours, apart = replayed(over(fused, sets), over(_apart, sets))
            label = f"`{operator.__name__}`, {rows} x {sum(widths)} x {depth}"
            rate = f"{ours * 1e6:.1f} us, {size / ours / 1e12:.2f} TB/s"
            yield Row(label, rate, f"{apart * 1e6:.1f} us", apart / ours)


TABLES = {
    "norms": (f"Speed over FlashInfer's, {WIDTH} wide", norm_rows),
    "products": ("Speed over the operators apart", product_rows),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        title, table = TABLES[name]
        print_table(f"{title}: {torch.cuda.get_device_name()}", list(table()))
