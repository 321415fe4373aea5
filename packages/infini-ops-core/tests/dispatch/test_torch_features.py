"""Autograd, inference mode, lazy bits, modes, tracers and transforms."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import infini.ops as ops
from infini.ops import _native
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import Implementation
from support import BASIC, DEVICES, GPU, float_samples, pinned
from support.backends import NATIVE_SLOT
from support.oracles import assert_right, expected, map_tensors


class Adder:
    def __init__(self, device, index):
        self.device, self._config = device, pinned(index)

    def __call__(self, *args, **kwargs):
        return ops.add(*args, **kwargs, config=self._config)

    def randn(self):
        return torch.randn(8, device=self.device)


def add_behind_torchs_back(input, other, alpha, out):
    out.data.numpy()[:] = input.data.numpy() + alpha * other.data.numpy()


@pytest.fixture(
    params=[
        ("cpu", 8),
        ("cpu", NATIVE_SLOT),
        ("cpu", 21),
        pytest.param(("cuda", 8), marks=GPU),
        pytest.param(("cuda", 0), marks=GPU),
    ],
    ids=lambda pair: f"{pair[0]}-{pair[1]}",
)
def add(request, route, native, install):
    """A warm `add` in each kind of slot: torch's, compiled and Python."""
    install("python", Implementation("add", 21, add_behind_torchs_back))
    adder = Adder(*request.param)
    adder(adder.randn(), adder.randn())
    adder(adder.randn(), adder.randn(), adder.randn())
    return adder


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="a later torch may lose the quick routes")
def test_the_quickest_route_is_found():
    assert _native.use_routes(True, True)


def test_a_gradient_is_never_dropped_silently(add):
    x, leaf = add.randn(), torch.nn.Parameter(add.randn())
    add(add(leaf, x), leaf * 2).backward(x)
    assert_close(leaf.grad, 3 * x)
    for arguments in [(leaf, x, add.randn()), (x, leaf * 2, add.randn()), (x, x, leaf)]:
        with pytest.raises(ops.InfiniOpsError, match=r"with an output given.*requires grad"):
            add(*arguments)
    with torch.no_grad():
        assert_close(add(leaf, x), leaf + x)
        assert_close(add(x, x, leaf), 2 * x)


def test_a_gradient_inside_a_list_is_seen():
    with pytest.raises(ops.InfiniOpsError, match="`tensors` requires grad"):
        ops.cat([torch.ones(2), torch.ones(2, requires_grad=True)], out=torch.ones(4))


