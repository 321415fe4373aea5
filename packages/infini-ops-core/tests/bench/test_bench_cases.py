"""What a case file means, and the result of each case."""

import json
import sys

import pytest
import torch

from infini.ops._bench import ceilings
from infini.ops._bench.job import Tensors
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import Implementation
from support import DEVICES
from support.backends import plain_add
from support.cases import case, jobs_in, run_here, tensor

EXAMPLE = {
    "run_id": "add-1",
    "testcase": "operator.InfiniOps.Add",
    "config": {
        "operator": "add",
        "device": "cpu",
        "inputs": [tensor([64, 64], "float16", name=name) for name in "ab"],
        "outputs": [tensor([64, 64], "float16", name="out")],
        "attributes": [{"name": "alpha", "value": 1.0}],
        "warmup_iterations": 10,
        "measured_iterations": 100,
        "tolerance": {"atol": 0.001, "rtol": 0.001},
    },
    "metrics": [
        {"name": f"operator.{name}"}
        for name in ("latency", "tensor_accuracy", "flops", "bandwidth")
    ],
}


def half(*shape, **fields):
    return tensor(list(shape), "bf16", **fields)


def whole(name, *shape, dtype="int32"):
    return tensor(list(shape), dtype, name=name)


PAGES = [half(12, 16, 2, 64)] * 2
# Cases that take more than one plain tensor.
MARLIN = {"size_k": 16, "size_n": 64, "num_bits": 4}
CASES = [
    *(case(name, [4, 8], [8]) for name in ("add", "sub", "mul", "div", "rms_norm")),
    case("add", tensor([4, 8], strides=[1, 9]), tensor([4, 8], strides=[0, 2])),
    case("div", *[tensor([50], "int32")] * 2, outputs=[tensor([50], "int32")]),
    case("cast", [4, 8], outputs=[half(4, 8)]),
    case("fill", [4, 8], attributes={"value": 2}),
    case("cat", [4, 8], [4, 2], [4, 1], attributes={"dim": -1}),
    *(case(name, [4, 8], [8, 16]) for name in ("gemm", "matmul", "mm", "linear")),
    case("gemm", [8, 4], [16, 8], attributes={"trans_a": 1, "trans_b": 1, "beta": 0.5}),
    case("bmm", [2, 4, 8], [2, 8, 16]),
    case("addmm", [16], [4, 8], [8, 16], attributes={"alpha": 2}),
    case("swiglu", [4, 8], [4, 8]),
    *(case(name, [4, 8], [4, 8], [8]) for name in ("add_rms_norm", "fused_add_rms_norm")),
    case("fused_linear", [4, 8], [16, 8]),
    case("gated_linear", [4, 8], [16, 8], [16, 8]),
    case("qkv_linear", [4, 8], [16, 8], [8, 8], [8, 8]),
    case(
        "dequantized_linear",
        *([4, 64], whole("codes", 16, 32, dtype="uint8"), half(16, 2)),
        attributes={"format": "int4", "group_size": 32},
    ),
    case(
        "dequantized_experts",
        *([4, 16], whole("w1", 3, 16, 8, dtype="uint8"), whole("w2", 3, 16, 4, dtype="uint8")),
        *([4, 2], whole("topk_ids", 4, 2)),
        *(half(3, 16, 1, name=name) for name in ("w1_scales", "w2_scales")),
        attributes={"format": "int4", "w1_group_size": 16, "w2_group_size": 8},
    ),
    case(
        "moe_wna16_gemm",
        *([4, 16], whole("b_qweight", 3, 8, 8, dtype="uint8"), [3, 8, 2]),
        *(whole("b_qzeros", 3, 4, 2, dtype="uint8"), [4, 2], whole("sorted_token_ids", 8)),
        *(whole("expert_ids", 2), whole("num_tokens_post_pad", 1)),
        attributes={"top_k": 2, "bit": 4} | {f"block_size_{axis}": 4 for axis in "mnk"},
    ),
    case("per_token_group_quant_fp8", [4, 64], attributes={"group_size": 32}),
    case("w8a8_block_scaled_mm", *(whole(n, 4, 128, dtype="int8") for n in "AB"), [4, 1], [1, 1]),
    case(
        "cutlass_scaled_mm",
        *(*(whole(name, 8, 8, dtype="int8") for name in "ab"), [8, 1], [1, 8], half(8)),
        attributes={"out_dtype": "bfloat16"},
    ),
    case("gptq_marlin_repack", whole("b_q_weight", 2, 64), whole("perm", 16), attributes=MARLIN),
    case("awq_marlin_repack", whole("b_q_weight", 16, 8), attributes=MARLIN),
    case(
        "gated_delta_rule",
        *([2, 3, 2, 8], [2, 3, 2, 8], [2, 3, 4, 16], [2, 3, 4], [2, 3, 4]),
        tensor([2, 4, 8, 16], dtype="float32"),
    ),
    case("causal_conv1d", [2, 5, 8], [8, 4], [8], [2, 8, 3], attributes={"activation": "silu"}),
    case("rms_norm_backward", [4, 8], [4, 8], [8]),
    case("layer_norm_backward", [4, 8], [4, 8], [8], [8]),
    case("gated_activation_backward", [4, 8], [4, 8], [4, 8]),
    case("softmax_backward", [4, 8], [4, 8]),
    case("embedding_backward", [4, 8], whole("input", 4), attributes={"rows": 9}),
    case("grouped_outer", [4, 8], [4, 8], whole("offs", 2)),
    case("flash_attn_backward", *[[1, 4, 2, 8]] * 5, tensor([1, 2, 4], dtype="float32")),
    case("linear_cross_entropy_rows", [4, 8], [9, 8], [9], whole("target", 4)),
    case("cross_entropy_rows", [4, 8], whole("target", 4), [4]),
    case("rms_norm_gated", [4, 8], [4, 8], [8]),
    case("fused_rotary", [2, 3, 4, 16], [2, 3, 2, 16], [1, 3, 16], [1, 3, 16]),
    *(case(name, [4, 8], attributes={"topk": 2}) for name in ("topk_softmax", "topk_sigmoid")),
    case(
        "grouped_topk", [4, 8], [8], attributes={"num_expert_group": 2, "topk_group": 1, "topk": 2}
    ),
    case(
        "moe_align_block_size",
        whole("topk_ids", 5, 2),
        attributes={"num_experts": 4, "block_size": 8},
    ),
    case(
        "get_cutlass_moe_mm_data",
        whole("topk_ids", 5, 2),
        attributes={"num_experts": 4, "n": 8, "k": 8},
    ),
    case("moe_sum", [4, 2, 8]),
    case("fused_experts", [4, 16], [3, 16, 16], [3, 16, 8], [4, 2], whole("topk_ids", 4, 2)),
    case("grouped_mm", [9, 8], [3, 8, 16], whole("offs", 3)),
    case("scaled_softmax", [4, 8], attributes={"scale": 0.5}),
    case("embedding", {"shape": [9]}, half(5, 8)),
    case("rotary_embedding", {"shape": [5]}, half(5, 4, 64), half(5, 2, 64), half(9, 64)),
    case(
        "reshape_and_cache_flash",
        *[half(20, 2, 64)] * 2,
        {"shape": [20]},
        *(cache | {"name": f"{n}_cache"} for n, cache in zip(("key", "value"), PAGES, strict=True)),
    ),
    case("scaled_dot_product_attention", *[half(1, 2, 9, 64)] * 3, attributes={"is_causal": True}),
    case(
        "flash_attn_varlen_func",
        *(half(30, heads, 64) for heads in (4, 2, 2)),
        *[{"shape": [4]}] * 2,
        attributes={"causal": True},
    ),
    case(
        "flash_attn_with_kvcache",
        half(3, 1, 4, 64),
        *PAGES,
        *(half(3, 1, 2, 64, name=name) for name in "kv"),
        whole("cache_seqlens", 3),
        whole("block_table", 3, 4),
    ),
    case("flash_attn_with_kvcache", half(3, 1, 4, 64), *[half(3, 40, 2, 64)] * 2),
    case("merge_attn_states", *[[5, 4, 8], [4, 5]] * 2),
    case("concat_and_cache_mla", [5, 32], [5, 8], [3, 4, 40], {"shape": [5]}),
    case("apply_penalties", [4, 100], *[{"shape": [4, 9]}] * 2, attributes={"repetition": 1.2}),
    case("compute_token_logprobs", [4, 100], {"shape": [4, 3]}),
    case("chain_speculative_sampling", [4, 2, 100], {"shape": [4, 2]}, [4, 3, 100]),
    case("top_k_top_p_sampling_from_logits", [4, 100], attributes={"top_k": 5, "top_p": 0.9}),
]
CASES += [
    case(name, [4, 8])
    for name in DECLARATIONS
    if all(c["config"]["operator"] != name for c in CASES)
]


