"""A run of case files: failures that stay alone, result files, reports and `--compare`."""

import csv
import html.parser
import io
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from infini.ops._bench.compare import Baseline
from infini.ops._bench.files.reader import read_jobs
from infini.ops._bench.reports.page import render_page
from infini.ops._bench.reports.spreadsheet import render_csv
from infini.ops._bench.results import Details, Result, SlotResult
from infini.ops._cli import app
from support import run_cli
from support.backends import install_distribution
from support.cases import case, save

STORED = Path(__file__).parents[1] / "data/bench-result-v1.json"
FAULTY = """
import os, signal, time
import torch
from infini.ops.plugin import Backend, Implementation, hookimpl

@hookimpl
def infini_ops_backend():
    return Backend("faulty", "1.0", os.environ.get("FAULTY_DEVICE", "cpu"))

@hookimpl
def infini_ops_implementations():
    return [Implementation("add", 21, add)]

def add(input, other, alpha, out):
    print("noise on stdout")
    if len(input) == 2 and input.is_cuda:
        input[torch.full((1,), 99, device=input.device)] = 0
    elif len(input) == 2:
        os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(1000 if len(input) == 3 else float(os.environ.get("FAULTY_DELAY", 0)))
    out.copy_(input + alpha * other)
"""


@pytest.fixture
def bench(tmp_path):
    """Runs the cases with the faulty backend installed."""
    install_distribution(tmp_path / "site", "faulty", FAULTY)

    def run(cases, *options, **environment):
        arguments = (save(tmp_path, cases), "--output", tmp_path / "out", "--json", *options)
        return run_cli("bench", *arguments, check=False, path=[tmp_path / "site"], **environment)

    return run


def result_of(run_id="case", latency=1.0, noise=0.01):
    slot = SlotResult(8, "torch", accuracy="PASS", latency_ms=latency, noise=noise)
    details = Details("add", "cpu", [slot], 2.0, 100, 1200, 1e10)
    return Result(
        run_id, {"run_id": run_id}, "cases.json", ("operator.latency",), slot=slot, details=details
    )


def test_a_crash_or_a_hang_fails_alone(bench, tmp_path):
    cases = [case("add", [n], [n]) for n in (2, 3, 4)]
    reports = ("--csv", tmp_path / "table.csv", "--html", tmp_path / "page.html")
    finished = bench([*cases, {"config": {}}], "--timeout", 8, *reports)
    crash, hang, *_ = printed = json.loads(finished.stdout)
    assert (finished.returncode, [r["result_code"] for r in printed]) == (1, [2, 2, 0, 1])
    assert "slot 21 (`faulty`), the process died: Segmentation fault" in crash["error_msg"]
    assert "nothing happened for 8 s" in hang["error_msg"]
    names = ("case", "case-2", "case-3", "cases")
    assert [json.loads((tmp_path / f"out/{n}.json").read_text()) for n in names] == printed
    assert "1 of 4 cases succeeded" in (tmp_path / "page.html").read_text()
    table = list(csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text())))
    assert {"8", "21"} <= {row["slot"] for row in table if row["result_code"] == "0"}


@pytest.mark.gpu
def test_a_device_fault_fails_alone(bench):
    cases = [case("add", [n], [n], device="nvidia", implementation_index=21) for n in (2, 4)]
    fault, sound = json.loads(bench(cases, FAULTY_DEVICE="cuda").stdout)
    assert (fault["result_code"], sound["result_code"]) == (2, 0)
    assert "device-side assert" in fault["error_msg"]


@pytest.mark.exhaustive
def test_a_regression_sets_the_exit_status(bench, tmp_path):
    content = case("add", [4], [4], implementation_index=21)
    old = save(tmp_path, bench(content).stdout.encode(), "old.json")
    finished = bench(content, "--compare", old, FAULTY_DELAY="0.05")
    assert (finished.returncode, json.loads(finished.stdout)[0]["result_code"]) == (1, 0)
    assert "Regression in case: add fp32 4 4" in finished.stderr


@pytest.mark.parametrize(
    ("latency", "noise", "is_flagged"),
    [(0.5, 0.01, False), (1.04, 0, False), (1.1, 0.01, True), (1.1, 0.1, False), (2, 0.1, True)],
)
def test_a_regression_is_what_noise_does_not_explain(tmp_path, latency, noise, is_flagged):
    result_of().write(tmp_path)
    assert bool(Baseline(tmp_path).regressions(result_of("renamed", latency, noise))) == is_flagged


def test_a_released_result_serves_as_a_baseline():
    slower = result_of(latency=1e3)
    slower.details.call = json.loads(STORED.read_text())["details"]["call"]
    (change,) = Baseline(STORED).regressions(slower).values()
    assert change.old_ms == json.loads(STORED.read_text())["metrics"][0]["value"]


@pytest.mark.parametrize(
    "run_id", ["../up", "/etc/up", "..", "a/../../up", "C:\\up", "\0", "", "é" * 999, "x" * 999]
)
def test_a_run_id_cannot_leave_the_folder_or_overwrite(tmp_path, run_id):
    (folder := tmp_path / "a/out").mkdir(parents=True)
    paths = [result_of(run_id, latency).write(folder) for latency in (1, 2)]
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted(paths)
    assert [path.parent for path in paths] == [folder] * 2
    assert [json.loads(path.read_text())["metrics"][0]["value"] for path in paths] == [1, 2]


def test_a_folder_is_searched_but_for_its_results_and_hidden_files(tmp_path):
    for folder, name in (("a", "1.JSON"), ("b/c", "2.json"), ("out", "3.json"), ("a", "._1.json")):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        save(tmp_path / folder, case("relu", [2], run_id=name), name)
    jobs = read_jobs([tmp_path], None, tmp_path / "out")
    assert [job.document["run_id"] for job in jobs] == ["1.JSON", "2.json"]


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@SUM(1)", " =1", "\t=1", "\r=1", 'a,"b"\n=1']
)
def test_text_is_no_formula_in_csv(text):
    (row,) = csv.DictReader(io.StringIO(render_csv([result_of(text)])))
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row.values())
    assert (row["run_id"][-1], row["over_torch"]) == (text[-1], "0.5")


def test_text_is_no_markup_in_the_page_which_loads_nothing():
    text, tags, texts = '</title></td><script src="x">alert(1)</script>', [], []
    failed = result_of(text).fail(2, text)
    failed.slot.backend = failed.environment[text] = text
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(render_page([result_of(text), failed], [text]))
    assert (tags.count("svg"), {"script", "src", "href"} & set(tags)) == (2, set())
    assert text in texts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "cases.json"], "not both"),
        (["--csv", "cases.json"], "looks like an input"),
        (["--json", "--html", "-"], "two reports"),
        (["--output", "cases.json"], "cannot write to"),
        (["--compare", "cases.json"], "holds no successful result"),
        (["--compare", "later.json"], "a later infini-ops wrote it"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, case("relu", [2]))
    save(tmp_path, {"result_format": 2}, "later.json")
    result = CliRunner().invoke(app, ["bench", "cases.json", *options])
    assert (result.exit_code, message in result.output) == (2, True), result.output
