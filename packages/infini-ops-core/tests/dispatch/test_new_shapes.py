"""A new shape within a tuned bucket skips selection, and gets the plan that it would have got."""

import json
import random

import pytest
import torch

import infini.ops as ops
from infini.ops import _native
from infini.ops._dispatch import selection
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation
from infini.ops.tuning._signature import signature
from support import DEVICES, capture, float_samples, pinned
from support.backends import NATIVE_SLOT, plain_add
from support.oracles import map_tensors


@pytest.fixture
def selections(monkeypatch):
    """The operator of each call that took the full path."""
    names, select = [], selection.select

    def counted(call, *rest):
        names.append(call.operator)
        return select(call, *rest)

    monkeypatch.setattr(selection, "select", counted)
    return names


@pytest.fixture
def served(install, monkeypatch):
    """The slots that `add` ran in. 21 is stored for 33 to 64 elements, then 22; 21 declines 40."""
    slots = []

    def implementation(index, **options):
        return Implementation(
            "add", index, lambda *a: (slots.append(index), plain_add(*a)), **options
        )

    declines = lambda call: "not 40" if call["out"].numel() == 40 else None  # noqa: E731
    install("acme", implementation(21, declines=declines), implementation(22))
    monkeypatch.setenv("INFINI_OPS_TUNING", "frozen")
    for index in (22, 21):
        ops.tuning.record(ops.add, torch.ones(64), 1, implementation_index=index)
    return slots


def add_one(*sizes, **options):
    for size in sizes:
        assert ops.add(torch.ones(size), 1, **options).tolist() == [2] * size


def describe(value):
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    return (value.shape, value.stride(), value.dtype) if torch.is_tensor(value) else value


def resized(keywords, rng):
    """One size changes everywhere, which is mostly valid, or here and there, which seldom is."""
    sizes = []
    map_tensors(lambda tensor: sizes.extend(tensor.shape), keywords)
    old = rng.choice(sizes or [1])
    new = max(0, rng.choice([old - 1, old - 2, old - 4, old + 1, old + 4, 2 * old, 1, 0]))
    chance = rng.choice([1, 1, 0.5])

    def resize(tensor):
        shape = [new if n == old and rng.random() < chance else n for n in tensor.shape]
        if rng.random() < 0.05:
            return tensor.new_zeros(shape[::-1]).permute(list(reversed(range(len(shape)))))
        return tensor.new_zeros(shape)

    return map_tensors(resize, keywords)


@pytest.mark.parametrize("name", DECLARATIONS)
def test_it_is_planned_or_refused_as_on_the_full_path(install, selections, monkeypatch, name):
    seen, rng, operator = [], random.Random(name), getattr(ops, name)

    def prepare(call, variant):
        facts = signature(call), describe(call.arguments)
        return lambda *arguments: seen.append((facts, describe(arguments)))

    def outcome(keywords):
        seen.clear()
        try:
            return describe(operator(**keywords)), list(seen)
        except ops.InfiniOpsError as error:
            return repr(error)

    # It writes nothing, and slot 8 gets the signatures that have no entry.
    version = DECLARATIONS[name].schema_version
    install("spy", Implementation(name, 21, prepare=prepare, schema_version=version))
    monkeypatch.setenv("INFINI_OPS_TUNING", "frozen")
    samples = float_samples(DECLARATIONS[name], lambda *shape: torch.zeros(shape))
    quick = 0
    for sample in samples:
        ops.tuning.record(operator, **sample, implementation_index=21)
        for draw in range(100):
            if draw >= 20 and quick:  # Where most sizes are exact, few draws stay in the bucket.
                break
            keywords = resized(sample, rng)
            _native.drop_plans(operator)
            wanted = outcome(keywords)
            _native.drop_plans(operator)
            operator(**sample)
            selections.clear()
            assert outcome(keywords) == wanted
            quick += not selections and _native.count_plans(operator) == 2
    assert quick or "size_k" in sample  # Then no tensor can change its size alone.


def test_the_ranking_is_followed_past_a_slot_that_declines(served, selections):
    add_one(64, 63, 40, 41, 40)
    assert (served, len(selections)) == ([21, 21, 22, 21, 22], 1)
    add_one(65, 32)
    assert (len(served), len(selections)) == (5, 3)