@pytest.fixture(autouse=True)
def fixed_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "bytes_per_second", lambda platform, moved: 1e10)
    monkeypatch.setattr(ceilings, "flops_per_second", lambda platform, dtype: 1e11)


def arguments_of(folder, content):
    (job,) = jobs_in(folder, content)
    assert job.problem is None
    names = DECLARATIONS[job.operator].positions
    return dict(zip(names, job.values(Tensors(torch.device("cpu"))), strict=True))


def test_a_result_repeats_its_case_and_fills_in_the_metrics(tmp_path):
    (result,) = run_here(tmp_path, EXAMPLE)
    document = json.loads(result.write(tmp_path).read_text())
    assert all(document[name] == EXAMPLE[name] for name in ("run_id", "testcase", "config"))
    assert (document["result_code"], "error_msg" in document) == (0, False)
    assert document["environment"]["backend.torch"] == torch.__version__
    assert document["implementation_index"] in [s["index"] for s in document["details"]["slots"]]
    ms = document["metrics"][0]["value"]
    assert [(metric["value"], metric["unit"]) for metric in document["metrics"]] == [
        (ms, "ms"),
        ("PASS", ""),
        (pytest.approx(64 * 64 / (ms * 1e9)), "TFLOPS"),
        (pytest.approx(3 * 64 * 64 * 2 / (ms * 1e6)), "GB/s"),
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("content", CASES, ids=lambda content: content["config"]["operator"])
def test_every_operator_runs_from_a_case(tmp_path, content, device):
    (result,) = run_here(tmp_path, {"config": content["config"] | {"device": device}})
    assert (result.message, result.slot.accuracy) == (None, "PASS")
    assert result.slot.latency_ms > 0


@pytest.mark.parametrize(
    ("shape", "trans_b", "strides"), [([8, 16], False, (1, 16)), ([16, 8], True, (8, 1))]
)
def test_a_linear_weight_is_k_by_n_unless_transposed(tmp_path, shape, trans_b, strides):
    content = case("linear", [4, 8], shape, attributes={"trans_b": trans_b, "has_bias": "true"})
    _, weight, bias, out = arguments_of(tmp_path, content).values()
    assert (weight.shape, weight.stride()) == ((16, 8), strides)
    assert (bias.shape, out.shape) == ((16,), (4, 16))


def test_gemm_accumulates_into_its_output_with_no_beta_by_default(tmp_path):
    arguments = arguments_of(tmp_path, case("gemm", [4, 8], [8, 16]))
    assert (arguments["c"] is arguments["y"], arguments["beta"]) == (True, 0)


@pytest.mark.parametrize(
    ("content", "flops", "moved"),
    [
        (case("add", [4, 8], [8]), 32, 4 * (32 + 8 + 32)),
        (case("gemm", [4, 8], [8, 16]), 1024, 4 * (32 + 128 + 64)),
        (case("gemm", [4, 8], [8, 16], attributes={"beta": 1}), 1024, 4 * (32 + 128 + 2 * 64)),
        (case("embedding", tensor([2], "int64"), [1000, 8]), 0, 2 * 8 + 2 * 4 * 16),
        (
            case(
                "flash_attn_with_kvcache",
                [1, 1, 4, 8],
                *[[1, 99, 2, 8]] * 2,
                attributes={"cache_seqlens": 10},
            ),
            4 * 10 * 32,
            4 * (2 * 32 + 2 * 10 * 16),
        ),
    ],
)
def test_rates_count_only_the_work_that_is_needed(tmp_path, content, flops, moved):
    (result,) = run_here(tmp_path, content)
    assert (result.details.flops, result.details.bytes) == (flops, moved)


TEXT = json.dumps(EXAMPLE, indent=2)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.upper().encode(),
        f"[{TEXT}]".encode(),
        *(TEXT.replace("float16", name).encode() for name in ("fp16", "torch.float16", "Half")),
        *(TEXT.replace("64", size).encode() for size in ('"64"', "64.0", '" 64 "')),
        TEXT.replace("100", '"1e2"').replace("0.001", '"0.001"').replace("1.0", '"1"').encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (job,) = jobs_in(tmp_path, content)
    assert (job.problem, job.iterations, job.tolerance) == (None, 100, (0.001, 0.001))
    assert job.label.lower() == "add-1: add fp16 64x64 64x64"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xfe\xfd", "not Unicode"),
        (b"[" * 100_000, "nests more than"),
        (b'{"config": 1, "Config": 2}', "`Config` is given twice"),
        ([], "holds no case"),
        ([7], "must be an object"),
        ({"config": {"inputs": []}}, "`config.operator` is missing"),
        ({"config": {"operator": "add"}}, "`config.inputs` is missing"),
        (case("addition", [2], [2]), "`config.operator` must be one of relu"),
        (case("add", [2]), "`config.inputs` lacks `other`"),
        (case("relu", [2], [2]), "`config.inputs[1]` is a tensor too many"),
        (case("add", [2], [-2]), "`config.inputs[1].shape[0]` must be a whole number"),
        (case("add", [2], [2.5]), "`config.inputs[1].shape[0]` must be a whole number"),
        (case("add", [2], [3]), "broadcast"),
        (case("relu", tensor([2], "fp12")), "`config.inputs[0].dtype` must be a dtype"),
        (case("relu", tensor([2], strides=[1, 1])), "`config.inputs[0].strides` must be as long"),
        (case("relu", tensor([2], stride=[1])), "did you mean `strides`"),
        (case("relu", [2], outputs=[tensor([3])]), "shape"),
        (case("relu", [2], outputs=[tensor([2], strides=[0])]), "overlap"),
        (case("relu", [2], attributes={"gamma": 1}), "`config.attributes.gamma` is not a param"),
        (case("add", [2], [2], attributes={"alpha": "a"}), "`config.attributes.alpha` must be"),
        (case("cast", [2]), "`config.outputs[0].dtype` is missing"),
        (case("relu", [2], measured_iterations=0), "`config.measured_iterations` must be"),
        (case("relu", [2], tolerance={"atol": -1}), "`config.tolerance.atol` must be"),
        (case("relu", [2]) | {"metrics": [{"name": "joules"}]}, "`metrics[0].name` must be"),
        (case("relu", [10**6, 10**6]), "more than cpu has free"),
        (case("relu", [10**18, 10**18]), "too large for any memory"),
        (case("relu", tensor([2], strides=[10**13])), "more than cpu has free"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_case_names_its_file_and_field(tmp_path, content, message):
    (result,) = run_here(tmp_path, content)
    assert result.document()["result_code"] == 1, result.message
    assert result.message.startswith(str(tmp_path / "cases.json"))
    assert message in result.message


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"device": "abacus"}, "no device `abacus`"),
        ({"device": "Ascend"}, "`import torch_npu` raised"),
        ({"device": "mlu:0"}, "`import torch_mlu` raised"),
        ({"implementation_index": 22}, "22"),
        ({"implementation_index": 21}, "declines the call: too short"),
    ],
)
def test_what_is_missing_is_unavailable(tmp_path, install, config, message):
    install("acme", Implementation("add", 21, lambda *_: 1 / 0, declines=lambda call: "too short"))
    missing, plain = run_here(tmp_path, [case("add", [2], [2], **config), case("add", [2], [2])])
    assert (missing.code, plain.code) == (3, 0)
    assert message in missing.message


