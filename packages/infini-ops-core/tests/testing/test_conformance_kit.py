"""`infini-ops check`, `infini.ops.testing`, `new-backend` and what else a vendor builds on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import infini.ops as ops
from infini.ops import testing
from infini.ops._bench.job import Tensors
from infini.ops._bench.model import Model
from infini.ops._bench.model_cases import model_cases
from infini.ops._bench.workloads import values_of
from infini.ops._cli import app
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import Implementation, KVCacheLayout, Library
from support import BASIC, GPU, TRANSFORMER, TRITON, run_cli
from support.backends import NATIVE_SLOT, compile_native_backend, plain_add

# The interpreter is slow, and other tests hold most of these to an oracle.
EXHAUSTIVE = {*BASIC, *TRANSFORMER} - {"rotary_embedding", "reshape_and_cache_flash", "mm"}
EXHAUSTIVE |= {name for name in TRITON if DECLARATIONS[name].family in ("quantized", "recurrent")}
OLDEST_HEADER = Path(__file__).parents[1] / "data/abi-v1"


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments))


def marks_of(subject):
    """For an operator with no oracle, this is the test of its kernels."""
    has_oracle, on_gpu = subject.operator in (*BASIC, *TRANSFORMER), subject.device.type != "cpu"
    is_sanitized = on_gpu and not has_oracle and subject.index != 8
    return (
        [pytest.mark.exhaustive] * has_oracle
        + [GPU] * on_gpu
        + [pytest.mark.kernels] * is_sanitized
    )


@pytest.mark.parametrize(
    "subject", [pytest.param(s, id=str(s), marks=marks_of(s)) for s in testing.subjects()]
)
def test_our_own_slots_conform(subject):
    testing.assert_conforms(subject)


@pytest.mark.triton
@pytest.mark.interpreted
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in EXHAUSTIVE)) for n in TRITON],
)
def test_slot_10_conforms_in_the_interpreter(name):
    testing.assert_conforms(*testing.subjects("triton", [name]))


def _ignores_strides(a, b, alpha, out):
    plain_add(a.as_strided(a.shape, torch.empty(a.shape).stride()), b, alpha, out)


def _rounds_the_address(a, b, alpha, out):
    plain_add(a.as_strided(a.shape, a.stride(), a.storage_offset() // 4 * 4), b, alpha, out)


def _overruns(a, b, alpha, out):
    plain_add(a, b, alpha, out)
    out.as_strided((), (), out.storage_offset() - 1).zero_()


def _spoils_its_input(a, b, alpha, out):
    plain_add(a, b, alpha, out)
    if a is not out:
        a.zero_()


def _through(dtype):
    return lambda a, b, alpha, out: out.copy_(torch.add(a, b, alpha=alpha).to(dtype))


@pytest.mark.parametrize(
    ("fields", "symptom"),
    [
        ({"run": _ignores_strides}, r"wrong result.*\(padded"),
        ({"run": _rounds_the_address}, r"wrong result.*\(offset"),
        ({"run": _overruns}, "it wrote outside `out`"),
        ({"run": _spoils_its_input}, "it wrote to `input`"),
        ({"run": lambda *_: None}, r"wrong result.*\(dense"),
        ({"run": lambda *_: 1 / 0}, "raised ZeroDivisionError"),
        ({"run": _through(torch.bfloat16)}, r"wrong result.*float32"),
        ({"run": _through(torch.float32)}, r"wrong result.*float64"),
        (
            {"run": lambda a, b, alpha, out: plain_add(a, b, alpha, out.zero_())},
            r"wrong result.*\(in place",
        ),
        (
            {"prepare": lambda call, _: lambda a, b, _, out: plain_add(a, b, call["alpha"], out)},
            r"wrong result.*\(plan reused",
        ),
        ({"run": plain_add, "declines": lambda call: 1 / 0}, "raised ZeroDivisionError"),
        ({"run": plain_add, "declines": lambda call: "shy"}, "nothing was checked: shy"),
    ],
)
def test_each_kind_of_fault_is_found(install, fields, symptom):
    install("acme", Implementation("add", 21, **fields))
    with pytest.raises(AssertionError, match=symptom):
        testing.assert_conforms(*testing.subjects("acme"))


def test_a_fault_with_empty_tensors_is_found(install):
    def write(key, value, slots, *rest):
        1 / len(slots)
        ops.reshape_and_cache_flash(key, value, slots, *rest, implementation_index=8)

    install("acme", Implementation("reshape_and_cache_flash", 21, write))
    with pytest.raises(AssertionError, match=r"raised ZeroDivisionError.*key=float32\[0, "):
        testing.assert_conforms(*testing.subjects("acme"))


@GPU
def test_a_launch_on_the_wrong_stream_is_found(install):
    def add(*arguments):
        with torch.cuda.stream(torch.cuda.default_stream()):
            plain_add(*arguments)

    install("acme", Implementation("add", 21, add), device_type="cuda")
    with pytest.raises(AssertionError, match="on another stream"):
        testing.assert_conforms(*testing.subjects("acme"))


def test_the_command_reports_each_slot_and_sets_the_exit_status(install):
    install("acme", Implementation("add", 21, plain_add), Implementation("sub", 21, plain_add))
    result = invoke("check", "--backend", "acme", "--json")
    reports = {report["operator"]: report["conforms"] for report in json.loads(result.stdout)}
    assert (result.exit_code, reports) == (1, {"add": True, "sub": False})
    assert "acme-cpu-sub-slot21: `out` holds a wrong result" in result.stderr


def test_a_refused_slot_fails_the_check(install):
    install("acme", Implementation("add", 21, plain_add), Implementation("add", 9, plain_add))
    result = invoke("check", "--backend", "acme")
    assert (result.exit_code, "is reserved" in result.stderr) == (1, True)
    assert ("FAIL" in result.stdout, "PASS" in result.stdout) == (True, False)


def test_the_command_keeps_to_an_operator_or_a_family():
    def checked(*names):
        options = [word for name in names for word in ("--operator", name)]
        result = invoke("check", "--backend", "cpu", "--json", *options)
        return [report["operator"] for report in json.loads(result.stdout)]

    assert checked("rotary", "fill") == ["fill", "rotary_embedding"]
    result = invoke("check", "--operator", "nothing")
    assert (result.exit_code, "the families are activation" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "message"), [("acme", "plug it in"), ("x", "no backend is named")]
)
def test_a_backend_that_cannot_run_does_not_pass(install, name, message):
    install("acme", Implementation("add", 21, plain_add), unavailable=lambda: "plug it in")
    result = invoke("check", "--backend", name)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_library_built_against_the_oldest_header_serves(install, tmp_path):
    path = compile_native_backend(tmp_path / "libold.so", "-iquote", OLDEST_HEADER)
    install("old", Implementation("add", NATIVE_SLOT, library=Library(str(path))))
    x = torch.arange(4.0)
    assert ops.add(x, x, alpha=2, config=ops.Config(True, NATIVE_SLOT, True)).equal(3 * x)


def test_callers_can_ask_for_the_owners_cache_layout(monkeypatch):
    assert ops.kv_cache_layout("cpu") == KVCacheLayout("NHD", 16)
    layout = KVCacheLayout("HND", 32)
    cache = layout.zeros(3, 2, 8, dtype=torch.float16, device="cpu")
    assert (cache.shape, cache.stride()) == ((3, 32, 2, 8), (512, 8, 256, 1))

    monkeypatch.setattr("infini.ops._bench.model_cases.kv_cache_layout", lambda device: layout)
    cases = model_cases(Model(16, 16, 16, 16, 8, None, torch.float16), cache.device)
    decode = next(case for case in cases if case.operator == "flash_attn_with_kvcache")
    assert values_of(decode, Tensors(cache.device))[1].stride() == cache.stride()
    with pytest.raises(ValueError, match="no device `abacus`"):
        ops.kv_cache_layout("abacus")


def test_a_new_backend_builds_installs_and_conforms(tmp_path, monkeypatch):
    pytest.importorskip("hatchling")
    monkeypatch.chdir(tmp_path)
    assert invoke("new-backend", "acme-x1", "--device-type", "cpu").exit_code == 0
    for arguments in (
        "build --no-isolation --outdir dist infini-ops-acme-x1",  # The wheel is from the sdist.
        "pip install --no-deps --no-index --find-links dist --target site infini-ops-acme-x1",
    ):
        subprocess.run([sys.executable, "-m", *arguments.split()], check=True)
    printed = run_cli("check", "--backend", "acme-x1", "--json", path=[tmp_path / "site"]).stdout
    (report,) = json.loads(printed)
    assert (report["index"], report["conforms"], report["passed"] > 0) == (11, True, True)


@pytest.mark.parametrize(
    ("name", "device_type", "message"),
    [
        ("../up", "cpu", "lower-case letters"),
        ("torch", "cpu", "is taken"),
        ("acme", 'c"pu', "torch device type"),
        ("mine", "cpu", "File exists"),
    ],
)
def test_new_backend_writes_nothing_on_bad_input(tmp_path, monkeypatch, name, device_type, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "infini-ops-mine").mkdir()
    result = invoke("new-backend", name, "--device-type", device_type)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert list(tmp_path.rglob("*")) == [tmp_path / "infini-ops-mine"]
