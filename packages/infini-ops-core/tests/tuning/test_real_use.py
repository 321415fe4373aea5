"""The choice suits how a call is used: eagerly, in a graph, on ever new shapes, or unmeasured."""

import contextlib
import json
import threading
import time

import pytest
import torch

import infini.ops as ops
from infini.ops._bench.ahead import _tune
from infini.ops._cases.operands import compact_strides
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation
from infini.ops.tuning import _sampler, _store
from support import DEVICES, GPU, INTERPRETED, capture, run_python
from support.backends import plain_add, slowed

SDPA = "scaled_dot_product_attention"


class Queue:
    """A stand-in device, on a clock of its own, that runs its work after the host has issued it."""

    def __init__(self, monkeypatch):
        self.now = self.busy_until = 0.0
        self.is_capturing, self.ran = False, []
        platform = REGISTRY.platform(torch.device("cpu"))
        monkeypatch.setattr(_sampler, "time", self)
        monkeypatch.setattr(platform.runtime, "hold", lambda device, seconds: self.work(seconds))
        monkeypatch.setattr(platform.runtime, "time", self.time)
        monkeypatch.setattr(platform.placement, "is_capturing", lambda: self.is_capturing)

    def perf_counter(self):
        return self.now

    def work(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds
        return True

    def time(self, device, work):
        start = max(self.busy_until, self.now)
        work()
        self.now = max(self.busy_until, self.now)
        return self.now - start


@pytest.fixture
def queue(install, without_cpu_kernels, monkeypatch):
    """Slot 21 is quick to call, and slot 22 quick to run."""

    def costing(slot, host, device):
        def run(*arguments):
            queue.now += host
            queue.work(device)
            queue.ran.append(slot)
            plain_add(*arguments)

        return run

    monkeypatch.setitem(vars(DECLARATIONS["add"]), "direct", lambda call: costing(8, 30e-6, 30e-6))
    slots = [(21, 4e-6, 9e-6), (22, 12e-6, 3e-6)]
    install("acme", *(Implementation("add", row[0], costing(*row)) for row in slots))
    queue = Queue(monkeypatch)
    return queue


def test_a_captured_call_takes_the_best_for_the_device(queue):
    choice = ops.explain(ops.add, torch.ones(32), 1)
    assert choice.timings == pytest.approx({8: 30.5e-6, 21: 9e-6, 22: 12.5e-6})
    assert choice.device_timings == pytest.approx({8: 30e-6, 21: 9e-6, 22: 3e-6})
    queue.ran.clear()
    for size, queue.is_capturing in [(32, False), (32, True), (32, False), (31, True), (30, False)]:
        assert ops.add(torch.ones(size), 1).sum() == 2 * size
    queue.is_capturing = True
    ops.add(torch.ones(30), 1)
    ops.tuning.record(ops.add, torch.ones(30), 1, implementation_index=8)
    ops.add(torch.ones(30), 1)
    assert queue.ran == [21, 22, 21, 22, 21, 22, 8]


@pytest.mark.parametrize("has_company", [False, True])
def test_a_near_tie_is_settled_in_a_graph_unless_that_could_hurt_another_thread(
    queue, install, monkeypatch, has_company
):
    def run(*arguments):
        queue.now += 20e-6
        queue.work(1e-6 if queue.is_capturing else 4e-6)
        plain_add(*arguments)

    @contextlib.contextmanager
    def captured(device, warm_up, work):
        queue.is_capturing, before = True, len(queue.ran)
        work()
        queue.is_capturing, each = False, 2.5e-6 if queue.ran[before:] else 1e-6
        yield lambda: queue.work(32 * each)

    install("other", Implementation("add", 23, run))
    platform = REGISTRY.platform(torch.device("cpu"))
    monkeypatch.setattr(platform.runtime, "captured", captured)
    threads = [threading.current_thread(), *[threading.Thread()] * has_company]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    timings = ops.explain(ops.add, torch.ones(32), 1).device_timings
    wanted = (3e-6, 4e-6) if has_company else (2.5e-6, 1e-6)
    assert (timings[22], timings[23]) == pytest.approx(wanted)
    (entry,) = _store.current_store().snapshot().values()
    assert (entry.in_graph[0].backend, entry.partial) == (
        ["other", "acme"][has_company],
        has_company,
    )


@GPU
def test_timing_in_graphs_leaves_the_device_and_its_generator_as_they_were():
    code = """
    import threading, torch, infini.ops as ops
    from infini_ops_nvidia import _driver

    captures, capture = [], _driver.captured
    _driver.captured = lambda *arguments: captures.append(1) or capture(*arguments)
    x, state = torch.ones(12, 1024, device="cuda"), torch.cuda.get_rng_state()
    with torch.inference_mode():
        timings = ops.explain(ops.add, x, x).device_timings
    print(len(captures) > 1, list(timings)[:2], state.equal(torch.cuda.get_rng_state()))

    captures.clear()
    tuner = threading.Thread(target=lambda: [ops.mul(x[:rows], 2) for rows in (1, 2, 4, 8)])
    tuner.start()
    while tuner.is_alive():
        torch.cuda.synchronize()
    print(len(captures), ops.tuning.stats().tunings)
    """
    assert run_python(code).stdout == "True [0, 8] True\n0 5\n"


def test_an_entry_with_no_device_times_serves_until_it_is_tuned_ahead(
    queue, tuning_path, monkeypatch
):
    x = torch.ones(32)
    ops.add(x, 1), ops.tuning.flush()
    document = json.loads(tuning_path.read_text())
    del document["environments"][0]["entries"][0]["in_graph"]
    tuning_path.with_name("old.json").write_text(json.dumps(document))
    monkeypatch.setenv("INFINI_OPS_TUNING_PATH", str(tuning_path.with_name("old.json")))
    queue.is_capturing = True
    choice = ops.explain(ops.add, x, 1)
    assert (choice.implementation_index, choice.source) == (21, "stored")
    ahead = DECLARATIONS["add"], [x, 1, 1, None], ops.Config(), REGISTRY.platform(x.device)
    assert [_tune(*ahead).is_new, _tune(*ahead).is_new] == [True, False]
    assert ops.explain(ops.add, x, 1).implementation_index == 22


@GPU
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_warm_plan_gives_way_during_a_real_capture(install, on_side_stream, tuning_path):
    ran = []

    def costing(slot, host, cycles):
        def run(*arguments):
            time.sleep(host)
            torch.cuda._sleep(cycles)
            ran.append(slot)
            plain_add(*arguments)

        return run

    slots = [
        Implementation("add", 21, costing(21, 0, 10**6)),
        Implementation("add", 22, costing(22, 5e-3, 1)),
    ]
    install("acme", *slots, device_type="cuda")
    x, graph = torch.ones(32, device="cuda"), torch.cuda.CUDAGraph()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            REGISTRY.platform(x.device).slots,
            "add",
            {
                index: slot
                for index, slot in REGISTRY.platform(x.device).slots["add"].items()
                if index > 10 or index == 8
            },
        )
        patch.setitem(vars(DECLARATIONS["add"]), "direct", lambda call: costing(8, 5e-3, 10**7))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
            ops.add(x, 1)
            ran.clear()
            ops.add(x, 1)
            with capture(graph):
                y = ops.add(x, 1)
            ops.add(x, 1)
    graph.replay()
    assert (ran, y.sum().item()) == ([21, 22, 21], 64)


