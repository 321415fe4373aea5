"""Selection, identity, and machines that have only a part of the SDK."""

import sys

import pytest
import torch
import torch_mlu_ops

import infini.ops as ops
import infini_ops_cambricon
from infini_ops_cambricon import _system

BACKEND = infini_ops_cambricon.infini_ops_backend()
CALLS = {0: lambda x: (ops.add, x, x), 1: lambda x: (ops.silu, x)}


def randn(*shape):
    return torch.randn(shape).to("mlu")


def filled_slots():
    return {found.index for found in infini_ops_cambricon.infini_ops_implementations()}


@pytest.fixture
def fresh_imports():
    _system._why_not_imported.cache_clear()
    yield
    _system._why_not_imported.cache_clear()


@pytest.mark.parametrize("slot", CALLS)
def test_slot_8_is_the_default(slot):
    found = ops.explain(*CALLS[slot](randn(8)), config=ops.Config(auto_select=False))
    assert (found.implementation_index, found.source, found.declined) == (8, "default", {})


@pytest.mark.parametrize("slot", CALLS)
def test_the_tuner_checks_and_times_a_slot(slot, tuning_path):
    found = ops.explain(*CALLS[slot](randn(8)))
    assert found.source == "tuned"
    assert found.timings.keys() == {slot, 8}
    ops.tuning.flush()
    assert "Stand-in MLU" in tuning_path.read_text()


def test_the_tuner_rejects_a_vendor_operator_that_is_wrong(monkeypatch):
    monkeypatch.setattr(torch_mlu_ops, "active", lambda x, mode, gated: x)
    found = ops.explain(ops.silu, randn(8))
    assert found.implementation_index == 8
    assert "wrong result" in found.declined[1]


@pytest.mark.parametrize("slot", CALLS)
def test_older_mlus_decline_bfloat16(slot, monkeypatch):
    monkeypatch.setattr(torch.mlu.get_device_properties(0), "major", 3)
    config = ops.Config(auto_select=False)
    assert not ops.explain(*CALLS[slot](randn(8).half()), config=config).declined
    assert (
        "500 series" in ops.explain(*CALLS[slot](randn(8).bfloat16()), config=config).declined[slot]
    )


def test_the_identity_names_every_part_that_affects_timings():
    assert BACKEND.runtime.identity(torch.device("mlu", 0)) == {
        "device": "Stand-in MLU",
        "cores": "4",
        "torch_mlu": "0.0.1+stand.in",
        "torch_mlu_ops": "0.0.2+stand.in",
        "cnnl": "0.1.2",
        "cnrt": "0.3.4",
    }


def test_a_whole_sdk_leaves_only_the_note_on_testing():
    assert BACKEND.unavailable() is None
    assert [note for note in BACKEND.notes() if "stand-ins" not in note] == []


@pytest.mark.parametrize(("content", "reason"), [(None, "NEUWARE_HOME"), (b"no library", "build")])
def test_slot_1_works_without_the_library(content, reason, monkeypatch, tmp_path):
    monkeypatch.setattr(_system, "LIBRARY_PATH", tmp_path / "library.so")
    if content:
        _system.LIBRARY_PATH.write_bytes(content)
    assert filled_slots() == {1}
    assert any(note.startswith("No slot 0") and reason in note for note in BACKEND.notes())
    assert "cnnl" not in BACKEND.runtime.identity(torch.device("mlu", 0))


@pytest.mark.usefixtures("fresh_imports")
def test_slot_0_works_without_torch_mlu_ops(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_mlu_ops", None)
    assert filled_slots() == {0}
    assert "No slot 1: `torch_mlu_ops` is not installed" in "".join(BACKEND.notes())


def test_a_machine_without_an_mlu(monkeypatch):
    monkeypatch.setattr(torch.mlu, "is_available", lambda: False)
    assert "sees no MLU" in BACKEND.unavailable()


def test_slot_10_needs_cambricons_triton(monkeypatch, tmp_path):
    device = torch.device("mlu", 0)
    assert BACKEND.runtime.triton(device) is None
    (tmp_path / "triton/backends/mlu").mkdir(parents=True)
    (tmp_path / "triton/__init__.py").touch()
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert BACKEND.runtime.triton(device) is not None
