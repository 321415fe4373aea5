"""Tuning under threads, forks, noise, scarce memory and torch's switches."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import infini.ops as ops
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation
from infini.ops.tuning import _race, _tuner
from infini.ops.tuning._queries import describe_call
from infini.ops.tuning._signature import signature
from infini.ops.tuning._tuner import memory_needed
from support import DEVICES, run_python
from support.backends import plain_add


def tunings():
    return ops.tuning.stats().tunings


def signature_of(operator, *arguments):
    return signature(describe_call(operator, arguments, {})[0])


@pytest.mark.parametrize("device", DEVICES)
def test_every_length_up_to_4096_needs_13_tunings(device):
    x, weight, before = (
        torch.ones(4096, 32, device=device),
        torch.ones(16, 32, device=device),
        tunings(),
    )
    assert all(ops.linear(x[:m], weight)[-1, -1] == 32 for m in range(1, 4097))
    assert tunings() - before == 13


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 40), st.integers(1, 40))
def test_signatures_agree_exactly_within_a_bucket(m1, m2, width1, width2):
    def signatures(m, width):
        x, weight = torch.empty(m, 8 * width), torch.empty(8, 8 * width)
        return signature_of(ops.linear, x, weight), signature_of(ops.rms_norm, x, weight[0])

    same_bucket = (m1 - 1).bit_length() == (m2 - 1).bit_length()
    for other_width in (width1, width2):
        for first, second in zip(signatures(m1, width1), signatures(m2, other_width), strict=True):
            assert (first == second) == (same_bucket and width1 == other_width)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.floats(), st.integers(0, 9))
def test_signatures_ignore_numbers_addresses_and_how_rows_are_grouped(leading, alpha, shift):
    x = torch.empty(*leading, 8)
    moved = torch.empty(x.numel() + 36)[4 * shift :][: x.numel()].view(-1, 8)
    assert signature_of(ops.add, x, x, 1) == signature_of(ops.add, moved, moved, alpha)


def test_signatures_tell_apart_what_changes_speed():
    base = torch.empty(64, 128)
    x = base[:32, :32].contiguous()
    others = [
        x,
        x.half(),
        x.T,
        x[0],
        x[:, :1].contiguous(),
        x[0].expand(32, 32),
        base[:32, :32],
        base[:32, :64:2],
        base.view(-1)[1:1025].view(32, 32),
        2.0,
    ]
    found = {signature_of(ops.div, x, other) for other in others}
    found.add(signature_of(ops.div, x, x, "floor"))
    assert len(found) == len(others) + 1


def test_another_thread_count_is_tuned_anew(install):
    install("acme", Implementation("add", 21, plain_add))
    x, threads, before = torch.ones(4), torch.get_num_threads(), tunings()
    ops.add(x, x)
    torch.set_num_threads(threads + 1)
    try:
        ops.add(x, x)
    finally:
        torch.set_num_threads(threads)
    ops.add(x, x)
    assert tunings() - before == 2


def samplers(**samples):
    return {name: itertools.cycle(times).__next__ for name, times in samples.items()}


def race(samplers, favourite):
    """By one measure."""
    (ranking,) = _race.race({name: lambda s=s: (s(),) for name, s in samplers.items()}, favourite)
    return ranking


def test_the_default_stays_within_noise():
    for seed in range(200):
        rng = random.Random(seed)
        noisy = {name: lambda rng=rng: rng.uniform(0.99, 1.01) for name in ("rival", "default")}
        assert next(iter(race(noisy, "default"))) == "default"


@pytest.mark.parametrize(
    ("default", "rival", "winner"),
    [
        ([1], [0.985], "default"),
        ([1], [0.97], "rival"),
        ([50] + [1] * 99, [1.05], "default"),
        ([1], [0.01] + [1.05] * 99, "default"),
        ([1], [50] + [0.9] * 99, "rival"),
        ([1], [0.9, 1.1], "default"),
    ],
)
def test_the_default_is_beaten_only_repeatedly_and_by_a_margin(default, rival, winner):
    scaled = samplers(default=[t * 1e-5 for t in default], rival=[t * 1e-5 for t in rival])
    assert next(iter(race(scaled, "default"))) == winner


def test_a_machine_that_slows_down_does_not_promote_an_early_loser():
    drift = [1e-5] * 3 + [5e-5] * 99
    entrants = samplers(a=drift, b=[t * 1.01 for t in drift], loser=[t * 2 for t in drift])
    assert list(race(entrants, None)) == ["a", "b", "loser"]


def test_samples_are_interleaved_and_a_clear_loser_stops_early():
    order = []

    def sampler(name, seconds):
        return lambda: order.append(name) or seconds

    entrants = {name: sampler(name, t * 1e-5) for name, t in [("a", 1), ("b", 1.01), ("slow", 3)]}
    assert list(race(entrants, "slow")) == ["a", "b", "slow"]
    assert set(order[:3]) == set(order[3:6]) == set(entrants)
    assert order.count("slow") == 3 < order.count("a")


def test_the_settings_give_the_runs_per_candidate(install, monkeypatch):
    calls = []
    install("acme", Implementation("add", 21, lambda *given: (calls.append(1), plain_add(*given))))
    runtime = REGISTRY.platform(torch.device("cpu")).runtime
    monkeypatch.setattr(runtime, "time", lambda device, work: (work(), 1e-2)[1])
    counts = []
    for size, warmup, repeat in [(1, 0, 1), (2, 5, 1), (4, 5, 20)]:
        monkeypatch.setenv("INFINI_OPS_TUNING_WARMUP", str(warmup))
        monkeypatch.setenv("INFINI_OPS_TUNING_REPEAT", str(repeat))
        calls.clear()
        ops.explain(ops.add, torch.ones(size), 1)
        counts.append(len(calls))
    assert [count - counts[0] for count in counts] == [0, 5, 24]


def test_weights_are_timed_cold(install):
    addresses = set()

    def linear(input, weight, bias, out):
        addresses.add(weight.data_ptr())
        torch.mm(input, weight.T, out=out)

    install("acme", Implementation("linear", 21, linear))
    weight = torch.ones(1024, 1024)
    assert 21 in ops.explain(ops.linear, torch.ones(1, 1024), weight).timings
    assert len(addresses) > 4
    assert weight.data_ptr() not in addresses


@pytest.mark.parametrize("device", DEVICES)
def test_deterministic_mode_neither_times_nor_uses_timings(install, device):
    install("acme", Implementation("add", 21, lambda *given: given[-1].zero_()), device_type=device)
    x, before = torch.ones(4, device=device), tunings()
    ops.tuning.record(ops.add, x, x, implementation_index=21)
    assert ops.add(x, x).sum() == 0
    torch.use_deterministic_algorithms(True)
    try:
        assert (ops.add(x, x).sum(), ops.mul(x, x).sum()) == (8, 4)
        choice = ops.explain(ops.add, x, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (choice.implementation_index, choice.source) == (0, "default")
    assert tunings() == before


@pytest.mark.parametrize("device", DEVICES)
def test_eight_threads_share_one_tuning(device):
    barrier, before = threading.Barrier(8), tunings()

    def work(number):
        x = torch.full((64, 64), float(number), device=device)
        barrier.wait()
        return ops.mm(x, torch.ones_like(x)).unique().item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [64 * number for number in range(8)]
    assert tunings() - before == 1


@pytest.mark.parametrize("device", DEVICES)
def test_tuning_leaves_another_threads_random_numbers_alone(device):
    def tune_many():
        for size in range(1, 9):
            x = torch.ones(1 << size, device=device)
            ops.add(x, x)

    drawn = []
    torch.manual_seed(7)
    with ThreadPoolExecutor(1) as pool:
        tuning = pool.submit(tune_many)
        while not drawn or not tuning.done():
            drawn.append(torch.rand(2, device=device))
        tuning.result()
    torch.manual_seed(7)
    assert torch.equal(
        torch.stack(drawn), torch.stack([torch.rand(2, device=device) for _ in drawn])
    )


def test_what_is_tuned_does_not_depend_on_the_first_calls_values(install):
    seen = []

    def add(input, other, alpha, out):
        seen.append((input.clone(), alpha))
        plain_add(input, other, alpha, out)

    install("acme", Implementation("add", 21, add))
    ops.explain(ops.add, torch.ones(64), torch.ones(64), 0.0)
    assert {alpha for _, alpha in seen} == {1.0, 2.5}
    assert all(len(values.unique()) == 64 for values, _ in seen)


def test_past_the_memory_budget_the_default_serves(install, monkeypatch):
    install("acme", Implementation("add", 21, plain_add))
    monkeypatch.setattr(_tuner, "MEMORY_BUDGET", 1 << 20)
    buffer = torch.ones(1 << 20)
    assert ops.explain(ops.add, buffer, 1).source == "default"
    assert ops.explain(ops.add, buffer[::8], 1).source == "default"  # It counts the gaps.
    assert ops.explain(ops.add, buffer[:16], 1).source == "tuned"


def test_with_no_free_memory_tuning_waits_and_backs_off(install, monkeypatch):
    install("acme", Implementation("add", 21, plain_add))
    x, asked = torch.ones(4), []
    with monkeypatch.context() as patch:
        runtime = REGISTRY.platform(x.device).runtime
        patch.setattr(runtime, "has_memory", lambda device, size: asked.append(size))
        assert all(ops.add(x, x).sum() == 8 for _ in range(100))
    assert (len(asked), ops.tuning.lookup(ops.add, x, x)) == (7, None)
    for _ in range(30):
        ops.add(x, x)
    assert ops.tuning.lookup(ops.add, x, x) is not None


@pytest.mark.gpu
def test_a_cold_call_that_runs_out_of_memory_is_tuned_later():
    code = """
    import torch, infini.ops as ops
    x, out = torch.ones(2, 1 << 26, device="cuda")
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (8 << 20)) / total)
    ops.add(x, x, out)
    print(out[-1].item(), ops.tuning.lookup(ops.add, x, x, out))
    torch.cuda.set_per_process_memory_fraction(1.0)
    ops.add(x, x, out)
    print(ops.tuning.stats().tunings)
    """
    assert run_python(code).stdout == "2.0 None\n1\n"


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_a_cold_write_into_a_cache_that_fills_most_of_the_device():
    torch.cuda.empty_cache()
    blocks = int(0.6 * torch.cuda.mem_get_info()[1]) >> 20
    cache = torch.ones(blocks, 512, 1024, dtype=torch.bfloat16, device="cuda")
    row = torch.full((1024,), 2.0, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.copy(row, out=cache[:, 3])
    ops.copy(row, out=cache[5])
    assert torch.cuda.max_memory_allocated() - before < _tuner.MEMORY_BUDGET
    changed = torch.cat([part.amax(2) == 2 for part in cache.split(1024)])
    assert (changed.sum().item(), changed[:, 3].all(), changed[5].all()) == (blocks + 511, 1, 1)


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_tuning_stays_within_its_estimate():
    x = torch.ones(32768, 4096, dtype=torch.bfloat16, device="cuda")
    out, weight = torch.empty_like(x), x[:4096]
    ops.mm(weight[:8], weight), torch.mm(weight[:8].float(), weight.float())  # cuBLAS's workspace.
    for operator, arguments in [
        (ops.add, (x, x, out)),
        (ops.rms_norm, (x, x[0], out)),
        (ops.silu_and_mul, (x, out.view(-1, 2048)[:32768])),
        (ops.cat, ([x[:16384], x[16384:]], 0, out)),
        (ops.linear, (x, weight, x[0], out)),
        (ops.linear, (x[:1], weight, None, out[:1])),
    ]:
        call, _ = describe_call(operator, arguments, {})
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        assert ops.explain(operator, *arguments).source == "tuned"
        peak = torch.cuda.max_memory_allocated() - before
        assert peak <= memory_needed(call, REGISTRY.platform(x.device)), operator


@pytest.mark.gpu
def test_one_thread_tunes_while_another_captures():
    code = """
    import threading, torch, infini.ops as ops
    x, big = torch.ones(64, 64, device="cuda"), torch.ones(4096, 4096, device="cuda")
    total, product, graph = torch.empty_like(big), torch.empty_like(big), torch.cuda.CUDAGraph()
    tuner = threading.Thread(target=lambda: (ops.add(big, big, total), ops.mm(big, big, product)))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        y = x * 3
        tuner.start()
        tuner.join()
        y = ops.add(y, x)
    graph.replay()
    torch.cuda.synchronize()
    print(*(t.unique().item() for t in (y, total, product)), ops.tuning.stats().tunings)
    """
    assert run_python(code).stdout == "4.0 2.0 4096.0 2\n"


FORKING = """
import os, signal, sys, threading, torch, infini.ops as ops
from infini.ops import plugin
from infini.ops.tuning import _file
from support.backends import make_backend, plain_add