def stalling(run, seconds, where, once=False):
    """Slot 21, which waits in `prepare` or in its first run on each shape."""
    seen = set()

    def meet(tensor):
        if (shape := None if once else tensor.shape) not in seen:
            seen.add(shape)
            time.sleep(seconds)

    def prepare(call, variant):
        if where == "prepare":
            meet(call.arguments[0])
        return lambda *arguments: (meet(arguments[0]), run(*arguments))

    return prepare


@pytest.mark.parametrize("where", ["prepare", "run"])
@pytest.mark.parametrize("tokens", [16, 17, 40])  # As many as a head is wide; a bucket's fewest.
def test_a_candidate_that_stalls_on_each_shape_waits_until_one_repeats(
    install, monkeypatch, where, tokens
):
    ran = []

    def attend(slot):
        def run(q, k, v, *rest):
            ran.append(slot)
            rest[-1].copy_(torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=rest[3]))

        return run

    monkeypatch.setitem(vars(DECLARATIONS[SDPA]), "direct", lambda call: slowed(attend(8), 0.005))
    install("acme", Implementation(SDPA, 21, prepare=stalling(attend(21), 0.05, where)))
    q = torch.randn(1, 2, tokens, 16)
    choice = ops.explain(ops.scaled_dot_product_attention, q, q, q)
    assert (choice.implementation_index, choice.timings[21] < choice.timings[8]) == (8, True)
    ran.clear()
    for _ in range(60):
        ops.scaled_dot_product_attention(q, q, q)
    other = torch.randn(1, 2, tokens + (1 if tokens > 16 else -3), 16)
    ops.scaled_dot_product_attention(other, other, other)
    assert (ran[:3], ran[-2:]) == ([8, 8, 8], [21, 8])
    assert ran[:-1] == sorted(ran[:-1])


def test_a_stall_that_comes_once_is_not_counted(install, without_cpu_kernels, monkeypatch):
    monkeypatch.setitem(vars(DECLARATIONS["add"]), "direct", lambda call: slowed(plain_add))
    install("acme", Implementation("add", 21, prepare=stalling(plain_add, 0.05, "run", once=True)))
    assert ops.explain(ops.add, torch.ones(40, 8), 1).implementation_index == 21


