"""`torch.autocast`."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from support import DEVICES, PRODUCTS, float_samples
from support.oracles import assert_right, expected, map_tensors

# Each takes a matrix, and a vector of its width.
TWINS = {
    "linear": (lambda x, v: ops.linear(x, x, v), lambda x, v: functional.linear(x, x, v)),
    "matmul": (ops.matmul, torch.matmul),
    "add": (ops.add, torch.add),
    "cat": (lambda x, v: ops.cat([x, v[None]]), lambda x, v: torch.cat([x, v[None]])),
    "silu": (lambda x, v: ops.silu(x), lambda x, v: functional.silu(x)),
    "swiglu": (lambda x, v: ops.swiglu(x[0], v), lambda x, v: x[0] * functional.silu(v)),
    "softmax": (lambda x, v: ops.softmax(x), lambda x, v: x.softmax(-1)),
    "scaled_softmax": (lambda x, v: ops.scaled_softmax(x, 2), lambda x, v: (2 * x).softmax(-1)),
    "attention": (
        lambda x, v: ops.scaled_dot_product_attention(x, x, v.expand(8, 8)),
        lambda x, v: functional.scaled_dot_product_attention(x, x, v.expand(8, 8)),
    ),
}
if hasattr(functional, "rms_norm"):
    TWINS["rms_norm"] = (
        lambda x, v: ops.rms_norm(x, x[0]),
        lambda x, v: functional.rms_norm(x, (8,), x[0], 1e-6),
    )
    TWINS["add_rms_norm"] = (
        lambda x, v: ops.add_rms_norm(x.amax(0), v, v)[0],
        lambda x, v: functional.rms_norm(x.amax(0) + v, (8,), v, 1e-6),
    )
FLOAT, BFLOAT, DOUBLE = torch.float32, torch.bfloat16, torch.float64
PAIRS = [(FLOAT, FLOAT), (BFLOAT, FLOAT), (BFLOAT, BFLOAT), (DOUBLE, DOUBLE)]


def samples(name, target):
    return float_samples(DECLARATIONS[name], target.randn)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TWINS)
def test_results_are_those_of_torch(route, device, name):
    if name == "attention" and torch.__version__ < "2.2":
        pytest.skip("this torch's autocast passes over its own attention")
    for first, second in PAIRS:
        x, v = torch.randn(8, 8, device=device).to(first), torch.randn(8, device=device).to(second)
        with torch.autocast(device, BFLOAT):
            ours, theirs = (function(x, v) for function in TWINS[name])
        assert ours.dtype is theirs.dtype
        assert (ours - theirs).norm() <= 2 * torch.finfo(BFLOAT).eps * theirs.norm()


@contextlib.contextmanager
def cuda_autocast():
    """`torch.autocast` turns itself off where there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="fake CUDA tensors need a GPU there")
@pytest.mark.parametrize("name", ["softmax", "matmul", "add_rms_norm"])
def test_cuda_has_rules_of_its_own(name):
    with FakeTensorMode(), cuda_autocast():
        x, v = (torch.empty(shape, device="cuda", dtype=BFLOAT) for shape in ((8, 8), (8,)))
        ours, theirs = (function(x, v).dtype for function in TWINS[name])
        on_host = ops.softmax(torch.empty(8, dtype=BFLOAT))
    assert ours is theirs
    assert ours is not BFLOAT or name == "add_rms_norm"  # Older releases leave their norm alone.
    assert on_host.dtype is BFLOAT


@pytest.mark.parametrize("name", ["gemm", "linear"])
def test_each_slot_gets_the_converted_tensors(target, name):
    for keywords in samples(name, target):
        with torch.autocast(target.device, BFLOAT):
            actual = target.call(name, **keywords)
        assert actual.dtype is BFLOAT
        assert_right(name, actual, expected(name, **map_tensors(torch.Tensor.bfloat16, keywords)))


@pytest.mark.parametrize("name", ["gemm", "matmul", "linear", "rms_norm"])
@pytest.mark.exhaustive_if_interpreted
def test_a_given_output_turns_it_off(target, name):
    for keywords in samples(name, target):
        wanted = expected(name, **keywords)
        out = {"y" if name == "gemm" else "out": target.randn(*wanted.shape)}
        with torch.autocast(target.device, BFLOAT):
            assert_right(name, target.call(name, **keywords, **out), wanted)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_warm_plan_follows_it_on_and_off(route, name):
    keywords = next(float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape)))
    for enabled in (False, True, False):
        with torch.autocast("cpu", BFLOAT, enabled):
            assert getattr(ops, name)(**keywords).dtype is (BFLOAT if enabled else FLOAT)


def test_gradients_reach_the_wide_weight():
    x, weight = torch.randn(3, 8).bfloat16(), torch.randn(4, 8, requires_grad=True)
    with torch.autocast("cpu"):
        losses = [linear(x, weight).sum() for linear in (ops.linear, functional.linear)]
    assert_close(*(torch.autograd.grad(loss, weight) for loss in losses))


def test_streams_classes_and_explain_take_mixed_dtypes():
    x, weight = torch.randn(3, 8).bfloat16(), torch.randn(4, 8)
    wanted = ops.linear(x, weight.bfloat16())
    with torch.autocast("cpu"):
        assert_close(ops.linear(x, weight, stream=0), wanted)
        assert_close(ops.Linear(x, weight)(x, weight), wanted)
        assert ops.explain(ops.linear, x, weight).source == "stored"
