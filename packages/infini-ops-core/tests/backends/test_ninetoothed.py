"""Slot 9: on a GPU, in Triton's interpreter, and compiled for sm_90."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import infini.ops as ops
from infini.ops import testing
from infini.ops._backends import ninetoothed
from infini.ops._registry.registry import REGISTRY
from support import FLOATS, GPU, capture, pinned, run_python
from support.layouts import LAYOUTS

OPERATORS = ("add", "rms_norm", "silu_and_mul")
INSTALLED = [pytest.mark.triton, pytest.mark.ninetoothed]
H100 = {"max_shared_mem": 232448, "max_num_regs": 65536}


def each_device(*cpu_marks):
    cpu = pytest.param("cpu", marks=[*INSTALLED, pytest.mark.interpreted, *cpu_marks])
    cuda = pytest.param("cuda", marks=[*INSTALLED, GPU])
    return pytest.mark.parametrize("device", [cpu, cuda], indirect=True)


@pytest.fixture
def home(monkeypatch, tmp_path):
    """NineToothed makes a folder there when it is imported."""
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def driver(monkeypatch, home):
    """Stands in for Triton's, so that the CPU gets slot 9."""
    import triton

    limits = SimpleNamespace(get_device_properties=lambda index: H100)
    stand_in = SimpleNamespace(get_current_device=lambda: 0, utils=limits)
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in)
    monkeypatch.setattr(ninetoothed, "lacks_driver", lambda device: False)
    REGISTRY.forget_platforms()
    yield stand_in
    REGISTRY.forget_platforms()


@pytest.fixture
def device(request, home):
    if request.param == "cpu":
        request.getfixturevalue("driver")
    return request.param


def test_without_it_nothing_is_loaded_and_the_reason_is_listed():
    code = """
        import sys, torch, infini.ops as ops
        sys.modules["ninetoothed"] = None
        ops.add(torch.ones(3), 1)
        print([name for name in sys.modules if "ninetoothed." in name])
        from infini.ops._cli import app
        app(["list-backends", "--json"])
    """
    loaded, listed = run_python(code).stdout.split("\n", 1)
    (found,) = (backend for backend in json.loads(listed) if backend["name"] == "ninetoothed")
    assert (loaded, found["available"]) == ("[]", False)
    assert "pip install ninetoothed" in found["reason"]


def test_an_old_release_is_refused(monkeypatch):
    monkeypatch.setattr(ninetoothed, "_version", lambda: "0.9.1")
    assert "0.9.1 is too old" in ninetoothed.infini_ops_backend().unavailable()


@pytest.mark.triton
@pytest.mark.ninetoothed
@pytest.mark.interpreted
def test_the_interpreter_alone_does_not_bring_it():
    assert ops.Add.active_implementation_indices("cpu") == [0, 8, 10]


def calls(make):
    """Each with its result in fp64."""
    x, y, weight, wide = make(3, 5, 14), make(5, 1), make(14), make(1, 4100)

    def normalized(t):
        return t.double() * (t.double().square().mean(-1, keepdim=True) + 0.01).rsqrt()

    yield "add", (x, y, -2.5), {}, x.double() - 2.5 * y.double()
    yield "add", (wide, 3, 2), {}, wide.double() + 6
    yield "silu_and_mul", (x,), {}, functional.silu(x[..., :7].double()) * x[..., 7:].double()
    yield "rms_norm", (x, weight, 0.01), {"weight_offset": 1}, normalized(x) * (weight.double() + 1)
    yield "rms_norm", (wide, None, 0.01), {}, normalized(wide)


@each_device()
@pytest.mark.parametrize(
    ("dtype", "layout"), [*zip(FLOATS, ("reversed", "stepped", "contiguous"), strict=True)]
)
def test_results(device, dtype, layout):
    def make(*shape):
        return LAYOUTS[layout](torch.randn(shape, device=device).to(dtype))

    for name, arguments, keywords, wanted in calls(lambda *shape: make(*shape).tensor):
        out = make(*wanted.shape)
        getattr(ops, name)(*arguments, **keywords, out=out.tensor, config=pinned(9))
        torch.testing.assert_close(out.tensor, wanted.to(dtype))
        out.assert_guards_intact()


@each_device()
def test_in_place_it_runs_once(device):
    x = torch.ones(70, 33, device=device)
    ops.add(x, x, out=x, config=pinned(9))
    assert torch.equal(x, torch.full_like(x, 2))


@each_device()
def test_it_competes_in_the_tuner_but_is_no_default(device):
    x = torch.randn(4, 64, device=device)
    assert ops.SiluAndMul.active_implementation_indices(device)[-2:] == [9, 10]
    assert 9 in ops.explain(ops.silu_and_mul, x).timings
    platform = REGISTRY.platform(x.device)
    assert 9 not in [slot.index for name in OPERATORS for slot in platform.defaults(name)]


@each_device()
def test_it_declines_what_it_cannot_address(device):
    with pytest.raises(NotImplementedError, match="rows of up to 32768"):
        ops.rms_norm(torch.ones(32769, device=device), None, config=pinned(9))
    far = torch.empty(1 << 31, dtype=torch.bfloat16, device=device)[:: (1 << 31) - 1]
    with pytest.raises(NotImplementedError, match="tensors that span"):
        ops.add(far, 1, config=pinned(9))


@each_device(pytest.mark.exhaustive)
@pytest.mark.parametrize("name", OPERATORS)
def test_conformance(device, name):
    (subject,) = testing.subjects("ninetoothed", [name])
    assert (subject.device.type, subject.index) == (device, 9)
    testing.assert_conforms(subject)


@GPU
@pytest.mark.triton
@pytest.mark.ninetoothed
def test_a_first_call_can_be_captured(home):
    x, graph = torch.zeros(5, 1000, device="cuda"), torch.cuda.CUDAGraph()
    with capture(graph):
        y = ops.add(x, 2, config=pinned(9))
    x.fill_(1)
    graph.replay()
    assert torch.equal(y, torch.full_like(y, 3))


@pytest.mark.triton
@pytest.mark.ninetoothed
@pytest.mark.compiled
def test_each_compiles_with_wide_loads(offline, driver, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    compiled, launch = [], triton.JITFunction.run
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    driver.get_current_stream = lambda index: 0

    def only_compile(self, *args, warmup, **kwargs):
        compiled.append(launch(self, *args, warmup=True, **kwargs))

    monkeypatch.setattr(triton.JITFunction, "run", only_compile)
    x, weight = torch.empty(8, 4096, dtype=torch.bfloat16), torch.empty(4096)
    for name, arguments in (("add", (x, x)), ("silu_and_mul", (x,)), ("rms_norm", (x, weight))):
        getattr(ops, name)(*arguments, config=pinned(9))
    assert ["ld.global.v4" in kernel.asm["ptx"] for kernel in compiled] == [True] * 3
    for name, arguments, keywords, _ in calls(lambda *shape: torch.zeros(shape).half()):
        getattr(ops, name)(*arguments, **keywords, config=pinned(9))
    ops.rms_norm(x[:1, :1], weight[:1], config=pinned(9))  # Triton makes each 1 a constant.
    assert [".target sm_90" in kernel.asm["ptx"] for kernel in compiled] == [True] * 9
