"""What the backend says of itself, and when its slots are chosen."""

import ctypes
import json
import os
import subprocess
import sys
import types

import pytest
import torch
from ascend_stand_in import launches
from ascend_stand_in.calling import pinned

import infini.ops as ops
import infini_ops_ascend


def test_it_asks_for_the_layout_that_its_attention_takes():
    layout = ops.kv_cache_layout("npu")
    assert (layout.order, layout.block_size) == ("NHD", 128)


def test_slot_8_serves_until_the_tuner_has_checked_the_others(tuning_path):
    x = torch.randn(4, 64).npu()
    unmeasured = ops.explain(ops.rms_norm, x, x[0], config=ops.Config(auto_select=False))
    assert unmeasured.implementation_index == 8
    assert set(ops.explain(ops.rms_norm, x, x[0]).timings) == {0, 1, 8}
    ops.tuning.flush()
    assert all(fact in tuning_path.read_text() for fact in ("Ascend910B3", "cann", "torch_npu"))


def test_the_timer_covers_queued_work():
    runtime = infini_ops_ascend.infini_ops_backend().runtime
    assert runtime.time(torch.device("npu", 0), lambda: torch.npu._sleep(20_000_000)) >= 0.02


@pytest.mark.parametrize("chip", ["Ascend910B", "Ascend310P3"])
@pytest.mark.parametrize("index", [0, 1])
def test_other_chips_are_declined(chip, index, monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda _: chip)
    x = torch.ones(4).npu()
    with pytest.raises(NotImplementedError, match=f"Atlas A2 or A3, not an {chip}"):
        ops.rms_norm(x, x, **pinned(index))


def test_without_libopapi_only_slot_0_is_missing(monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(f"/absent/{name}"))
    assert {each.index for each in infini_ops_ascend.infini_ops_implementations()} == {1}
    (note,) = infini_ops_ascend.infini_ops_backend().notes()
    assert all(word in note for word in ("no slot 0", "libopapi.so", "hiascend.com"))


@pytest.mark.parametrize("schema", [None, "f(Tensor key, *, Tensor? seq_lens=None) -> ()"])
def test_a_torch_npu_before_26_has_only_slot_0(schema, monkeypatch):
    overload = schema and types.SimpleNamespace(_schema=torch._C.parse_schema(schema))
    older = overload and types.SimpleNamespace(default=overload)
    monkeypatch.setattr(torch.ops.npu, "npu_scatter_pa_kv_cache", older)
    assert {each.index for each in infini_ops_ascend.infini_ops_implementations()} == {0}
    (note,) = infini_ops_ascend.infini_ops_backend().notes()
    assert all(word in note for word in ("no slot 1", "too old", "2.9.0.post2"))


def test_torch_npu_without_cann_is_explained():
    environment = os.environ | {"LD_LIBRARY_PATH": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    program = "from infini.ops._cli import app; app(['list-backends', '--json'])"
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    (status,) = [each for each in json.loads(printed) if each["name"] == "ascend"]
    assert not status["available"]
    assert all(word in status["reason"] for word in ("cannot open", "CANN", "hiascend.com"))


def test_the_stand_in_fails_where_it_has_no_function():
    x = torch.ones(4).npu()
    with launches() as seen, pytest.raises(RuntimeError, match=r"not in libopapi\.so"):
        torch.ops.npu.npu_gelu(x)
    assert seen == []
    assert ctypes.CDLL("libascendcl.so").aclopCompileAndExecute() != 0
