"""Calls that a vendor's kernels get wrong unless its backend helps. The kit has the plain ones."""

import math
from pathlib import Path

import torch

import infini.ops as ops
from infini.ops._cases.accuracy import Expected

NAN, INF = math.nan, math.inf


def _half(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def _ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def _codes(*shape):
    return (_half(*shape) * 40).clamp(-128, 127).to(torch.int8)


def _padded_logits():
    logits = _half(6, 8).float()
    logits[1], logits[2], logits[3, 0], logits[4, :2], logits[5, 3] = NAN, -INF, NAN, -INF, INF
    return logits


def _experts():
    w1 = _half(3, 64, 32) / 6
    w1[2] = NAN  # No route has this expert.
    return {
        "hidden_states": _half(3, 32),
        "w1": w1,
        "w2": _half(3, 32, 32) / 6,
        "topk_weights": torch.tensor([[0.5, NAN], [1, 1], [0.25, 2]]),
        "topk_ids": _ints([3, -1], [-1, 1], [0, 3]),
        "expert_map": _ints(1, -1, 2, 0),
        "residual": _half(3, 32),
    }


def _latent_decode(queries, lengths):
    cache = _half(4, 16, 1, 576)
    cache[1] = NAN
    return {
        "q": _half(2, queries, 32, 576),
        "k_cache": cache,
        "v_cache": lambda given: given["k_cache"][..., :512],
        "cache_seqlens": _ints(*lengths),
        "block_table": _ints([3, 0], [2, -1]),
        "softmax_scale": 0.1147,
        "causal": True,
    }


def _latent_prefill():
    tensors = {"q": _half(6, 2, 192), "k": _half(8, 2, 192), "v": _half(8, 2, 128)}
    offsets = {"cu_seqlens_q": _ints(0, 2, 6), "cu_seqlens_k": _ints(0, 3, 8)}
    return tensors | offsets | {"max_seqlen_q": 4, "max_seqlen_k": 5, "causal": True}


def _merged():
    logs, parts = torch.tensor([[[3, INF, -INF]], [[1, 2, INF]]]), _half(2, 3, 1, 64)
    parts[0, 1:] = NAN
    return {"a": parts[0], "a_lse": logs[0], "b": parts[1], "b_lse": logs[1]}


_BEST_TWO = {"topk": 2, "renormalize": True}
_DECODE = "flash_attn_with_kvcache"
CASES = {
    "softmax_of_padding": ("topk_softmax", {"gating_output": _padded_logits(), **_BEST_TWO}),
    "sigmoid_of_padding": ("topk_sigmoid", {"gating_output": _padded_logits(), **_BEST_TWO}),
    "bias_only_selects": (
        "topk_sigmoid",
        {
            "gating_output": torch.tensor([[-18.0, -19, -30, -30]]),
            "e_score_correction_bias": torch.tensor([12.0, 12, 0, 0]),
            **_BEST_TWO,
        },
    ),
    "negative_groups": (
        "grouped_topk",
        {
            "scores": torch.stack([_half(8).float(), torch.full((8,), NAN)]),
            "bias": torch.linspace(-2, -9, 8),
            **{"num_expert_group": 2, "topk_group": 1, "scoring_func": 1},
            **_BEST_TWO,
        },
    ),
    "routes_without_experts": ("fused_experts", _experts()),
    "rows_past_the_groups": (
        "grouped_mm",
        {"mat_a": _half(7, 32), "mat_b": _half(3, 16, 32).mT, "offs": _ints(2, 2, 5)},
    ),
    "int8_factors": (
        "cutlass_scaled_mm",
        {
            **{"a": _codes(3, 64), "b": _codes(32, 64).T, "bias": _half(32)},
            **{"scale_a": torch.tensor(0.02), "scale_b": _half(1, 32).float() / 64},
        },
    ),
    "int8_groups": (
        "dequantized_linear",
        {
            **{"input": _half(2, 3, 128), "codes": _codes(32, 128), "bias": _half(32)},
            **{"scales": _half(32, 2) / 64, "format": "int8", "group_size": 64},
        },
    ),
    "latent_write": (
        "concat_and_cache_mla",
        {
            **{"kv_c": _half(3, 512), "k_pe": _half(3, 64), "kv_cache": _half(2, 16, 576)},
            "slot_mapping": _ints(17, -1, 2),
        },
    ),
    "latent_decode": (_DECODE, _latent_decode(1, (20, 7))),
    "latent_drafts": (_DECODE, _latent_decode(3, (17, 3))),
    "latent_blind_queries": (_DECODE, _latent_decode(3, (2, 0))),
    "latents_apart": (
        _DECODE,
        _latent_decode(1, (20, 7)) | {"v_cache": lambda given: (-given["k_cache"])[..., :512]},
    ),
    "latent_prefill": ("flash_attn_varlen_func", _latent_prefill()),
    "empty_parts": ("merge_attn_states", _merged()),
}


def placed(case, device, **changes):
    """The operator and its arguments. A function among them makes a view on the device."""
    name, given = CASES[case]
    given = given | changes
    given = {k: v.to(device, copy=True) if torch.is_tensor(v) else v for k, v in given.items()}
    return getattr(ops, name), {k: v(given) if callable(v) else v for k, v in given.items()}


def outcome(case, device, index, **changes):
    """The results and then the arguments, on the host."""
    operator, given = placed(case, device, **changes)
    made = operator(**given, config=ops.Config(implementation_index=index, strict=True))
    values = [*(made if isinstance(made, tuple) else [made]), *given.values()]
    return [value.cpu() for value in values if torch.is_tensor(value)]


def assert_as_on_the_cpu(case, results, **changes):
    for got, wanted in zip(results, outcome(case, "cpu", 8, **changes), strict=True):
        assert Expected(wanted, 2 * torch.finfo(torch.float16).eps, False).count_wrong(got) == 0


def documented_operators(column, index):
    """Those that have this slot in docs/slots.md."""
    lines = (Path(__file__).parents[3] / "docs/slots.md").read_text().splitlines()
    headings, _, *rows = [[c.strip() for c in line.split("|")] for line in lines if line[:1] == "|"]
    return {
        row[1].strip("`") for row in rows if str(index) in row[headings.index(column)].split(", ")
    }