@GPU
@pytest.mark.parametrize("depth", [80, 96])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("mode", ["online", "off"])
def test_a_new_prompt_length_reaches_no_cudnn(depth, masked, mode):
    def attend(tokens):
        q = torch.randn(2, 8, tokens, depth, device="cuda").bfloat16()
        mask = torch.rand(2, 1, 1, tokens, device="cuda") < 0.8 if masked else None
        ops.scaled_dot_product_attention(q, q, q, mask, is_causal=not masked)
        return ops.explain(ops.scaled_dot_product_attention, q, q, q, mask, is_causal=not masked)

    with ops.tuning.mode(mode):
        attend(900 + depth)
        with torch.autograd.profiler.profile() as profile:
            choice = attend(800 + depth + masked)
    names = " ".join(event.name for event in profile.function_events)
    assert "cudnn" not in names
    assert choice.implementation_index == 0 or "flash" in names or "efficient" in names


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=[GPU, pytest.mark.triton])],
)
@pytest.mark.parametrize("mode", ["off", "frozen"])
@pytest.mark.parametrize("depth", [24, 96])
def test_unmeasured_attention_is_fused(device, mode, depth):
    # Slot 0 takes neither so many queries on the CPU, nor slopes.
    q = torch.randn(17, 1, depth, device=device).half()
    offsets = torch.tensor([0, 17], device=device)
    with ops.tuning.mode(mode):
        for slopes in (None, torch.ones(1, device=device)):
            given = (q, q, q, offsets, offsets, slopes, None, 17, 17)
            choice = ops.explain(ops.flash_attn_varlen_func, *given)
            slot = 0 if device == "cuda" and slopes is None else 10
            assert (choice.implementation_index, choice.source) == (slot, "default")
        # Torch's own is one kernel, and needs no compiling.
        assert ops.explain(ops.add, q, q.float()).implementation_index in (0, 8)


def test_a_tested_third_party_can_be_the_default(install):
    def mm(input, mat2, out):
        torch.mm(input, mat2, out=out)

    x, unmeasured = torch.ones(2, 2), ops.Config(auto_select=False)
    install("untested", Implementation("mm", 11, mm))
    install("stalls", Implementation("mm", 12, mm, unmeasured=False), hardware_tested=True)
    assert ops.explain(ops.mm, x, x, config=unmeasured).implementation_index == 8
    tested = Implementation("mm", 21, mm), Implementation("add", 21, plain_add)
    install("tested", *tested, hardware_tested=True)
    assert ops.explain(ops.mm, x, x, config=unmeasured).implementation_index == 21
    assert ops.explain(ops.add, x, x, config=unmeasured).implementation_index == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("columns", [slice(3, 4), slice(8, 40), slice(None, None, 64)], ids=str)
def test_a_stand_in_does_not_span_the_matrix_that_it_was_cut_from(install, device, columns):
    spans = set()

    def relu(input, out):
        spans.add((input.untyped_storage().nbytes(), ops._native.layout_class(input)))
        out.copy_(input.relu())

    install("acme", Implementation("relu", 21, relu), device_type=device)
    part = torch.empty(4096, 4096, device=device)[:, columns]
    assert 21 in ops.explain(ops.relu, part).timings
    assert max(spans)[0] <= 4.1 * 4 * part.numel()
    assert ops._native.layout_class(part) in {layout for _, layout in spans}


def test_closed_gaps_keep_elements_apart():
    generator = torch.Generator().manual_seed(0)
    for _ in range(200):
        shape = torch.randint(1, 6, (3,), generator=generator).tolist()
        strides, step = [0, 0, 0], 1
        for dim in torch.randperm(3, generator=generator).tolist():
            strides[dim] = step + int(torch.randint(3, (), generator=generator)) * 100_003
            step = strides[dim] * shape[dim]
        closed = compact_strides(shape, strides, 2)
        places = torch.cartesian_prod(*map(torch.arange, shape)) @ torch.tensor(closed)
        assert (len(places.unique()), places.max() < 1 << 19) == (len(places), True)
        assert [step % 8 for step in closed] == [step % 8 for step in strides]


def test_misses_count_the_signatures_that_ran_unmeasured():
    def misses():
        return ops.tuning.stats().misses - before

    known, before = torch.ones(3, 11), ops.tuning.stats().misses
    ops.rms_norm(known, known[0])
    with ops.tuning.mode("off"):
        ops.rms_norm(torch.ones(9, 11), known[0])
    with ops.tuning.mode("frozen"):
        ops.rms_norm(known, known[0])
        ops.rms_norm(torch.ones(9, 11), known[0], implementation_index=8)
        ops.explain(ops.rms_norm, torch.ones(9, 11), known[0])
        assert misses() == 0
        for rows in (9, 10, 9, 40):
            ops.rms_norm(torch.ones(rows, 11), known[0])
    assert misses() == 2
