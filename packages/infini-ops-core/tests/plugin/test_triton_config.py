"""The `config` of a Triton call: pinned options, `auto_tuning` and bad values."""

import json
import re

import pytest
import torch

import infini.ops as ops
from infini.ops._cli import app
from support import TRITON_TARGETS, pinned
from support.oracles import assert_right, expected

pytestmark = pytest.mark.parametrize("target", TRITON_TARGETS)

PINNED = {"num_warps": 4, "num_stages": 3, "constexprs": {"BLOCK_SIZE": 128}}
CANDIDATES = [{"constexprs": {"BLOCK_SIZE": size}} for size in (128, 256)]
TUNED = {
    "auto_tuning": {
        "warmup_milliseconds": 0,
        "repetition_milliseconds": 1,
        "keys": ["num_elements"],
        "candidates": CANDIDATES,
    }
}


def tuning(**fields):
    return {"auto_tuning": TUNED["auto_tuning"] | fields}


@pytest.mark.parametrize("index", [None, 10])
@pytest.mark.parametrize("wrap", [dict, lambda x: ops.Config(extension=x)], ids=["dict", "Config"])
def test_options_pin_one_compilation(target, wrap, index):
    a, b = target.randn(2, 300)
    keywords, before = {"config": wrap(PINNED), "implementation_index": index}, ops.tuning.stats()
    for _ in range(2):
        assert torch.equal(ops.add(a, b, **keywords), a + b)
    choice = ops.explain(ops.add, a, b, **keywords)
    assert (choice.implementation_index, choice.source) == (10, "pinned")
    assert choice.variant == "BLOCK_SIZE=128,num_warps=4,num_stages=3"
    assert ops.tuning.stats() == before


def test_a_dict_that_changes_between_calls_is_read_again(target):
    a, config = target.randn(300), {"constexprs": {"BLOCK_SIZE": 128}}
    for _ in range(3):
        ops.add(a, a, config=config)
    for bad in (100, 128.0, True):
        config["constexprs"]["BLOCK_SIZE"] = bad
        with pytest.raises(ValueError, match="`BLOCK_SIZE`"):
            ops.add(a, a, config=config)


def test_an_empty_dict_is_no_config(target):
    a = target.randn(8)
    assert ops.explain(ops.add, a, a, config={}).source == "tuned"
    assert ops.explain(ops.add, a, a).source == "stored"


def test_auto_tuning_measures_the_candidates_once_per_key(target, tuning_path):
    a, before = target.randn(300), ops.tuning.stats().tunings
    for size, tunings in [(300, 1), (300, 1), (299, 2)]:
        assert torch.equal(ops.mul(a[:size], a[:size], config=TUNED), a[:size] ** 2)
        assert ops.tuning.stats().tunings == before + tunings
    choice = ops.explain(ops.mul, a, a, config=TUNED)
    assert (choice.implementation_index, choice.source) == (10, "stored")
    ops.tuning.flush()
    (environment,) = json.loads(tuning_path.read_text())["environments"]
    assert [
        sorted(outcome["variant"] for outcome in entry["ranking"])
        for entry in environment["entries"]
    ] == [["BLOCK_SIZE=128", "BLOCK_SIZE=256"]] * 2
    assert ops.tuning.lookup(ops.mul, a, a) is None


def test_auto_tuning_in_place_applies_once(target):
    a = torch.ones(300, device=target.device)
    assert (ops.add(a, a, a, config=TUNED, implementation_index=10) == 2).all()


def test_auto_tuning_with_no_fields_times_the_kernels_own_variants(target):
    a, weight = target.randn(4, 64), target.randn(64)
    result = ops.rms_norm(a, weight, config={"auto_tuning": {}})
    assert_right("rms_norm", result, expected("rms_norm", input=a, weight=weight))
    assert list(ops.explain(ops.rms_norm, a, weight, config={"auto_tuning": {}}).timings) == [10]


@pytest.mark.parametrize("mode", ["frozen", "off"])
def test_the_first_candidate_serves_when_nothing_may_be_measured(target, mode):
    a, before = target.randn(300), ops.tuning.stats()
    with ops.tuning.mode(mode):
        assert ops.explain(ops.add, a, a, config=TUNED).variant == "BLOCK_SIZE=128"
    assert ops.tuning.stats() == before