def test_a_torch_plugin_is_imported_only_for_a_case_that_needs_it(tmp_path, monkeypatch):
    (tmp_path / "torch_mlu.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    run_here(tmp_path, case("relu", [2]))
    assert "torch_mlu" not in sys.modules
    run_here(tmp_path, case("relu", [2], device="cambricon"))
    assert sys.modules.pop("torch_mlu")


@pytest.mark.parametrize(
    ("run", "tolerance", "code"),
    [
        (lambda a, b, alpha, out: out.copy_(a + b + 0.01), None, 2),
        (lambda a, b, alpha, out: out.copy_(a + b + 0.01), {"atol": 0.001}, 2),
        (lambda a, b, alpha, out: out.copy_(a + b + 0.01), {"atol": 0.1}, 0),
        (lambda a, b, alpha, out: None, {"atol": 0.1}, 2),
        (lambda a, b, alpha, out: 1 / 0, None, 2),
    ],
)
def test_every_slot_is_held_to_the_tolerance(tmp_path, install, run, tolerance, code):
    install("acme", Implementation("add", 21, run))
    (result,) = run_here(tmp_path, case("add", [9], [9], tolerance=tolerance))
    latency, accuracy, *_ = result.metric_values()
    assert (result.code, accuracy, latency is None) == (code, "FAIL" if code else "PASS", code > 0)
    assert code == 0 or "slot 21 (`acme`)" in result.message


def test_a_slot_runs_as_often_as_the_case_says(tmp_path, install):
    calls = []
    install("acme", Implementation("add", 21, lambda *values: calls.append(plain_add(*values))))
    counts = {"warmup_iterations": 4, "measured_iterations": 30}
    run_here(tmp_path, case("add", [2], [2], implementation_index=21, **counts))
    assert len(calls) == 1 + 4 + 30  # The first is checked.
