"""The tuning file: its format, and what happens when the file or the disk misbehaves."""

import errno
import json
import os
import random
import threading
import time
from pathlib import Path

import filelock
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import infini.ops as ops
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation
from infini.ops.tuning import _file, _format, _store
from infini.ops.tuning._entry import Entry, Key, Outcome, merge
from support import run_python
from support.backends import plain_add

pytestmark = pytest.mark.usefixtures("without_cpu_kernels")

SAMPLE = Path(__file__).parents[1] / "data/tuning-v1.json"
X = torch.ones(4)

names = st.text(max_size=4) | st.sampled_from(['"[{', "\\", '\\"]'])
times = st.floats(0, 2e9) | st.sampled_from([1.0, 2.0])
seconds = st.none() | times
outcomes = st.lists(st.builds(Outcome, names, names, names, seconds, names, seconds), max_size=3)
environments = st.dictionaries(st.sampled_from("ab"), st.sampled_from("xy")).map(
    lambda facts: tuple(sorted(facts.items()))
)
entry_sets = st.dictionaries(
    st.builds(Key, environments, st.sampled_from(["add", "mm"]), st.just("s") | names),
    st.builds(Entry, times, *[outcomes.map(tuple)] * 2, st.booleans(), outcomes.map(tuple)),
    max_size=6,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def entries(count, environment="e", recorded=1.0):
    ranking = (Outcome("torch", "eager", seconds=1e-6),)
    facts = (("device", environment),)
    return {Key(facts, "add", f"n={n}"): Entry(recorded + n, ranking) for n in range(count)}


def restart():
    """Forgets what is in memory, as a new process would."""
    ops.tuning.flush()
    _store._stores.clear()
    ops.Add.clear_cache()


@seeded
@given(entry_sets)
def test_round_trip(stored):
    data, dropped = _format.dumps(stored)
    assert (_format.loads(data), dropped) == (stored, [])


@seeded
@given(entry_sets, entry_sets, entry_sets)
def test_merge_keeps_the_latest_of_every_key_in_any_order(a, b, c):
    merged = merge(a, b, c)
    assert merged == merge(c, merge(b, a)) == merge(merged, b)
    assert merged.keys() == a.keys() | b.keys() | c.keys()
    assert all(merged[key].recorded >= e.recorded for s in (a, b, c) for key, e in s.items())


def test_the_version_1_sample_loads():
    """Every later release must pass this with the sample unchanged."""
    loaded = _file.read(SAMPLE)
    by_operator = {key.operator: (key, entry) for key, entry in loaded.items()}
    assert len(loaded) == 3
    key, entry = by_operator["rms_norm"]
    assert dict(key.environment)["device"] == "NVIDIA H100 80GB HBM3"
    assert key.signature == "rows=1 width=4096 input=bfloat16 weight=bfloat16 out=bfloat16"
    assert entry.ranking[1] == Outcome("nvidia", "cuda", "packs2", 3.4e-06)
    assert by_operator["add"][1].rejected[0].reason == "raised KeyError: 'x'"


def test_the_samples_signature_still_finds_its_call(tuning_path, monkeypatch):
    tuning_path.write_bytes(SAMPLE.read_bytes())
    key = next(key for key in _file.read(SAMPLE) if key.operator == "linear")
    monkeypatch.setattr(REGISTRY.platform(X.device), "environment", key.environment)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert ops.tuning.lookup(ops.linear, torch.ones(3, 64), torch.ones(128, 64)) == 8


def shuffled(value, rng):
    if isinstance(value, dict):
        return {k: shuffled(value[k], rng) for k in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_a_person_saved_loads_the_same(encoding):
    text = json.dumps(shuffled(json.loads(SAMPLE.read_text()), random.Random(0)), indent=4)
    assert _format.loads(text.replace("\n", "\r\n").encode(encoding)) == _file.read(SAMPLE)


def test_another_environment_misses_and_survives(install, tuning_path):
    ops.add(X, X)
    install("acme", Implementation("add", 21, plain_add))
    assert ops.tuning.lookup(ops.add, X, X) is None
    ops.add(X, X)
    restart()
    assert ops.tuning.lookup(ops.add, X, X) is not None
    backends = [dict(key.environment).get("backend.acme") for key in _file.read(tuning_path)]
    assert sorted(backends, key=str) == ["1.0", None]


@pytest.mark.parametrize("fact", ["device", "backend.torch", "backend.cpu"])
def test_each_fact_of_the_environment_counts(tuning_path, fact):
    ops.add(X, X)
    restart()
    document = json.loads(tuning_path.read_text())
    document["environments"][0]["environment"][fact] += " (older)"
    tuning_path.write_text(json.dumps(document))
    assert ops.explain(ops.add, X, X).source == "tuned"
    restart()
    assert len(_file.read(tuning_path)) == 2


TEXT = SAMPLE.read_text()
DAMAGED = {
    "truncated": TEXT[:400],
    "barely begun": TEXT[:9],
    "wrong type": TEXT.replace('"ranking": [', '"ranking": [7, ', 1),
    "not a number": TEXT.replace("3.4e-06", "NaN"),
}
FOREIGN = {
    "later version": TEXT.replace('"version": 1', '"version": 2'),
    "another program's": '{"hidden_size": 64}',
    "notes": "remember the milk",
    "too deep": "[" * 100_000,
    "too deep and closed": TEXT.replace(
        '"version": 1', '"version": 1, "x": ' + "[" * 40 + "]" * 40
    ),
}


def tune_twice_with_one_warning(match):
    with pytest.warns(RuntimeWarning, match=match) as caught:  # noqa: PT031
        for size in (4, 400):
            assert ops.explain(ops.add, torch.ones(size), 1).source == "tuned"
            ops.tuning.flush()
    assert len(caught) == 1
    assert ops.tuning.lookup(ops.add, X, 1) == 8


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_file_is_kept_aside(tuning_path, kind):
    earlier = Path(f"{tuning_path}.damaged")
    earlier.write_text("an earlier one")
    tuning_path.write_text(DAMAGED[kind])
    tune_twice_with_one_warning("is ignored")
    assert len(_file.read(tuning_path)) == 2
    assert Path(f"{earlier}1").read_text() == DAMAGED[kind]
    assert earlier.read_text() == "an earlier one"


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_is_left_alone(tuning_path, kind):
    tuning_path.write_text(FOREIGN[kind])
    tune_twice_with_one_warning("left as it is")
    assert tuning_path.read_text() == FOREIGN[kind]


def test_an_oversized_file_is_left_alone(tuning_path):
    with tuning_path.open("wb") as file:
        file.truncate(1 << 36)
    tune_twice_with_one_warning("larger than 64 MiB")
    assert tuning_path.stat().st_size == 1 << 36
    tuning_path.unlink()


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_path_that_is_no_file(tuning_path, make):
    make(tuning_path)
    tune_twice_with_one_warning("not a regular file")


def test_an_empty_file_is_a_new_one(tuning_path, recwarn):
    tuning_path.touch(0o640)
    ops.add(X, X)
    restart()
    assert (ops.tuning.lookup(ops.add, X, X), len(recwarn)) == (8, 0)
    assert tuning_path.stat().st_mode & 0o777 == 0o640


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(tuning_path, monkeypatch, code):
    tuning_path.write_text(TEXT)
    monkeypatch.setattr(os, "fsync", failing(code))
    tune_twice_with_one_warning("kept in memory")
    assert (tuning_path.read_text(), list(tuning_path.parent.glob("*.tmp"))) == (TEXT, [])


def test_a_folder_that_cannot_be_made(tuning_path, monkeypatch):
    tuning_path.touch()
    monkeypatch.setenv("INFINI_OPS_TUNING_PATH", str(tuning_path / "below/tuning.json"))
    tune_twice_with_one_warning("kept in memory")


def test_a_failed_read_is_not_taken_for_an_empty_file(tuning_path, monkeypatch):
    tuning_path.write_text(TEXT)
    with monkeypatch.context() as patch:
        patch.setattr(_format, "loads", failing(errno.EIO))
        tune_twice_with_one_warning("Input/output error")
    assert tuning_path.read_text() == TEXT
    ops.tuning.flush()
    assert len(_file.read(tuning_path)) == 5


def test_calls_never_wait_for_the_lock(tuning_path, monkeypatch):
    monkeypatch.setattr(_file, "LOCK_TIMEOUT", 300)
    with filelock.FileLock(f"{tuning_path}.lock"):
        ops.add(X, X)
        flusher = threading.Thread(target=ops.tuning.flush)
        flusher.start()
        time.sleep(0.1)
        assert ops.explain(ops.mul, X, X).source == "tuned"
        assert flusher.is_alive()
    flusher.join()
    restart()
    assert len(_file.read(tuning_path)) == 2


def test_a_lock_held_for_ever(tuning_path, monkeypatch):
    monkeypatch.setattr(_file, "LOCK_TIMEOUT", 0.05)
    with filelock.FileLock(f"{tuning_path}.lock"):
        tune_twice_with_one_warning("kept in memory")
    assert not tuning_path.exists()


def test_a_file_system_without_locks(tuning_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOLCK))
    ops.add(X, X)
    restart()
    assert len(_file.read(tuning_path)) == 1


def test_writes_are_batched_and_need_no_flush(tuning_path, monkeypatch):
    writes, replace = [], _file._replace
    monkeypatch.setattr(
        _file, "_replace", lambda *given: (replace(*given), writes.append(given[0]))
    )
    store, deadline = _store.current_store(), time.monotonic() + 60
    for key, entry in entries(10_000).items():
        store.put(key, entry)
    while len(_file.read(tuning_path)) < 10_000 and time.monotonic() < deadline:
        time.sleep(0.2)
    assert len(_file.read(tuning_path)) == 10_000
    assert writes.count(tuning_path) <= 3


def test_our_writes_drop_the_oldest_environments_first(tuning_path, monkeypatch):
    old, middle, new = (entries(20, name, 100.0 * age) for age, name in enumerate("omn"))
    monkeypatch.setattr(_format, "MAX_BYTES", len(_format.dumps(middle | new)[0]) + 500)
    messages = []
    assert (
        _file.update(tuning_path, new | old | middle, messages.append, pytest.fail) == middle | new
    )
    assert messages == ["dropped its 20 oldest entries to stay under 0 MiB"]
    kept = _file.update(tuning_path, entries(200, "n", 300.0), messages.append, pytest.fail)
    assert tuning_path.stat().st_size <= _format.MAX_BYTES
    assert 35 < len(kept) < 50
    assert {key.signature for key in kept} == {f"n={n}" for n in range(200 - len(kept), 200)}


SHARING = """
import multiprocessing, os, signal, sys, threading, time
import torch
import infini.ops as ops
from infini.ops.tuning import _file

def record(worker, number):
    x = torch.ones(1, 100 * worker + number + 1)
    ops.tuning.record(ops.rms_norm, x, x[0], implementation_index=8)

def work(worker):
    for number in range(6):
        record(worker, number)
        if worker == 0 and number == 2:
            os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
            while True:  # Another process may do the writing for it.
                ops.tuning.flush()
                record(worker, number)
        if number < 5:  # The last one is written at exit.
            ops.tuning.flush()

torch.set_num_threads(1)
record(99, 0)
workers = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(16)]
[worker.start() for worker in workers]
[worker.join() for worker in workers]
print([worker.exitcode for worker in workers])
"""


def test_sixteen_processes_share_a_file_and_one_is_killed_while_writing(tuning_path):
    assert run_python(SHARING).stdout == f"{[-9] + [0] * 15}\n"
    widths = {
        int(key.signature.split()[1].removeprefix("width=")) for key in _file.read(tuning_path)
    }
    assert widths == {1, 2, 3, 9901} | {100 * w + n + 1 for w in range(1, 16) for n in range(6)}
    assert list(tuning_path.parent.glob("*.tmp")) == []


def test_sixteen_processes_flush_to_a_large_file_at_once(tuning_path):
    keys = (Key((("device", "other"),), "add", f"shape={n}") for n in range(50_000))
    entry = Entry(1.7e9, (Outcome("vendor", "kernels", "variant", 1e-5),) * 3)
    tuning_path.write_bytes(_format.dumps(dict.fromkeys(keys, entry))[0])
    code = """
    import multiprocessing, torch, infini.ops as ops

    def work(number):
        ops.tuning.record(ops.add, torch.ones(1 << number), 1, implementation_index=8)
        barrier.wait()
        ops.tuning.flush()

    ops.tuning.lookup(ops.add, torch.ones(1), 1)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(16)
    workers = [context.Process(target=work, args=(number,)) for number in range(16)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    """
    assert "infini-ops" not in run_python(code, CUDA_VISIBLE_DEVICES="").stderr
    assert (len(_file.read(tuning_path)), _file.queued(tuning_path)) == (50_016, [])


def test_results_that_time_out_wait_for_the_next_writer(tuning_path):
    code = """
    import torch, infini.ops as ops
    ops.tuning._file.LOCK_TIMEOUT = 0.1
    ops.add(torch.ones(4), 1)
    """
    with _file.locked(tuning_path):
        assert "cannot be written" in run_python(code).stderr
    ops.mul(torch.ones(4), 1), ops.tuning.flush()
    assert sorted(key.operator for key in _file.read(tuning_path)) == ["add", "mul"]
