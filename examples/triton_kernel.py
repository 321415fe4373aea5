"""Your own Triton kernel as `mul` in slot 20: cached, tuned and launched without Python.

With no GPU, run it with `TRITON_INTERPRET=1`.
"""

import sys

import torch
import triton
import triton.language as tl

import infini.ops as ops
from infini.ops.plugin import Backend, Call, Implementation, hookimpl, register
from infini.ops.plugin.triton import Launch, implementation

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit  # Parameters named like the operator's get its arguments.
def mul(input: tl.tensor, other: tl.tensor, out: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(input + i, i < n) * tl.load(other + i, i < n), i < n)


def launch(call: Call, BLOCK: int) -> Launch:
    return Launch([triton.cdiv(call["out"].numel(), BLOCK)], n=call["out"].numel())


def declines(call: Call) -> str | None:
    dense = (call["out"].shape, torch.float32, True)
    fits = [torch.is_tensor(t) and (t.shape, t.dtype, t.is_contiguous()) for t in call.arguments]
    return None if fits == [dense] * 3 else "it takes dense fp32 tensors of one shape"


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend("mine", "1.0", DEVICE)


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    variants = [{"constexprs": {"BLOCK": size}} for size in (512, 2048)]
    return [implementation("mul", 20, mul, launch, variants=variants, declines=declines)]


if __name__ == "__main__":
    register(sys.modules[__name__])
    a, b = torch.randn(2, 5000, device=DEVICE)
    assert torch.equal(ops.mul(a, b, implementation_index=20), a * b)
    print("Seconds per call, by slot:", ops.explain(ops.mul, a, b).timings)
