"""When slot 10 is present, how it is tuned, and kernels of the user's own."""

import json
from pathlib import Path

import pytest
import torch

import infini.ops as ops
from infini.ops._registry import registry as _registry
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import TritonRuntime
from infini.ops.plugin.triton import Launch, Specialized, implementation
from infini.ops.tuning import _manager
from infini.ops.tuning._queries import describe_call
from support import GPU, TRITON, TRITON_TARGETS, Target, float_samples, pinned, run_cli, run_python
from support.oracles import assert_right, expected

each_target = pytest.mark.parametrize("target", TRITON_TARGETS)
EXAMPLE = Path(__file__).parents[4] / "examples/triton_kernel.py"


def triton_status(*path, **environment):
    listed = run_cli("list-backends", "--json", path=path, CUDA_VISIBLE_DEVICES="", **environment)
    return next(backend for backend in json.loads(listed.stdout) if backend["name"] == "triton")


@pytest.mark.triton
def test_it_is_present_only_where_a_backend_offers_a_runtime():
    assert triton_status()["reason"] == "no backend offers a Triton runtime for cpu"
    assert len(triton_status(TRITON_INTERPRET="1")["slots"]["10"]) == len(TRITON)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("__version__ = '3.6.0'\nraise OSError('no libtriton')", "raised OSError: no libtriton"),
        ("__version__ = '2.1.0'", "Triton 2.1.0 is too old"),
    ],
)
def test_an_unusable_triton_says_why(tmp_path, source, reason):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton/__init__.py").write_text(source)
    assert reason in triton_status(tmp_path, TRITON_INTERPRET="1")["reason"]


def test_options_with_no_slot_10_are_checked_and_then_unused():
    a = torch.ones(4)
    assert torch.equal(ops.add(a, a, config={"num_warps": 4}), 2 * a)
    with pytest.raises(ValueError, match="Unknown Triton JIT config field `warps`"):
        ops.add(a, a, config={"warps": 4})


def test_nothing_under_the_plugin_names_a_platform():
    root = Path(ops.__file__).parent
    for path in [*root.glob("plugin/triton/*.py"), *root.glob("_backends/triton/**/*.py")]:
        text = path.read_text().lower()
        assert not [word for word in ("cuda", "nvidia", "cubin", "ptx") if word in text], path


@each_target
def test_a_first_call_times_a_few_variants_and_tune_times_the_rest(target):
    a = target.randn(64)
    assert 10 in ops.explain(ops.add, a, a).timings
    call, _ = describe_call(ops.add, (a, a), {})
    platform = _registry.REGISTRY.platform(call.device)

    def variants():
        entry = _manager.consult(call, platform, may_measure=False).entry
        return sum(outcome.backend == "triton" for outcome in entry.ranking), entry.partial

    assert variants() in [(1, True), (2, True)]
    assert [_manager.tune_ahead(call, platform) for _ in range(2)] == [True, False]
    assert variants() == (7, False)


@each_target
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("add", {"input": (3, 3000), "other": (3000,)}),
        ("rms_norm", {"input": (9, 520), "weight": (520,)}),
        ("linear", {"input": (70, 72), "weight": (40, 72), "bias": (40,)}),
    ],
)
def test_every_variant_is_right(target, name, shapes):
    keywords = {key: target.randn(*shape, dtype=torch.bfloat16) for key, shape in shapes.items()}
    call, _ = describe_call(getattr(ops, name), (), keywords)
    platform = _registry.REGISTRY.platform(call.device)
    slot = platform.slot(name, 10)
    for variant in [*slot.variants(call), *slot.extra_variants(call)]:
        call["out"].fill_(torch.nan)
        slot.prepare(call, variant).plan(call, platform.placement).repeat([call.arguments], 1)
        assert_right(name, call["out"], expected(name, **keywords))
    assert isinstance(slot.prepare(call, "unheard-of"), str)