def test_overwriting_a_saved_tensor_fails_backward(add):
    saved = add.randn()
    loss = (add.randn().requires_grad_() * saved).sum()
    add(add.randn(), add.randn(), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", BASIC)
def test_every_operator_counts_as_a_write(target, name):
    keywords = next(float_samples(DECLARATIONS[name], target.randn))
    keywords["y" if name == "gemm" else "out"] = out = target.call(name, **keywords)
    version = out._version
    target.call(name, **keywords)
    assert out._version > version
    with torch.inference_mode():
        keywords["y" if name == "gemm" else "out"] = out.clone()
    with pytest.raises(RuntimeError, match=r"(?i)inference"):
        target.call(name, **keywords)


def test_inference_tensors(add):
    ops.Add.clear_cache()
    x = add.randn()
    with torch.inference_mode():
        frozen = add.randn()
        assert_close(add(x, x, frozen), 2 * x)
        assert add(x, x).is_inference()
    with pytest.raises(RuntimeError, match=r"(?i)inference"):
        add(x, x, frozen)
    assert_close(add(frozen, x, add.randn()), 3 * x)
    assert not add(x, x).is_inference()


def test_negative_bit(add):
    x = add.randn()
    negated = torch._neg_view(x)
    assert_close(add(negated, add.randn().zero_()), -x)
    out = torch._neg_view(add.randn())
    assert add(x, x, out) is out
    assert_close(out.resolve_neg(), 2 * x)


@pytest.mark.parametrize("device", DEVICES)
def test_conjugate_views(route, device):
    z = torch.randn(3, dtype=torch.cfloat, device=device)
    for view in (z.imag, z.conj().imag, z, z.conj()):
        assert_close(ops.add(view, 1), view + 1)
        assert_close(ops.cat([view, view]), torch.cat([view, view]))


def test_zero_tensor(add):
    x = add.randn()
    assert_close(add(x, torch._efficientzerotensor(8, device=add.device)), x)


def test_forward_mode_duals_are_refused(add):
    x = add.randn()
    with forward_ad.dual_level():
        with pytest.raises(ops.InfiniOpsError, match="tangent"):
            add(forward_ad.make_dual(x, x), x)
        assert_close(add(x, x), 2 * x)
    with pytest.raises(RuntimeError):
        torch.func.jvp(lambda t: add(t, x), (x,), (x,))
    with pytest.raises(ops.InfiniOpsError, match=r"use `torch\.autograd\.grad`"):
        torch.func.grad(lambda t: add(t, x).sum())(x)


@pytest.mark.filterwarnings("ignore")
def test_vmap(add):
    rows, x = torch.randn(3, 8, device=add.device), add.randn()
    assert_close(torch.vmap(lambda row: add(row, x))(rows), rows + x)
    with pytest.raises(RuntimeError):
        torch.vmap(lambda row: add(row, x, add.randn()))(rows)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has removed it")
def test_jit_trace_records_the_call(add):
    def function(a, b):
        return add(add(a, b), b, torch.empty_like(a)) * 2

    traced = torch.jit.trace(function, (add.randn(), add.randn()))
    for _ in range(4):
        a, b = add.randn(), add.randn()
        assert_close(traced(a, b), (a + 2 * b) * 2)


@pytest.mark.parametrize("name", BASIC)
def test_meta_and_fake_tensors_get_the_right_shapes(route, name):
    operator = getattr(ops, name)
    for keywords in float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape)):
        real = operator(**keywords, implementation_index=8)
        meta = operator(**map_tensors(lambda tensor: tensor.to("meta"), keywords))
        with FakeTensorMode() as mode:
            fake = operator(**map_tensors(mode.from_tensor, keywords))
        assert (meta.device.type, fake.device.type) == ("meta", "cpu")
        for result in (meta, fake):
            assert (result.shape, result.dtype) == (real.shape, real.dtype)


@pytest.mark.parametrize("name", BASIC)
def test_modes_see_every_operator(route, name):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    for keywords in float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape)):
        for mode in (Functions, Dispatches):
            seen.clear()
            with mode():
                result = getattr(ops, name)(**keywords)
            assert sum(entry.startswith(f"infini.{name}") for entry in seen) == 1
            assert_right(name, result, expected(name, **keywords))


def test_tensor_subclass(add):
    class Tagged(torch.Tensor):
        pass

    x = add.randn()
    result = add(x.as_subclass(Tagged), x)
    assert type(result) is Tagged
    assert_close(result.as_subclass(torch.Tensor), 2 * x)


def test_a_default_device_stays_on_the_fast_path(add, monkeypatch):
    monkeypatch.setattr(ops.add, "_divert", None, raising=False)
    x = add.randn()
    with torch.device("meta"):
        result, tuned = add(x, x), ops.add(x, x)
        assert torch.empty(1).is_meta
    assert_close(result, 2 * x)
    assert_close(tuned, 2 * x)


def test_a_device_that_hides_its_memory_runs_in_slot_8():
    backend = pytest.importorskip("torch._lazy.ts_backend")
    with contextlib.suppress(RuntimeError):  # Already initialised.
        backend.init()
    x = torch.arange(4.0).to("lazy")
    assert ops.mul(x, x).cpu().tolist() == [0, 1, 4, 9]
