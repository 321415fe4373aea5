"""`ops.profile`: exact counts, the trace, and `torch.profiler`."""

import json
import threading

import pytest
import torch

import infini.ops as ops
from infini.ops import _profiling
from infini.ops.plugin import Implementation
from support import DEVICES, run_python

CACHE = ("cache.match", "cache.key", "cache.lookup", "cache.construct")
each_device = pytest.mark.parametrize("device", DEVICES)


def profiled(*lengths, device="cpu", index=8):
    vectors = [torch.ones(length, device=device) for length in lengths]
    with ops.profile() as profile:
        for x in vectors:
            ops.add(x, x, implementation_index=index)
    return profile


def cache_counts(*lengths, device="cpu"):
    counts = profiled(*lengths, device=device).counts
    return [counts[name] for name in CACHE]


@each_device
def test_each_path_through_the_cache(route, device):
    assert cache_counts(1, device=device) == [1, 1, 1, 1]
    assert cache_counts(1, device=device) == [1, 0, 0, 0]
    assert cache_counts(2, device=device) == [1, 1, 1, 1]
    assert cache_counts(1, 2, 1, 2, device=device) == [4, 0, 0, 0]
    assert cache_counts(3, device=device) == [1, 1, 1, 1]
    assert cache_counts(1, 2, 3, 1, 2, 3, device=device) == [6, 6, 6, 0]


def test_the_first_call_of_a_process_builds_its_plan_once():
    code = """
    import torch, infini.ops as ops
    with ops.profile() as profile:
        for _ in range(3):
            ops.add(torch.ones(4), 1, implementation_index=8)
    print(profile.counts["cache.construct"], profile.counts["cache.key"])
    """
    assert run_python(code).stdout == "1 1\n"


@each_device
def test_a_tuned_call_counts_none_of_the_tuners_own_runs(device):
    profile = profiled(5, 5, device=device, index=None)
    assert profile.counts == dict.fromkeys((*CACHE[1:], "tuning.measure"), 1) | dict.fromkeys(
        ("infini::add", "binding.tensor_conversion", "cache.match", "backend.submit"), 2
    )
    times = profile.times
    assert 0 < times["tuning.measure"] < times["cache.construct"] < times["infini::add"] < 60
    assert (times["unheard-of"], "tuning.measure" in str(profile)) == (0, True)


def test_only_what_is_inside_a_block_counts():
    x = torch.ones(3)
    with ops.profile() as outer:
        ops.mul(x, x)
        with ops.profile() as inner:
            worker = threading.Thread(target=ops.mul, args=(x, x))
            worker.start()
            worker.join()
        assert outer.counts["infini::mul"] == 2
    ops.mul(x, x)
    assert (outer.counts["backend.submit"], inner.counts["backend.submit"]) == (2, 1)


def test_a_call_that_raises_is_counted_as_far_as_it_got(install):
    install("acme", Implementation("add", 21, lambda *_: 1 / 0))
    with ops.profile() as profile:
        for other, error in ((torch.ones(2), ValueError), (1, ZeroDivisionError)):
            with pytest.raises(error):
                ops.add(torch.ones(3), other, implementation_index=21)
    counts = profile.counts
    assert [counts[name] for name in ("infini::add", *CACHE, "backend.submit")] == [2] * 5 + [1]


def test_a_call_through_torchs_dispatcher_counts_once():
    class Subclass(torch.Tensor):
        pass

    with ops.profile() as profile:
        ops.add(torch.ones(3).as_subclass(Subclass), 1, implementation_index=8)
    assert [profile.counts[name] for name in ("infini::add", *CACHE, "backend.submit")] == [1] * 6


def test_the_trace_nests_each_range_in_its_call(tmp_path):
    profiled(7).export_chrome_trace(tmp_path / "trace.json")
    call, *inner = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (call["name"], call["ph"], call["tid"]) == (
        "infini::add",
        "X",
        threading.get_native_id(),
    )
    assert [e["name"] for e in inner] == ["binding.tensor_conversion", *CACHE, "backend.submit"]
    assert all(
        call["ts"] <= e["ts"] and e["ts"] + e["dur"] <= call["ts"] + call["dur"] for e in inner
    )


def test_counts_stay_exact_when_the_trace_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(_profiling, "_MAX_EVENTS", 10)
    profile = profiled(*[1] * 50)
    profile.export_chrome_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert (profile.counts["cache.match"], len(trace["traceEvents"])) == (50, 10)
    assert trace["otherData"]["ranges_left_out"] == 4 * 50 + 3 - 10


@each_device
def test_calls_show_by_name_in_torchs_profiler(device):
    x = torch.ones(8, device=device)
    ops.rms_norm(x, x), ops.add(x, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        ops.rms_norm(x, x), ops.add(x, x), ops.add(x, x)
    ours = [event.name for event in profiler.events() if event.name.startswith("infini::")]
    assert ours == ["infini::rms_norm", "infini::add", "infini::add"]
