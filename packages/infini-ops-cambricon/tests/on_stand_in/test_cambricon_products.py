"""Slot 1's routing, grouped and quantised products, and latent attention."""

import pytest
import torch
import torch_mlu_ops
from torch_mlu import host_memory
from vendor_cases import assert_as_on_the_cpu, outcome, placed

import infini.ops as ops

SIGMOID, GROUPED, DECODE = "moe_sigmoid_topk", "group_gemm", "single_query_cached_kv_attn"
CALLED = {
    "softmax_of_padding": ["moe_softmax_topk"],
    "sigmoid_of_padding": [SIGMOID],
    "bias_only_selects": [SIGMOID],
    "negative_groups": [SIGMOID],
    "routes_without_experts": [
        *("moe_gen_idx", "moe_expand_input", GROUPED, "active", GROUPED, "moe_combine_result")
    ],
    "rows_past_the_groups": [GROUPED],
    "int8_factors": ["scaled_matmul"],
    "int8_groups": ["scaled_matmul"],
    "latent_write": ["reshape_paged_cache"],
    "latent_decode": [DECODE],
    "latent_drafts": [DECODE],
    "latent_blind_queries": [DECODE],
    "latents_apart": [DECODE],
    "latent_prefill": ["flash_attention"],
}


@pytest.mark.parametrize("case", CALLED)
def test_the_vendors_operators_run_and_agree_with_the_cpu(case):
    torch_mlu_ops.calls.clear()
    results = outcome(case, "mlu", 1)
    assert torch_mlu_ops.calls == CALLED[case]
    assert_as_on_the_cpu(case, results)


@pytest.mark.parametrize("case", CALLED)
def test_nothing_waits_for_the_device(case):
    operator, given = placed(case, "mlu")
    waits = host_memory.waits
    operator(**given, config=ops.Config(implementation_index=1, strict=True))
    assert host_memory.waits == waits


def test_a_latent_cache_is_not_copied(monkeypatch):
    attend, values = getattr(torch_mlu_ops, DECODE), []
    monkeypatch.setattr(torch_mlu_ops, DECODE, lambda *all: values.append(all[2]) or attend(*all))
    outcome("latent_decode", "mlu", 1)
    assert values == [None]


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        ("negative_groups", {"num_expert_group": 8, "topk_group": 2}, "2 experts to a group"),
        ("routes_without_experts", {"limit": 7.0}, "plain SwiGLU"),
        ("rows_past_the_groups", {"mat_b": torch.ones(3, 32, 16).half()}, "must be dense"),
        ("int8_groups", {"group_size": 96}, "whole groups"),
        ("int8_groups", {"zeros": torch.ones(32, 2, dtype=torch.int8)}, "`zeros`"),
        ("latent_decode", {"sinks": torch.ones(32)}, "`sinks`"),
    ],
)
def test_calls_past_a_limit_are_declined(case, changes, reason):
    with pytest.raises(ops.InfiniOpsError, match=f"declines the call: .*{reason}"):
        outcome(case, "mlu", 1, **changes)
