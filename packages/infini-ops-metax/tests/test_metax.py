"""The MetaX wheel. `ci/metax` builds it with the stand-in SDK in `maca/`, which calls nvcc."""

import dataclasses
import importlib
import json
from pathlib import Path

import pytest
import torch
from vendor_cases import assert_as_on_the_cpu, outcome

import infini.ops as ops
from infini.ops import testing
from infini.ops.plugin import Library
from support import run_python
from support.backends import compile_c

metax = pytest.importorskip("infini_ops_metax", reason="see `ci/metax`")

STAND_INS = Path(__file__).with_name("metax_stand_ins")
SLOT_1 = [one for part in metax._SLOT_1.values() for one in part.IMPLEMENTATIONS]
AS_METAX = "import torch; torch.version.maca = '3.0'\n"
CLI = "from infini.ops._cli import app; app()"
needs_library = pytest.mark.skipif(not metax._LIBRARY_PATH.exists(), reason="see `ci/metax`")


@pytest.fixture
def on_cpu(install, monkeypatch, without_cpu_kernels):
    """Slot 1's implementations, as slot 21 of the CPU."""
    monkeypatch.syspath_prepend(STAND_INS)
    importlib.import_module("mcoplib._moe_C")
    install("borrowed", *(dataclasses.replace(one, index=21) for one in SLOT_1))
    return {"config": ops.Config(implementation_index=21, strict=True)}


def statuses(setup="", **options):
    listed = json.loads(run_python(setup + CLI, "list-backends", "--json", **options).stdout)
    return {backend["name"]: backend for backend in listed}


def test_with_another_torch_it_says_what_to_get():
    status = statuses()["metax"]
    assert (status["available"], status["hardware_tested"]) == (False, False)
    assert "is not MetaX's build; get it and MACA from https://" in status["reason"]


@pytest.mark.skipif(torch.version.cuda is not None, reason="torch itself would use the stand-in")
@pytest.mark.parametrize("mark", ["torch.version.maca = '3'", "torch.__version__ += 'metax3'"])
def test_it_claims_what_its_torch_calls_cuda_and_nvidia_declines(tmp_path, mark):
    pytest.importorskip("infini_ops_nvidia")
    (tmp_path / "driver.c").write_text("int cuDriverGetVersion(int* v) { *v = 99000; return 0; }")
    compile_c(tmp_path / "driver.c", tmp_path / "libcuda.so.1")
    setup = f"import torch; {mark}; torch.version.cuda = '11.6'\n"
    setup += "torch.cuda.is_available = torch.cuda.device_count = lambda: 1\n"
    listed = statuses(setup, LD_LIBRARY_PATH=str(tmp_path))
    assert "not built for NVIDIA" in listed["nvidia"]["reason"]
    assert (listed["metax"]["available"], list(listed["triton"]["slots"])) == (True, ["10"])
    notes = " ".join(listed["metax"]["notes"])
    assert all(f"lacks `{name}`" in notes for name in metax._SLOT_1)
    assert ("No slot 0" in notes) == ("0" not in listed["metax"]["slots"])


@needs_library
def test_the_portable_kernels_compile_for_warps_of_64():
    assert isinstance(Library(str(metax._LIBRARY_PATH)), Library)


@pytest.mark.parametrize("operator", [one.operator for one in SLOT_1])
def test_slot_1_conforms_on_stand_ins(on_cpu, operator):
    testing.assert_conforms(testing.Subject("borrowed", torch.device("cpu"), operator, 21))


CALLED = {
    "softmax_of_padding": ["topk_softmax"],
    "sigmoid_of_padding": ["topk_sigmoid"],
    "bias_only_selects": ["topk_sigmoid"],
    "negative_groups": ["grouped_topk"],
    "int8_factors": ["cutlass_scaled_mm"],
    "latent_write": ["concat_and_cache_mla"],
    "latent_decode": ["flash_mla_with_kvcache"],
    "latent_drafts": ["flash_mla_with_kvcache"],
    "latent_blind_queries": ["flash_mla_with_kvcache"],
    "latents_apart": [],  # Slot 8 takes it.
    "latent_prefill": ["flash_attn_varlen_func"],
}


@pytest.mark.parametrize("case", CALLED)
def test_the_vendors_operators_run_and_agree_with_slot_8(on_cpu, case):
    (calls := importlib.import_module("flash_attn").calls).clear()
    assert_as_on_the_cpu(case, outcome(case, "cpu", 21))
    assert calls == CALLED[case]


@pytest.mark.parametrize(
    ("case", "missing"),
    [("softmax_of_padding", "topk_softmax"), ("negative_groups", "grouped_topk")],
)
def test_a_router_of_another_release_is_declined(on_cpu, monkeypatch, case, missing):
    monkeypatch.setattr(torch.ops._moe_C, missing, torch.ops._C.rms_norm)
    with pytest.raises(NotImplementedError, match=f"has another `{missing}`"):
        outcome(case, "cpu", 21)


def test_indices_out_of_range_are_passed_over(on_cpu):
    query, cache = torch.randn(3, 64), torch.randn(4, 64)
    turned = query.clone()
    ops.rotary_embedding(torch.tensor([-1, 2, 4]), turned, None, cache, 64, True, **on_cpu)
    assert (turned == query).all(1).tolist() == [True, False, True]

    caches, rows = torch.zeros(2, 1, 16, 1, 64).half(), torch.ones(3, 1, 64).half()
    slots = torch.tensor([16, 5, -1])
    ops.reshape_and_cache_flash(rows, rows, slots, None, None, "auto", *caches, **on_cpu)
    assert caches.sum((0, 1, 3, 4)).nonzero().tolist() == [[5]]

    paging = {"block_table": torch.tensor([[7]]), "cache_seqlens": torch.tensor([99])}
    assert ops.flash_attn_with_kvcache(rows[None], *caches, **paging, **on_cpu).isfinite().all()


@pytest.mark.parametrize(
    ("block_size", "head_size", "dtype", "reason"),
    [
        (8, 64, torch.float16, "block size"),
        (16, 60, torch.float16, "multiple of 8"),
        (16, 520, torch.float16, "up to 512"),
        (16, 64, torch.float32, "takes float16"),
    ],
)
def test_attention_outside_the_limits_goes_to_slot_8(on_cpu, block_size, head_size, dtype, reason):
    q, cache = (torch.ones(1, n, 2, head_size, dtype=dtype) for n in (1, block_size))
    table = torch.zeros(1, 1, dtype=torch.int32)
    choice = ops.explain(ops.flash_attn_with_kvcache, q, cache, cache, block_table=table)
    assert (choice.implementation_index, reason in choice.declined[21]) == (8, True)


@needs_library
@pytest.mark.gpu
def test_the_nvcc_build_conforms():
    arguments = ("check", "--backend", "metax", "--json")
    reports = json.loads(run_python(AS_METAX + CLI, *arguments, path=[STAND_INS]).stdout)
    assert [report["conforms"] for report in reports] == [True] * (
        len(Library(str(metax._LIBRARY_PATH)).implementations()) + len(SLOT_1)
    )


@needs_library
@pytest.mark.gpu
def test_slot_8_is_the_default_and_the_tuner_checks_the_rest():
    code = """
import infini.ops as ops
x = torch.randn(64, 64, device="cuda")
default = ops.explain(ops.add, x, x, config=ops.Config(auto_select=False))
print(default.implementation_index, sorted(ops.explain(ops.add, x, x).timings))
print(ops.add(x, x, implementation_index=10).equal(x + x))
"""
    assert run_python(AS_METAX + code).stdout == "8 [0, 8, 10]\nTrue\n"