def test_a_recorded_search_is_tuned_ahead(target, tmp_path, monkeypatch):
    a, workload = target.randn(300), tmp_path / "calls.jsonl"
    monkeypatch.setenv("INFINI_OPS_TUNING", "frozen")
    monkeypatch.setenv("INFINI_OPS_RECORD_WORKLOAD", str(workload))
    ops.add(a, a, config=TUNED, implementation_index=10)
    app(["tune", "--workload", str(workload)], standalone_mode=False)
    assert ops.explain(ops.add, a, a, config=TUNED, implementation_index=10).source == "stored"


def test_a_candidate_that_does_not_compile_is_dropped(target):
    if target.is_interpreted:
        pytest.skip("the interpreter takes any tile")
    a = target.randn(64, 64, dtype=torch.float16)
    tiles = [{"BLOCK_K": 1 << 20}, {"BLOCK_K": 1024}, {"BLOCK_K": 32}]
    config = tuning(keys=["m"], candidates=[{"constexprs": tile} for tile in tiles])
    assert_right("mm", ops.mm(a, a, config=config), expected("mm", input=a, mat2=a))
    assert ops.explain(ops.mm, a, a, config=config).variant == "BLOCK_K=32"


@pytest.mark.parametrize(
    "config",
    [{"name": 1}, {"auto_tuning": {"name": 1}}, tuning(candidates=[{}, {"name": 1}])],
    ids=["top", "auto_tuning", "candidate"],
)
def test_an_unknown_field_is_named(target, config):
    a = target.randn(4)
    for given in (config, ops.Config(extension=config)):
        for index in (None, 10):
            with pytest.raises(ValueError, match=r"^Unknown Triton JIT config field `name`$"):
                ops.add(a, a, config=given, implementation_index=index)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *(("num_warps", {"num_warps": value}) for value in (0, 3, -4, True, "4", 4.0, 128)),
        *(("num_stages", {"num_stages": value}) for value in (-1, 1.5, 99)),
        ("constexprs", {"constexprs": [128]}),
        *(("BLOCK_SIZE", {"constexprs": {"BLOCK_SIZE": x}}) for x in (0, 96, "8", [8], None)),
        ("BLOCK", {"constexprs": {"BLOCK": 128}}),
        ("FORMULA", {"constexprs": {"FORMULA": "mul"}}),
        ("auto_tuning", {"auto_tuning": True}),
        ("warmup_milliseconds", tuning(warmup_milliseconds=-1)),
        ("repetition_milliseconds", tuning(repetition_milliseconds="1")),
        *(("keys", tuning(keys=value)) for value in ("num_elements", [1], ["length"])),
        *(("candidates", tuning(candidates=value)) for value in ([], {}, [4])),
        ("num_warps", tuning(candidates=[{"num_warps": 5}])),
    ],
)
def test_a_bad_value_is_named_and_nothing_is_written(target, name, config):
    out = torch.zeros(4, device=target.device)
    with pytest.raises(ValueError, match=re.escape(f"`{name}`")):
        ops.add(out, 1, out=out, config=config)
    assert not out.any()


def test_a_call_that_slot_10_declines_goes_to_slot_8(target):
    a = torch.arange(4, device=target.device)
    with pytest.warns(RuntimeWarning, match="slot 10.*float32, float16 and bfloat16 only"):
        assert torch.equal(ops.add(a, a, config=TUNED), 2 * a)
    with pytest.raises(ops.InfiniOpsError, match="declines"):
        ops.add(a, a, config=pinned(10))


@pytest.mark.parametrize(
    ("name", "shapes", "constexprs"),
    [
        ("add", [(5, 40), (40,)], {"BLOCK_SIZE": 8}),
        ("rms_norm", [(5, 40), (40,)], {"BLOCK_SIZE": 16, "BLOCK_ROWS": 2}),
        ("mm", [(150, 40), (40, 24)], {"BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 16}),
    ],
)
def test_small_blocks_are_right(target, name, shapes, constexprs):
    operands = [target.randn(*shape) for shape in shapes]
    result = getattr(ops, name)(*operands, config={"constexprs": constexprs})
    assert_right(name, result, getattr(ops, name)(*operands, config=pinned(8)).cpu().double())
