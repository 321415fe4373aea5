"""Helpers that the tests of every package share."""

import contextlib
import functools
import gc
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import infini.ops as ops
from infini.ops._backends import cpu, triton
from infini.ops._cases.accuracy import Expected
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._dtypes import FP8
from infini.ops.plugin import Library
from support.processes import run_python

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
PRODUCTS = ("gemm", "matmul", "mm", "bmm", "addmm", "linear")
BASIC_TRITON = ("add", "sub", "mul", "div", "cast", *PRODUCTS, "rms_norm", "silu_and_mul")
# One output and only float tensors, which the simpler tests assume.
BASIC = (*BASIC_TRITON, "copy", "fill", "cat")
ATTENTIONS = ("scaled_dot_product_attention", "flash_attn_varlen_func", "flash_attn_with_kvcache")
# These have an oracle too. Any other operator is held to its declaration by the conformance suite.
TRANSFORMER = (
    *("relu", "sigmoid", "silu", "gelu", "swiglu", "add_rms_norm", "fused_add_rms_norm"),
    *("softmax", "scaled_softmax", "causal_softmax", "argmax", "embedding", "rotary_embedding"),
    *("reshape_and_cache_flash", *ATTENTIONS, "top_k_top_p_sampling_from_logits"),
)
TRITON = [implementation.operator for implementation in triton.infini_ops_implementations()]
CPU_KERNELS = [implementation.operator for implementation in cpu.infini_ops_implementations()]
# All that each maker's kernels may give as a reason to decline a sample.
_RARE = "`alibi_slopes`|`rotary_cos`|`cache_leftpad`"
_DECLINES = {
    "triton": "takes no (`rotary_cos`|`cache_leftpad`|`dtype`|empty `q`|empty factor|empty input"
    "|`scale_grad_by_freq`)",
    "cpu": f"takes no ({_RARE}|`max_norm`|empty `q`|fp8)|`softmax`.*no dtype|up to (16|64)"
    "|each head must be dense|`weight` of dense rows|tensors of one dtype|dense and aligned",
    "vendor": f"takes no ({_RARE}|`attn_mask`|`max_norm`|empty `q`)|`softmax`.*no dtype"
    "|dense and aligned along|16-bit factors only|must flatten"
    "|16-bit heads of|each head must be dense|four dimensions only"
    "|groups of that size|from 1 to (256 rows|16 routes)",
}
EMULATED_LIBRARY = os.environ.get("EMULATED_LIBRARY")  # From `ci/emulate`.
GPU = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


# Whether each call of this test that was pinned to a maker's slot ran there.
SERVED = []


def mismatch(actual, expected, tolerance, by_row=False):
    """How many elements are wrong, or `None`."""
    return Expected(expected, tolerance, by_row).count_wrong(actual) or None


def float_samples(declaration, make):
    """Less those with fp8, which the conformance suite checks."""

    def make_any(*shape, dtype=None):
        return make(*shape) if dtype is None else torch.empty(shape, dtype=dtype)

    for keywords in declaration.samples(make_any):
        dtypes = [getattr(value, "dtype", value) for value in keywords.values()]
        is_fp8 = any(dtype is fp8 for dtype in dtypes for fp8 in FP8)
        if not is_fp8 and keywords.get("kv_cache_dtype", "auto") == "auto":
            yield keywords


@functools.cache
def nvidia_library():
    package = importlib.util.find_spec("infini_ops_nvidia")
    built = package and Path(package.origin).with_name("libinfini_ops_nvidia.so")
    return built and Library(str(EMULATED_LIBRARY or built))


@functools.cache
def nvidia_versions():
    """The schema version of each operator that it has a kernel for."""
    entries = nvidia_library().implementations() if nvidia_library() else ()
    return {entry.operator: entry.schema_version for entry in entries}


def pinned(index):
    return ops.Config(implementation_index=index, strict=True)


@dataclass(frozen=True)
class Target:
    """A device, and whose slot runs each operator on it: torch's, Triton's or its owner's."""

    device: str
    maker: str = "torch"

    @property
    def is_interpreted(self):
        return (self.device, self.maker) == ("cpu", "triton")

    def lacks(self, name):
        served = {"triton": TRITON, "cpu": CPU_KERNELS}.get(self.maker, DECLARATIONS)
        served = nvidia_versions() if self.maker == "vendor" else served
        return name in DECLARATIONS and name not in served

    def slot(self, name):
        """Torch's stands in, in tests of several operators, for one that the maker lacks."""
        if self.maker == "torch" or self.lacks(name):
            return 8
        return 10 if self.maker == "triton" else int(self.maker == "vendor" and name in PRODUCTS)

    def call(self, name, *args, **kwargs):
        run, slot = functools.partial(getattr(ops, name), *args, **kwargs), self.slot(name)
        # The CPU's kernels leave much to torch's, by design.
        with self.unless_declined() if self.maker == "cpu" else contextlib.nullcontext():
            try:
                result = run(config=pinned(slot))
            except Exception as error:
                SERVED.append("declines the call" not in str(error))
                raise
            SERVED.extend([True] * (slot != 8))
            return result
        return run(config=pinned(8))

    @contextlib.contextmanager
    def unless_declined(self):
        try:
            yield
        except NotImplementedError as error:
            if self.maker == "torch" or not re.search(_DECLINES[self.maker], str(error)):
                raise

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device).to(dtype)


INTERPRETED = [pytest.mark.triton, pytest.mark.interpreted]
TRITON_TARGETS = [
    pytest.param(Target("cpu", "triton"), id="cpu-triton", marks=INTERPRETED),
    pytest.param(
        Target("cuda", "triton"),
        id="cuda-triton",
        marks=[GPU, pytest.mark.triton, pytest.mark.kernels],
    ),
]
GPU_TARGETS = [
    pytest.param(Target("cuda"), id="cuda-torch", marks=GPU),
    pytest.param(Target("cuda", "vendor"), id="cuda-nvidia", marks=[GPU, pytest.mark.kernels]),
    TRITON_TARGETS[1],
]
# For graphs, long sleeps and huge tensors, which do not suit `compute-sanitizer`.
UNSANITIZED_TARGETS = [pytest.param(*p.values, id=p.id, marks=GPU) for p in GPU_TARGETS]
if EMULATED_LIBRARY:
    GPU_TARGETS[1] = pytest.param(
        Target("cpu", "vendor"), id="emulated", marks=pytest.mark.emulated
    )
TARGETS = [
    pytest.param(Target("cpu"), id="cpu-torch"),
    pytest.param(Target("cpu", "cpu"), id="cpu-kernels"),
    TRITON_TARGETS[0],
    *GPU_TARGETS,
]


def capture(graph):
    gc.collect()  # An earlier test's graph, if it is freed during a capture, ends it.
    return torch.cuda.graph(graph)


def run_cli(*arguments, **options):
    return run_python("from infini.ops._cli import app; app()", *arguments, **options)
