"""Files past a limit are refused quickly, and no file's or backend's text steers the terminal."""

import json
import os

import pytest
import torch

import infini.ops as ops
from support import run_cli, run_python
from support.backends import install_distribution

ESCAPE = "\x1b[2J\x9b\ud800"
LIMITED = """
import resource
with open("/proc/self/statm") as sizes:
    used = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
from infini.ops._cli import app
app()
"""
CONFIG = {"hidden_size": 16, "num_attention_heads": 2}


def limited_cli(*arguments):
    finished = run_python(
        "import torch" + LIMITED, *arguments, check=False, CUDA_VISIBLE_DEVICES=""
    )
    assert "Traceback" not in finished.stderr
    return finished


def line(**changes):
    tensor = {"shape": [4], "strides": [1], "dtype": "float32"} | changes.pop("input", {})
    record = {"version": 1, "operator": "softmax", "device": "cpu", "tf32": False}
    record |= {"threads": torch.get_num_threads()}
    arguments = {"input": tensor, "dim": changes.pop("dim", 0)}
    return json.dumps(record | {"arguments": arguments} | changes) + "\n"


READERS = {
    "workload": ["tune", "--workload"],
    "config": ["tune", "--model"],
    "cases": ["bench", "--output", "results"],
    "results": ["bench", "--compare"],
    "tuning": ["cache", "merge"],
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("excess", ["bytes", "endless", "items"])
def test_a_file_past_a_limit_is_refused(reader, excess, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "large.json"
    if excess == "items":
        path.write_text("[" + "{}," * 5_000_000 + "{}]")
    elif excess == "endless":
        path.symlink_to("/dev/zero")
    else:
        path.touch()
        os.truncate(path, 8 << 30)
    finished = limited_cli(*READERS[reader], path)
    assert finished.returncode in (1, 2)
    causes = ("over the limit", "larger than 64 MiB", "more than 8,000,000", "not a regular file")
    assert any(cause in finished.stderr for cause in causes), finished.stderr


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"threads": 2**31}, "`threads` must be a whole number from 0 to 1024"),
        ({"input": {"shape": [2**61, 2**61], "strides": [2**61, 1]}}, "over the limit of 2**40"),
        ({"input": {"shape": [2**61], "strides": [0]}}, "over the limit of 2**40"),
        ({"input": {"shape": [2**35]}}, "memory"),
        ({"input": {"shape": [1] * 65, "strides": [1] * 65}}, "over the limit of 64"),
        ({"input": {"dtype": "qint8"}}, "line 1"),
        ({"dim": 2**70}, "`arguments.dim` must be"),
        ({"slot": 99}, "`slot` must be"),
    ],
    ids=str,
)
def test_a_line_past_a_limit_spoils_no_other(changes, cause, tmp_path):
    (path := tmp_path / "calls.jsonl").write_text(line(**changes) + line())
    finished = limited_cli("tune", "--workload", path)
    assert (finished.returncode, finished.stdout[:7]) == (1, "1 added")
    assert cause in finished.stderr


def test_a_workloads_numbers_may_be_spelled_as_a_configs_are(tmp_path):
    spelled = {"version": "1", "threads": float(torch.get_num_threads()), "tf32": "false"}
    spelled |= {"input": {"shape": [4.0], "strides": ["1"], "offset": 0.0}, "dim": "0"}
    (path := tmp_path / "calls.jsonl").write_text(line(**spelled))
    assert run_cli("tune", "--workload", path).stdout.startswith("1 added")
    assert ops.tuning.lookup(ops.softmax, torch.ones(4), 0) is not None


def test_a_large_config_is_read_whole(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"notes": "x" * (17 << 20)} | CONFIG))
    assert limited_cli("tune", "--model", path, "--max-tokens", 1).returncode == 0
    path.write_text(json.dumps(CONFIG | {"hidden_size": 2**62}))
    assert "`hidden_size` is over the limit" in limited_cli("tune", "--model", path).stderr


def assert_plain(finished):
    text = finished.stdout + finished.stderr
    assert ("Traceback" in text, "\x1b" in text, "\x9b" in text) == (False, False, False), text
    assert "\\x1b[2J" in text


def test_a_files_text_stays_text(tuning_path, tmp_path):
    outcome = {"backend": ESCAPE, "implementation": ESCAPE, "variant": ESCAPE}
    entry = {"operator": ESCAPE, "signature": ESCAPE, "ranking": [outcome], "rejected": [outcome]}
    group = {"environment": {ESCAPE: ESCAPE}, "entries": [entry]}
    document = {"format": "infini-ops-tuning", "version": 1, "environments": [group]}
    tuning_path.write_text(json.dumps(document))
    assert_plain(run_cli("cache", "show"))
    assert json.loads(run_cli("cache", "show", "--json").stdout)[0]["operator"] == ESCAPE
    (path := tmp_path / "calls.jsonl").write_text(line(device=ESCAPE) + line())
    assert_plain(run_cli("tune", "--workload", path, check=False))
    group["environment"][ESCAPE] = 1
    tuning_path.write_text(json.dumps(document))
    assert_plain(run_cli("cache", "show", check=False))
    assert_plain(run_python("import torch, infini.ops as ops; ops.add(torch.ones(2), 1)"))


def test_a_backends_text_stays_text_and_out_of_json(tmp_path):
    noisy = "import ctypes, os; print('a'); os.write(1, b'b'); ctypes.CDLL(None).puts(b'c')"
    install_distribution(tmp_path, "acme", f"{noisy}\nraise ImportError({ESCAPE!a})")
    listed = run_cli("list-backends", "--json", path=[tmp_path])
    assert "acme" in [backend["name"] for backend in json.loads(listed.stdout)]
    assert sorted(listed.stderr.replace("\n", "")) == ["a", "b", "c"]
    assert_plain(run_cli("list-backends", path=[tmp_path]))
    code = "import torch, infini.ops as ops; ops.add(torch.ones(2), 1)"
    assert_plain(run_python(code, path=[tmp_path]))
