"""Slot 1's routing, grouped and quantised products, and latent attention."""

import pytest
import torch
from ascend_stand_in import fused_operators
from vendor_cases import assert_as_on_the_cpu, outcome, placed

import infini.ops as ops

ROUTER, GROUPED = "npu_moe_gating_top_k", "npu_grouped_matmul"
INFER = "npu_fused_infer_attention_score"
# With none, slot 8 takes the call.
CALLED = {
    "softmax_of_padding": [ROUTER],
    "sigmoid_of_padding": [ROUTER],
    "bias_only_selects": [ROUTER],
    "negative_groups": [ROUTER],
    "routes_without_experts": ["npu_moe_init_routing_v2", GROUPED, "npu_swiglu", GROUPED],
    "rows_past_the_groups": [GROUPED],
    "int8_factors": ["npu_quant_matmul"],
    "int8_groups": ["npu_weight_quant_batchmatmul"],
    "latent_decode": [INFER],
    "latent_drafts": [INFER],
    "latent_blind_queries": [],
    "latents_apart": [],
    "latent_prefill": ["npu_fusion_attention"],
    "empty_parts": ["npu_attention_update"],
}


@pytest.mark.parametrize("case", CALLED)
def test_the_vendors_operators_run_and_agree_with_the_cpu(case):
    with fused_operators.calls() as calls:
        results = outcome(case, "npu", 1)
    assert [name for name, *_ in calls] == CALLED[case]
    assert_as_on_the_cpu(case, results)
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
    for name, arguments, keywords in calls:  # torch_npu's own checks pass, until it asks for CANN.
        with pytest.raises(RuntimeError, match=r"not in libopapi|upgrade CANN|(?i:CANN) version"):
            fused_operators.real_kernels[name].call_boxed(keys, *arguments, **keywords)


def test_the_tuner_times_the_vendors_latent_attention():
    """It would time slot 8 twice if its values were no view of its keys."""
    operator, given = placed("latent_decode", "npu")
    with fused_operators.calls() as calls:
        assert set(ops.explain(operator, **given).timings) == {1, 8}
    assert len(calls) > 1


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        ("softmax_of_padding", {"gating_output": torch.ones(1, 2049)}, "2048 in all"),
        ("negative_groups", {"num_expert_group": 4}, "over 2 experts"),
        ("negative_groups", {"scoring_func": 0}, "only their sigmoid"),
        ("routes_without_experts", {"activation": "gelu"}, "plain SwiGLU"),
        ("int8_factors", {"bias": None, "out_dtype": torch.float32}, "float16 or bfloat16"),
        ("int8_groups", {"group_size": 72}, "multiple of 32"),
        ("int8_groups", {"scales": torch.ones(32, 2)}, "float16 `scales`"),
        ("latent_decode", {"q": torch.ones(2, 1, 16, 576).half()}, "32, 64 or 128 heads"),
        ("latent_drafts", {"causal": False}, "16 causal ones"),
        ("latent_decode", {"sinks": torch.ones(32)}, "`sinks`"),
    ],
)
def test_calls_past_a_limit_are_declined(case, changes, reason):
    with pytest.raises(NotImplementedError, match=reason):
        outcome(case, "npu", 1, **changes)
