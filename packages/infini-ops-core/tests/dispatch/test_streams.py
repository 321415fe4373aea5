"""Streams, devices, graphs and TF32 on a GPU."""

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import Implementation
from support import BASIC, GPU_TARGETS, capture, float_samples, pinned, run_python
from support.backends import plain_add
from support.oracles import assert_right, expected

pytestmark = pytest.mark.gpu
each_gpu_target = pytest.mark.parametrize("target", GPU_TARGETS)

SLEEP_CYCLES = 40_000_000


@each_gpu_target
@pytest.mark.parametrize("how", ["current", "object", "handle", "default"])
@pytest.mark.parametrize("allocating", [False, True])
def test_a_call_follows_earlier_work_on_its_stream(route, target, how, allocating):
    side, default = torch.cuda.Stream(), torch.cuda.default_stream()
    working, current = {"current": (side, side), "default": (default, side)}.get(
        how, (side, default)
    )
    stream = {"current": None, "object": side, "handle": side.cuda_stream, "default": 0}[how]
    for name, wanted in [("add", 2), ("add", 2), ("mm", 64), ("mm", 64)]:
        x = torch.zeros(64, 64, device="cuda")
        out = None if allocating else torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(working):
            torch.cuda._sleep(SLEEP_CYCLES)
            x.fill_(1)
        with torch.cuda.stream(current):
            result = target.call(name, x, x, out=out, stream=stream)
            assert torch.cuda.current_stream() == current
        torch.cuda.synchronize()
        assert (result == wanted).all()


def test_a_cold_tuned_call_follows_its_stream():
    side, x = torch.cuda.Stream(), torch.zeros(64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLEEP_CYCLES)
        x.fill_(1)
    result = ops.add(x, x, stream=side)
    side.synchronize()
    assert (result == 2).all()


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs the device-neutral `torch.Stream`")
def test_a_device_neutral_stream():
    stream, x = torch.Stream("cuda"), torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    result = ops.add(x, x, stream=stream)
    stream.synchronize()
    assert result.tolist() == [2] * 4
    with pytest.raises(ValueError, match="`stream` is on cuda:0, but the tensors are on cpu"):
        ops.add(x.cpu(), 1, stream=stream)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_gpu_target
def test_tensors_on_a_device_that_is_not_current(target):
    x = torch.ones(64, 64, device="cuda:1")
    for out in (None, None, torch.empty_like(x)):
        for name, wanted in [("add", 2), ("mm", 64)]:
            for result in (target.call(name, x, x, out=out), getattr(ops, name)(x, x, out=out)):
                assert (result.device, torch.cuda.current_device()) == (x.device, 0)
                assert (result == wanted).all()


@each_gpu_target
@pytest.mark.parametrize("name", BASIC)
def test_a_graph_outlives_its_plans(target, name):
    calls = list(
        float_samples(DECLARATIONS[name], lambda *shape: target.randn(*shape, dtype=torch.half))
    )
    # Torch creates its cuBLAS handle on first use, which capture forbids.
    if target.maker == "torch":
        target.call(name, **calls[0])
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        results = [target.call(name, **keywords) for keywords in calls]
    getattr(ops, DECLARATIONS[name].class_name).clear_cache()
    clutter = [torch.full((1 << size,), torch.nan, device="cuda") for size in range(8, 24)]
    for result in results:
        result.fill_(torch.nan)
    graph.replay()
    for keywords, result in zip(calls, results, strict=True):
        assert_right(name, result, expected(name, **keywords))
    assert all(tensor.isnan().all() for tensor in clutter)


@each_gpu_target
def test_one_plan_on_two_streams(target):
    # The stepped operand is staged in a workspace, which the streams must not share.
    weight = torch.ones(512, 512, device="cuda")
    inputs = [torch.full((256, 1024), value, device="cuda")[:, ::2] for value in (1.0, 2.0)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLEEP_CYCLES)
    results = [target.call("mm", inputs[i % 2], weight, stream=streams[i % 2]) for i in range(60)]
    torch.cuda.synchronize()
    assert all((result == 512 * (1 + i % 2)).all() for i, result in enumerate(results))


def test_a_first_call_during_capture_takes_the_default_and_is_tuned_later():
    x, out = torch.ones(96, 96, device="cuda"), torch.zeros(96, 96, device="cuda")
    tunings, graph = ops.tuning.stats().tunings, torch.cuda.CUDAGraph()
    with capture(graph):
        ops.add(x, x, out)
        choice = ops.explain(ops.add, x, x, out)
    assert (choice.implementation_index, choice.source) == (0, "default")
    assert ops.tuning.lookup(ops.add, x, x, out) is None
    x.fill_(4)
    graph.replay()
    assert (out == 8).all()
    ops.add(x, x, out)
    assert ops.tuning.stats().tunings == tunings + 1


def test_a_process_whose_very_first_calls_are_captured():
    code = """
    import torch, infini.ops as ops
    x, graph = torch.ones(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.linear(ops.add(x, x), x, x[0])
    graph.replay()
    print(y.unique().tolist(), ops.tuning.stats().tunings)
    """
    assert run_python(code).stdout == "[129.0] 0\n"


def test_capture_passes_over_a_slot_that_synchronizes(install):
    def add(*arguments):
        torch.cuda.current_stream().synchronize()
        plain_add(*arguments)

    install("slow", Implementation("add", 21, add, synchronizes=True), device_type="cuda")
    x = torch.ones(8, device="cuda")
    ops.tuning.record(ops.add, x, x, implementation_index=21)
    ops.add(x, x), ops.add(x, x, config=pinned(21))
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        result = ops.add(x, x)
        with pytest.raises(ops.InfiniOpsError, match="synchronizes"):
            ops.add(x, x, config=pinned(21))
    graph.replay()
    assert_close(result, 2 * x)
    assert ops.explain(ops.add, x, x).implementation_index == 21


TF32_SWITCHES = """
import torch, infini.ops as ops
from support import pinned

# TF32 keeps 10 bits, so it takes this for 1.
x = torch.full((512, 512), 1 + 2**-14, device="cuda")
identity = torch.eye(512, device="cuda")
matmul = torch.backends.cuda.matmul

def report():
    print(*(int(ops.mm(x, identity, config=c)[0, 0] == 1) for c in (pinned(1), pinned(8), None)))

report()
for allowed in (True, False):
    matmul.allow_tf32 = allowed
    report()
for precision in ("tf32", "ieee"):
    if torch.__version__ >= "2.9":
        matmul.fp32_precision = precision
    else:
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    report()
"""


def test_a_warm_product_obeys_the_tf32_switch():
    assert run_python(TF32_SWITCHES).stdout.splitlines() == ["0 0 0", "1 1 1"] * 2 + ["0 0 0"]
