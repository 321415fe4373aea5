"""What is compiled, and how often."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import infini.ops as ops
from infini.ops import _native
from infini.ops.plugin.triton import _compiler, _disk_cache, _installation
from support import GPU, Target, run_python

pytestmark = [pytest.mark.triton, pytest.mark.compiled]

JIT = Target("cpu", "triton")
COMPILE_ADD = """
import sys, torch
from support import Target
from support.offline import Offline

offline = Offline(sys.argv[1], setattr)
Target("cpu", "triton").call("add", torch.ones(int(sys.argv[2])), 1)
print(len(offline.compiled), "triton" in sys.modules, len(offline.loaded[0].code))
"""


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


@pytest.fixture
def add_afresh(offline, monkeypatch):
    """Calls `add` as a new process would, and says whether that compiled."""

    def add(**keywords):
        monkeypatch.setattr(_compiler, "_loaded", {})
        _native.drop_all_plans()
        before = len(offline.compiled)
        ops.add(empty(8), 1, implementation_index=10, **keywords)
        return len(offline.compiled) > before

    return add


def test_a_new_length_does_not_recompile(offline):
    for length in (1, 2, 15, 16, 1024, 100_003):
        JIT.call("add", empty(length), empty(length), alpha=length)
    for rows in (1, 2, 16, 33):
        JIT.call("rms_norm", empty(rows, 256), empty(256))
    for rows in (2, 16, 33):
        JIT.call("silu_and_mul", empty(rows, 256))
    for rows in (17, 32, 99):
        JIT.call("linear", empty(rows, 64), empty(64, 64))
    assert len(offline.compiled) == 4


def test_dtypes_alignment_and_formulas_are_compiled_apart(offline):
    JIT.call("add", empty(8), 1)
    JIT.call("add", empty(8, dtype=torch.float32), 1)
    JIT.call("add", empty(9)[1:], 1)
    JIT.call("sub", empty(8), 1)
    assert len(offline.compiled) == 4


def test_the_disk_cache_is_keyed_by_all_that_shapes_the_code(offline, add_afresh, monkeypatch):
    assert [add_afresh(), add_afresh()] == [True, False]
    assert add_afresh(config={"num_warps": 2})
    assert add_afresh(config={"constexprs": {"BLOCK_SIZE": 64}})
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert add_afresh()
    monkeypatch.setattr(offline, "target", lambda device: ("cuda", 80, 32))
    assert add_afresh()
    monkeypatch.setattr("infini.ops._backends.triton.deferred._folder_digest", lambda: "edited")
    assert add_afresh()
    other = _installation.installation()._replace(version="3.99.0")
    monkeypatch.setattr(_installation, "installation", lambda: other)
    assert [add_afresh(), add_afresh()] == [True, False]


def test_a_damaged_file_is_a_miss_and_is_replaced(add_afresh):
    add_afresh()
    (path,) = _installation.cache_folder().iterdir()
    whole, rng = path.read_bytes(), random.Random(0)
    for _ in range(200):
        at = rng.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        path.write_bytes(rng.choice([whole[:at], flipped, whole + b"\n"]))
        assert _disk_cache.read(path) is None
    assert [add_afresh(), add_afresh()] == [True, False]
    assert _disk_cache.read(path.rename(path.with_name("another.kernel"))) is None


def test_a_cache_folder_that_cannot_be_made_is_no_error(offline, add_afresh):
    blocker = _installation.cache_folder().parent
    blocker.parent.mkdir()
    blocker.touch()
    assert [add_afresh(), add_afresh()] == [True, True]
    assert offline.last_launch()[0] == [1, 1, 1]


def test_racing_threads_compile_once(offline):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda length: JIT.call("add", empty(length), 1), range(1, 17)))
    assert len(offline.compiled) == 1


def test_processes_race_safely_and_a_later_one_compiles_nothing(recorder_path, tmp_path):
    def run(length):
        cache = str(tmp_path / "cache")
        return run_python(COMPILE_ADD, recorder_path, length, TRITON_CACHE_DIR=cache).stdout.split()

    with ThreadPoolExecutor(3) as pool:
        racers = list(pool.map(run, (5, 6, 7)))
    (size,) = {size for *_, size in racers}
    assert run(99) == ["0", "False", size]
    assert [path.suffix for path in tmp_path.glob("cache/infini-ops/*/*")] == [".kernel"]


@GPU
def test_a_second_process_runs_cached_kernels_without_importing_triton(tmp_path):
    code = """
    import sys, torch, infini.ops as ops
    x = torch.ones(64, 64, device="cuda")
    y = ops.mm(ops.add(x, x, implementation_index=10), x, implementation_index=10)
    print(y.unique().tolist(), "triton" in sys.modules)
    """
    printed = [run_python(code, TRITON_CACHE_DIR=str(tmp_path)).stdout for _ in range(2)]
    assert printed == ["[128.0] True\n", "[128.0] False\n"]