def test_the_leader_returns_after_it_declined_the_first_shape(served, selections):
    add_one(40, 41, 42)
    assert (served, len(selections)) == ([22, 21, 21], 1)


def test_a_pinned_slot_that_declines_still_says_so(served, selections):
    add_one(64, 63, config=pinned(21))
    assert len(selections) == 1
    with pytest.raises(NotImplementedError, match="not 40"):
        add_one(40, config=pinned(21))


def test_a_new_choice_reaches_new_shapes(served):
    add_one(64)
    ops.tuning.record(ops.add, torch.ones(64), 1, implementation_index=22)
    add_one(63)
    assert served == [21, 22]


def test_settings_reach_new_shapes(served, monkeypatch, capfd):
    add_one(64)
    monkeypatch.setenv("INFINI_OPS_TRACE_CALLS", "1")
    add_one(63, 40, 62)
    traced = [json.loads(line)["implementation"] for line in capfd.readouterr().err.splitlines()]
    assert traced == [21, 22, 21]
    monkeypatch.setenv("INFINI_OPS_TUNING", "off")
    add_one(61)
    assert served == [21, 21, 22, 21]


def test_another_thread_count_is_another_signature(served):
    threads = torch.get_num_threads()
    add_one(64)
    torch.set_num_threads(threads + 1)
    try:
        add_one(63)
    finally:
        torch.set_num_threads(threads)
    add_one(62)
    assert served == [21, 21]


def test_a_slot_that_synchronizes_stays_out_of_a_capture(install, served, monkeypatch):
    """On a stand-in for capture."""
    waiting = lambda *a: (served.append(23), plain_add(*a))  # noqa: E731
    install("waits", Implementation("add", 23, waiting, synchronizes=True))
    for index in (22, 23, 21):
        ops.tuning.record(ops.add, torch.ones(64), 1, implementation_index=index)
    capturing = [False]
    placement = REGISTRY.platform(torch.device("cpu")).placement
    monkeypatch.setattr(placement, "is_capturing", lambda: capturing[0])
    add_one(64, 40)
    capturing[0] = True
    add_one(40)
    assert served == [21, 23, 22]


def test_a_bad_output_is_still_refused():
    ops.add(torch.ones(7, 8), 1, out=torch.empty(7, 16)[:, :8], config=pinned(8))
    with pytest.raises(ValueError, match=r"`add`: `out` has shape \[5, 8\]"):
        ops.add(torch.ones(6, 8), 1, out=torch.empty(5, 16)[:, :8], config=pinned(8))
    with pytest.raises(ValueError, match="`add`: `out` overlaps itself"):
        ops.add(
            torch.ones(6, 8), 1, out=torch.empty(64).as_strided((6, 8), (4, 1)), config=pinned(8)
        )


def test_each_shape_gets_its_own_kernel_and_workspace(route, native, selections):
    for size in (33, 64, 47):
        x = torch.arange(float(size))
        assert torch.equal(ops.add(x, x, 2, config=pinned(NATIVE_SLOT)), 3 * x)
    assert (len(selections), native.live_kernels()) == (1, 3)
    ops.Add.clear_cache()
    assert native.live_kernels() == 0


@pytest.mark.parametrize("device", DEVICES)
def test_every_length_in_a_tuned_bucket_is_right(device, selections):
    weight, bias = (torch.randint(-2, 3, s, device=device).half() for s in ((72, 64), (72,)))
    for rows in range(64, 32, -1):
        x = torch.randint(-2, 3, (rows, 64), device=device).half()
        exact = x.double() @ weight.double().T + bias
        assert torch.equal(ops.linear(x, weight, bias).double(), exact)
        assert torch.equal(ops.add(x, weight[0]), x + weight[0])
    assert selections == ["linear", "add"]


@pytest.mark.gpu
def test_a_new_shape_runs_on_its_stream_and_enters_a_graph(selections):
    x, weight = torch.ones(64, 128, device="cuda").half(), torch.ones(72, 128, device="cuda").half()
    ops.linear(x, weight)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.fill_(2)
    streamed = ops.linear(x[:50], weight, stream=stream)
    torch.cuda.synchronize()
    assert len(selections) == 1
    with capture(graph):  # This selects anew, if a graph is better off with another slot.
        captured = ops.linear(x[:41], weight)
    x.fill_(3)
    graph.replay()
    assert (streamed.unique().tolist(), captured.unique().tolist()) == ([256], [384])