inside, resume, parent = threading.Event(), threading.Event(), os.getpid()

def pausing(function):
    def paused(*arguments):
        if os.getpid() == parent:
            inside.set()
            resume.wait()
        return function(*arguments)
    return paused

add = pausing(plain_add) if sys.argv[1] == "tuning" else plain_add
plugin.register(make_backend("acme", plugin.Implementation("add", 21, add)))
if sys.argv[1] == "flush":
    _file._replace = pausing(_file._replace)
busy = threading.Thread(target=lambda: (ops.add(torch.ones(4), 1), ops.tuning.flush()))
busy.start()
inside.wait()
if os.fork() == 0:
    signal.alarm(60)
    assert ops.add(torch.ones(400), 1).sum() == 800
    sys.exit(0)
resume.set()
busy.join()
print(os.wait()[1])
"""


@pytest.mark.parametrize("during", ["tuning", "flush"])
def test_a_forked_child_neither_hangs_nor_loses_results(install, during):
    assert run_python(FORKING, during, fresh=True).stdout == "0\n"
    install("acme", Implementation("add", 21, plain_add))
    assert None not in [ops.tuning.lookup(ops.add, torch.ones(size), 1) for size in (4, 400)]


def test_a_first_tuning_inside_an_exit_handler_is_kept():
    run_python(
        "import atexit, torch, infini.ops as ops; atexit.register(ops.add, torch.ones(4), 1)"
    )
    assert ops.tuning.lookup(ops.add, torch.ones(4), 1) in (0, 8)
