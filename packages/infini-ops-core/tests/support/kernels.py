"""Triton kernels around single helpers."""

import triton
import triton.language as tl

from infini.ops._backends.triton import common

round_to_tf32 = common.round_to_tf32.function


@triton.jit
def rounded_to_tf32(values, COUNT: tl.constexpr):
    places = values + tl.arange(0, COUNT)
    tl.store(places, round_to_tf32(tl.load(places)))
