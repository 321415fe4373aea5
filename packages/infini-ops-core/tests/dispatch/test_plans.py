"""The plan cache, compiled kernels, threads and process exit."""

import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import infini.ops as ops
from infini.ops import _native
from infini.ops._collector import collections_paused
from infini.ops.plugin import Implementation
from support import DEVICES, pinned, run_python
from support.backends import BAD_ALPHA, NATIVE_SLOT, WAIT_ALPHA, plain_add


@pytest.fixture
def builds(install):
    """The shapes that slot 21 has prepared."""
    shapes = []

    def prepare(call, variant):
        shapes.append(tuple(call["out"].shape))
        return plain_add

    install("counting", Implementation("add", 21, prepare=prepare))
    return shapes


def test_shapes_in_rotation_are_built_once(route, builds):
    for i in range(40):
        x = torch.ones(1 + i % 8)
        assert ops.add(x, i + 0.5, i, config=pinned(21))[0] == 1 + (i + 0.5) * i
    assert builds == [(n,) for n in range(1, 9)]


def test_the_key_is_exact(route, builds):
    base = torch.ones(40)
    views = [base[:8], base[1:9], base[2:10], base[:16:2], base[:8].view(1, 8), base[:8].int()]
    for x in views * 2:
        ops.add(x, 1, config=pinned(21))
    ops.add(base[4:12], 1, config=pinned(21))  # Aligned like the first.
    assert len(builds) == len(views)
    ops.add(views[0], 1.0, config=pinned(21))
    assert len(builds) == len(views) + 1


def test_clear_cache_reaches_every_thread(builds):
    x = torch.ones(3)
    with ThreadPoolExecutor(1) as worker:
        for _ in range(2):
            worker.submit(ops.add, x, x, config=pinned(21)).result()
        ops.Mul.clear_cache()
        ops.add(x, x, config=pinned(21))
        assert len(builds) == 1
        ops.Add.clear_cache()
        worker.submit(ops.add, x, x, config=pinned(21)).result()
    assert len(builds) == 2


def test_plans_keep_no_tensor_alive():
    x, out = torch.ones(3), torch.ones(3)
    counts = sys.getrefcount(x), sys.getrefcount(out)
    with collections_paused():
        for _ in range(3):
            ops.add(x, x, out), ops.cat([x, x]), ops.matmul(x, x), ops.rms_norm(x, x, out)
        assert (sys.getrefcount(x), sys.getrefcount(out)) == counts


class MallocInfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def live_bytes():
    """Not the resident size, which also counts the holes that freed tensors leave."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    libc.mallinfo2.restype = MallocInfo
    counters = libc.mallinfo2().counters
    mapped, in_arenas = counters[4], counters[7]
    return mapped + in_arenas + 64 * sys.getallocatedblocks()  # Python's are about that size.


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.exhaustive
def test_memory_levels_off_with_a_new_shape_and_scalar_each_call(device):
    x = torch.ones(400, 256, device=device)

    def work(start, stop):
        for i in range(start, stop):
            rows, columns = divmod(i, 256)
            result = ops.add(x[: rows + 1, : columns + 1], i + 0.5)
            if i % 997 == 0:
                assert result[-1, -1] == i + 1.5

    def run(start, stop):
        edges = range(start, stop + 1, (stop - start) // 4)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, edges, edges[1:]))
        return live_bytes()

    settled = run(60_000, 100_000)
    # A leak of one plan per call would be ten times this.
    assert run(0, 60_000) - settled < 8 << 20
    assert _native.count_plans(ops.add) <= _native.PLAN_CAPACITY


def test_calls_stay_right_while_another_thread_clears(native):
    stop = threading.Event()

    def work(seed):
        for i in range(1500):
            x = torch.full((1 + (i + seed) % 5,), float(i))
            assert ops.add(x, x, seed, config=pinned(NATIVE_SLOT))[-1] == i * (1 + seed)

    def clear():
        while not stop.wait(0.0002):
            ops.Add.clear_cache()

    with ThreadPoolExecutor(5) as pool:
        pool.submit(clear)
        try:
            list(pool.map(work, range(4)))
        finally:
            stop.set()
    ops.Add.clear_cache()
    assert native.live_kernels() == 0


def test_a_warm_compiled_call_runs_no_python(native, monkeypatch):
    x, out, config = torch.ones(4), torch.empty(4), pinned(NATIVE_SLOT)
    if not hasattr(torch._C._dynamo.guards, "_empty_strided_cpu"):
        pytest.skip("this torch allocates the workspace through Python")
    ops.add(x, x, out, config=config)
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    ops.add(x, x, out, config=config)
    sys.setprofile(None)
    assert "call" not in events
    assert out.tolist() == [2] * 4


def test_compiled_errors_and_declines_reach_the_caller(native):
    x = torch.ones(4)
    with pytest.raises(ValueError, match="`add`: bad alpha"):
        ops.add(x, x, BAD_ALPHA, config=pinned(NATIVE_SLOT))
    with pytest.raises(ops.InfiniOpsError, match="dense fp32 vectors only"):
        ops.add(x.half(), x.half(), config=pinned(NATIVE_SLOT))
    with pytest.raises(ops.InfiniOpsError, match="past 64 bits"):
        ops.add(x, x, 2**63, config=pinned(NATIVE_SLOT))


def test_a_long_cpu_call_releases_the_gil(native):
    x = torch.ones(1 << 16)
    native.open_gate(0)
    with ThreadPoolExecutor(1) as worker:
        result = worker.submit(ops.add, x, x, WAIT_ALPHA, config=pinned(NATIVE_SLOT))
        while not (native.waiting_calls() or result.done()):
            time.sleep(0.001)
        native.open_gate(1)  # Unreachable until the call times out, if it holds the GIL.
        assert result.result()[0] == 1 + WAIT_ALPHA


EXITING = """
import atexit, ctypes, sys, threading, time

def use_a_worker_at_exit():
    request.set()
    assert answered.wait(20)
    print("served")

atexit.register(use_a_worker_at_exit)

import torch
import infini.ops as ops
from infini.ops import plugin
from support.backends import make_backend

library, device, scenario = sys.argv[1:]
compiled = plugin.Implementation("add", 20, library=plugin.Library(library))
plugin.register(make_backend("c", compiled))
x, host = torch.ones(1 << 16, device=device), torch.ones(1 << 16)
request, answered = threading.Event(), threading.Event()

def serve():
    request.wait()
    ops.mul(x, x)
    answered.set()

def spin(tensor, **options):
    out = tensor.clone()
    while True:
        ops.add(tensor, tensor, out=out, **options)

holder = threading.Thread(target=lambda: [ops.add(x, x), ops.sub(x, x)])
holder.start()
holder.join()
threading.Thread(target=serve, daemon=True).start()
for tensor, options in {
    "busy": [(x, {}), (x, {"implementation_index": 8}), (host, {"implementation_index": 20})],
    "stuck": [(host, {"implementation_index": 20, "alpha": 1000})],
}[scenario]:
    threading.Thread(target=spin, args=(tensor,), kwargs=options, daemon=True).start()
time.sleep(0.3)
"""


@pytest.mark.parametrize(
    ("device", "scenario"),
    [
        ("cpu", "busy"),
        pytest.param("cpu", "stuck", marks=pytest.mark.exhaustive),
        pytest.param("cuda", "busy", marks=pytest.mark.gpu),
    ],
)
def test_exit_with_daemon_threads_inside_calls(native_path, device, scenario):
    finished = run_python(EXITING, native_path, device, scenario, fresh=True)
    assert (finished.stdout, finished.stderr) == ("served\n", "")


def test_import_loads_no_backend_and_nothing_heavy():
    code = """
    import sys, torch
    before = set(sys.modules)
    import infini.ops
    added = {name.split(".")[0] for name in set(sys.modules) - before}
    assert not added & {"infini_ops_nvidia", "sympy", "triton", "rich", "typer", "filelock"}, added
    assert "infini.ops.tuning" not in sys.modules
    assert getattr(torch.ops.infini.add.out, "_defined_in_python", True)
    infini.ops.add(torch.ones(2), 1)
    assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
    print("light")
    """
    assert run_python(code).stdout == "light\n"
