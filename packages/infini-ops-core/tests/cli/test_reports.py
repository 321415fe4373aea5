"""What `explain`, `tune` and `bench` tell a new user."""

import csv
import importlib.metadata
import io
import json
import re
import shlex
import sys

import pytest
import torch
from typer.testing import CliRunner

import infini.ops as ops
from infini.ops._bench import ceilings, model
from infini.ops._bench.generation import gain_of
from infini.ops._bench.measure import measure
from infini.ops._bench.recorded import recorded_jobs
from infini.ops._cli import app
from infini.ops._dispatch.explain import Explanation
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation
from support import float_samples

CPU = torch.device("cpu")
SIZES = (64, 96, 2, 4, 2, 104)


def cli(line):
    return CliRunner().invoke(app, shlex.split(line))


@pytest.fixture
def record(tmp_path, monkeypatch):
    def run(calls):
        with monkeypatch.context() as patch, ops.tuning.mode("frozen"):
            patch.setenv("INFINI_OPS_RECORD_WORKLOAD", str(tmp_path / "calls.jsonl"))
            calls()
        return tmp_path / "calls.jsonl"

    return run


def test_the_version():
    assert ops.__version__ == importlib.metadata.version("infini-ops-core")
    assert cli("--version").output == f"infini-ops {ops.__version__}\n"


def test_an_explanation_reads_in_microseconds():
    timings, names = {0: 2e-6, 8: 5e-6}, {0: "acme", 8: "torch", 10: "triton"}
    choice = Explanation(0, "acme", "wide", "stored", timings, {10: "\x1b"}, "", {0: 1e-6}, names)
    assert [" ".join(line.split()) for line in str(choice).splitlines()] == [
        "Slot 0 (acme wide) serves: it is the stored choice.",
        "0 acme 2.0 µs 2.50 x slot 8 1.0 µs in a graph",
        "8 torch 5.0 µs 1.00 x slot 8",
        "10 triton declines: \\x1b",
    ]


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("linear 2x8 4x8 bias=4", (ones(2, 8), ones(4, 8), ones(4))),
        ("add 4 other=2", (ones(4), 2)),
        ("add 4 4:fp32", (ones(4), ones(4, dtype=torch.float32))),
        ("softmax 4,8 dim=0", (ones(4, 8), 0)),
        ("embedding 3:int64 9x8", (ones(3, dtype=torch.int64), ones(9, 8))),
        ("cat 2x4 3x4", ([ones(2, 4), ones(3, 4)],)),
    ],
)
def test_explain_tunes_the_call_that_python_would_make(words, arguments):
    result = cli(f"explain {words} --dtype fp16 --device cpu")
    choice = ops.explain(getattr(ops, words.split()[0]), *arguments)
    assert choice.source == "stored", result.output
    assert result.output.splitlines()[2:] == str(choice).splitlines()[1:]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain conjure 4", "no operator is named `conjure`"),
        ("explain add", "give the shapes of the tensors of `add(input"),
        ("explain add 4y 4", "`4y` is no shape"),
        ("explain add 4 5", "broadcast"),
        ("explain add 4 4 beta2=1", "`beta2=1` is not a parameter"),
        ("explain add 4 4 --dtype wide", "`--dtype` must be"),
        ("explain linear 1x4", "the call lacks `weight`"),
        ("explain add 99999999x99999 1", "make it smaller"),
        ("bench --tokens 1,0", "`--tokens` takes 1 to 131072, not '0'"),
        ("bench --dtype int4", "`--dtype` must be"),
        ("bench --workload calls --tokens 4", "not both"),
        ("bench --workload calls --dtype fp16", "not both"),
    ],
)
def test_bad_input_gets_a_message(line, message):
    result = cli(line)
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_tune_counts_each_signature_once_and_names_the_winners(record):
    path = record(lambda: ops.add(torch.ones(5), 1))
    path.write_text(path.read_text() + path.read_text().replace("[5]", "[ 5]"))
    first = cli(f"tune --workload {path}").output
    choice = ops.explain(ops.add, torch.ones(5), 1)
    gain = choice.timings[8] / choice.timings[choice.implementation_index]
    assert first.startswith("1 added, 0 already stored")
    assert re.search(rf"add +{choice.backend} \w+ +1 +{gain:.2f} ", first)
    assert cli(f"tune --workload {path}").output.startswith("0 added, 1 already stored")