@GPU
@pytest.mark.triton
@pytest.mark.parametrize("name", ["add", "div", "rms_norm", "silu_and_mul", "linear"])
def test_a_runtime_with_no_direct_launch_uses_tritons_launcher(monkeypatch, name):
    target, side = Target("cuda", "triton"), torch.cuda.Stream()
    samples = list(float_samples(DECLARATIONS[name], target.randn))[-3:]
    assert ops.explain(getattr(ops, name), **samples[0], config=pinned(10)).note == ""
    platform = _registry.REGISTRY.platform(torch.device("cuda", 0))
    monkeypatch.setattr(platform, "triton", TritonRuntime())
    getattr(ops, DECLARATIONS[name].class_name).clear_cache()
    for keywords in samples:
        torch.cuda.synchronize()
        result = target.call(name, **keywords, stream=side)
        side.synchronize()
        assert_right(name, result, expected(name, **keywords))
    note = ops.explain(getattr(ops, name), **samples[0], config=pinned(10)).note
    assert note == "it runs through Triton's own launcher: the backend has no direct launch"


@GPU
@pytest.mark.triton
@pytest.mark.parametrize("scratch", [(8,), (8, 4), (8, 8, 8)], ids=str)
def test_a_layout_that_the_kernel_contradicts_uses_tritons_launcher(monkeypatch, scratch):
    monkeypatch.setattr("infini_ops_nvidia._triton._SCRATCH_PARAMETERS", scratch)
    monkeypatch.setattr("infini.ops.plugin.triton._compiler._loaded", {})
    a = torch.ones(8, device="cuda")
    assert ops.add(a, a, 2, config=pinned(10)).tolist() == [3] * 8
    assert "parameter" in ops.explain(ops.add, a, a, config=pinned(10)).note


@pytest.mark.triton
def test_the_example_runs():
    interprets = str(int(not torch.cuda.is_available()))
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert " 20: " in run_python(code, EXAMPLE, TRITON_INTERPRET=interprets).stdout


@pytest.fixture
def scale():
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton resolves names in the kernel's module.

    @triton.jit
    def scale(input, other, out, n, step, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(input + i * step, i < n) * other, i < n)

    return scale


def launch_scale(call, BLOCK):
    n = len(call["out"])
    return Launch([-(-n // BLOCK)], n=n, step=Specialized(call["input"].stride(0)))


@each_target
def test_a_users_kernel_gets_each_calls_number_and_options(target, install, scale):
    own = implementation("mul", 20, scale, launch_scale, variants=[{"constexprs": {"BLOCK": 64}}])
    install("mine", own, device_type=target.device)
    a = target.randn(200)
    for view, factor in [(a, 2), (a, 3), (a, 0.5), (a[::2], -1.5)]:
        assert torch.equal(ops.mul(view, factor, config=pinned(20)), view * factor)
    choice = ops.explain(ops.mul, a, 2, config={"constexprs": {"BLOCK": 32}})
    assert (choice.implementation_index, choice.variant) == (20, "BLOCK=32")


@each_target
@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (lambda call, BLOCK: Launch([1], n=1), "`mul` has no parameter `step`"),
        (lambda call, BLOCK: Launch([1], n=1, step=1, m=1), "the kernel has no parameter `m`"),
        (lambda call, BLOCK: Launch([1], n=1, step=1, out=call["out"]), "not Tensor"),
        (lambda call, BLOCK: Launch([0], n=1, step=1), "the grid"),
    ],
)
def test_a_mistaken_launch_says_why(target, install, scale, launch, reason):
    own = implementation("mul", 20, scale, launch, variants=[{"constexprs": {"BLOCK": 64}}])
    install("mine", own, device_type=target.device)
    with pytest.raises(ops.InfiniOpsError, match=reason):
        ops.mul(target.randn(4), 2, config=pinned(20))


def test_a_plain_function_is_no_kernel():
    with pytest.raises(TypeError, match=r"under `@triton\.jit`"):
        implementation("mul", 20, launch_scale, launch_scale)