def test_bench_takes_tokens_and_a_dtype_and_names_its_model(tmp_path):
    (path := tmp_path / "config.json").write_text('{"hidden_size": 64, "num_attention_heads": 4}')
    options = f"--tokens 3,5 --dtype fp16 --operator rms_norm --device cpu --html {tmp_path}/page"
    result = cli(f"bench --model {path} {options} --csv -")
    table = list(csv.DictReader(io.StringIO(result.stdout)))
    assert {row["case"] for row in table} == {f"rms_norm fp16 {n}x64 64" for n in (3, 5)}
    page = (tmp_path / "page").read_text()
    assert f"{path} on " in page
    for row in table:
        gain = float(row["torch_latency_ms"]) / float(row["latency_ms"])
        assert (float(row["speed_up"]), row["model"]) == (gain, str(path))
        assert f"<td>{gain:.2f}</td>" in page
        assert f">{gain:.2f}x" in page


@pytest.fixture
def fixed_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "bytes_per_second", lambda platform, moved: 1e10)
    monkeypatch.setattr(ceilings, "flops_per_second", lambda platform, dtype: 1e11)


def test_bench_replays_a_workload(record, install, fixed_ceilings):
    seen = set()

    def add(input, other, alpha, out):
        seen.add((input.stride(), input.storage_offset(), torch.get_num_threads()))
        torch.add(input, other, alpha=alpha, out=out)

    install("acme", Implementation("add", 21, add))
    path = record(lambda: ops.add(torch.ones(9)[1:].view(2, 4).T, 2))
    line = json.dumps(json.loads(path.read_text()) | {"threads": 3})
    path.write_text(f"{line}\n{line[:30]}")
    seen.clear()
    good, bad = (measure(job, str) for job in recorded_jobs(path, [], None))
    assert (good.label, good.code, ((1, 4), 1, 3) in seen) == ("add fp32 4x2", 0, True)
    assert (bad.code, f"{path}, line 2" in bad.message) == (1, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", DECLARATIONS)
def test_a_recorded_call_of_any_operator_can_be_timed(record, fixed_ceilings, name):
    samples = [*float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape))]
    path = record(lambda: getattr(ops, name)(**samples[0]))
    assert {measure(job, str).message for job in recorded_jobs(path, [name], "cpu")} == {None}


@pytest.mark.parametrize(("moved", "rate"), [(100, 90), (3 << 20, 60), (1 << 28, 9), (1 << 40, 9)])
def test_the_ceiling_is_that_of_the_cache_that_holds_the_data(monkeypatch, moved, rate):
    def copy_rate(platform, size, threads):
        return next(r for limit, r in ((16, 5), (20, 90), (25, 60), (99, 9)) if size < 1 << limit)

    monkeypatch.setattr(ceilings, "_copy_rate", copy_rate)
    assert ceilings.bytes_per_second(REGISTRY.platform(CPU), moved) == rate


@pytest.fixture
def tiny(monkeypatch, untuned):
    pytest.importorskip("transformers", "5")
    monkeypatch.setattr(model, "_SMALL", ("Tiny", SIZES))
    monkeypatch.setattr(sys.modules["infini.ops._cli.bench"], "run_jobs", lambda *_: ())


def test_a_plain_run_shows_what_a_model_gains(tiny):
    result = cli("bench --device cpu")
    pattern = r"Tiny's shape in float32 generates (\S+) tokens/s .* and (\S+) after .*: (\S+) x as"
    eager, ours, gain = map(float, re.search(pattern, result.stdout).groups())
    assert (result.exit_code, gain) == (0, pytest.approx(ours / eager, rel=0.05))
    assert "tokens/s" not in cli("bench --device cpu --operator add").output


def test_a_model_that_goes_wrong_has_no_speed(tiny, monkeypatch):
    monkeypatch.setattr(
        "infini.ops._integrations.accelerate.accelerate", lambda ours: ours.lm_head.weight.neg_()
    )
    with pytest.raises(ops.InfiniOpsError, match="picks other tokens"):
        gain_of(model.built_in_model(CPU, None), REGISTRY.platform(CPU))
