"""Slot 1 at the edges of the vendor's limits."""

import pytest
import torch
from ascend_stand_in import fused_operators
from ascend_stand_in.calling import moved, pinned

import infini.ops as ops
from support import mismatch

TOLERANCE = 2 * torch.finfo(torch.float16).eps
GENERATOR = torch.Generator().manual_seed(0)


def half(*shape):
    return torch.randn(shape, generator=GENERATOR).half()


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def rotary(positions, **changes):
    tensors = {"query": half(len(positions), 128), "key": half(len(positions), 64)}
    options = {"cos_sin_cache": half(6, 32), "head_size": 64, "is_neox": False}
    return "rotary_embedding", {"positions": integers(*positions), **tensors, **options} | changes


def cache_write(slots, **changes):
    rows = {"key": half(5, 2, 8), "value": half(5, 2, 8), "slot_mapping": integers(*slots)}
    caches = {"key_cache": half(2, 4, 2, 8), "value_cache": half(2, 4, 2, 8)}
    options = {"k_scale": None, "v_scale": None, "kv_cache_dtype": "auto"}
    return "reshape_and_cache_flash", rows | caches | options | changes


def dense(heads=4, depth=16, **changes):
    tensors = {name: half(1, heads, 3, depth) for name in ("query", "key", "value")}
    return "scaled_dot_product_attention", tensors | changes


def packed(q_offsets, k_offsets, **changes):
    tensors = {"q": half(6, 4, 16), "k": half(8, 2, 16), "v": half(8, 2, 16)}
    offsets = {"cu_seqlens_q": integers(*q_offsets), "cu_seqlens_k": integers(*k_offsets)}
    bounds = {"max_seqlen_q": 6, "max_seqlen_k": 8}
    return "flash_attn_varlen_func", tensors | offsets | bounds | changes


def cached(lengths, table=((2, 0), (1, -1)), queries=1, new=0, size=128, depth=16, **changes):
    tensors = {name: half(3, size, 2, depth) for name in ("k_cache", "v_cache")}
    tensors |= {name: half(2, new, 2, depth) for name in ("k", "v") if new}
    tensors |= {"q": half(2, queries, 4, depth), "cache_seqlens": integers(*lengths)}
    return "flash_attn_with_kvcache", tensors | {
        "block_table": table and integers(*table)
    } | changes


SCATTER, FUSION, INFER = (
    "npu_scatter_pa_kv_cache",
    "npu_fusion_attention",
    "npu_fused_infer_attention_score",
)
# Each call, and the fused operators that it runs. With none, slot 8 takes it.
CASES = {
    "positions_outside": (rotary([5, 6, -1, 0]), ["npu_mrope"]),
    "no_key": (rotary([1, 2], key=None, is_neox=True), ["npu_mrope"]),
    "slots_outside": (cache_write([7, -1, 8, 0]), [SCATTER]),
    "no_slot_inside": (cache_write([-1, 99]), []),
    "packed": (packed([0, 2, 6], [0, 3, 8], causal=True), [FUSION]),
    "packed_without_keys": (packed([0, 2, 6], [0, 0, 8]), []),
    "packed_with_blind_queries": (packed([0, 4, 6], [0, 3, 8], causal=True), []),
    "packed_with_spare_keys": (packed([0, 2, 6], [0, 3, 7]), []),
    "decode": (
        cached(
            [130, 7],
        ),
        [INFER],
    ),
    "decode_small_blocks": (cached([20, 7], size=16, new=1), [SCATTER, INFER]),
    "append_across_blocks": (cached([126, 0], queries=4, new=4, causal=True), [SCATTER, INFER]),
    "append_to_dense": (cached([5, 0], None, new=1, size=9), [SCATTER, INFER]),
    "empty_sequence": (cached([130, 0]), []),
    "blind_queries": (cached([130, 2], queries=4, causal=True), []),
    "block_outside": (cached([130, 129], new=1), []),
    "past_capacity": (cached([9, 3], None, new=1, size=9), []),
    "shared_blocks": (cached([130, 130], ((2, 0), (2, 1))), []),
}


def outcome(name, keywords, index):
    """The result, and every argument afterwards."""
    keywords = moved(keywords)
    result = getattr(ops, name)(**keywords, **pinned(index))
    return [value.cpu() for value in (result, *keywords.values()) if torch.is_tensor(value)]


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_slot_8(case):
    """Not with the CPU, which raises for an index that other devices pass over."""
    (name, keywords), expected = CASES[case]
    with fused_operators.calls() as calls:
        ours = outcome(name, keywords, 1)
    assert [called for called, *_ in calls] == expected
    for got, wanted in zip(ours, outcome(name, keywords, 8), strict=True):
        assert mismatch(got, wanted, TOLERANCE) is None


@pytest.mark.parametrize("scale", [-0.3, 0])
def test_a_scale_that_is_not_positive(scale):
    name, keywords = dense(scale=scale, is_causal=True)
    assert (
        mismatch(outcome(name, keywords, 1)[0], getattr(ops, name)(**keywords), TOLERANCE) is None
    )


def test_torch_npu_accepts_our_arguments_as_far_as_aclnn():
    with fused_operators.calls() as calls:
        for (name, keywords), _ in CASES.values():
            outcome(name, keywords, 1)
        outcome(*dense(is_causal=True), 1)
        ops.silu_and_mul(half(2, 8).npu(), **pinned(1))
    assert len({name for name, *_ in calls}) == 5
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
    for name, arguments, keywords in calls:
        with pytest.raises(RuntimeError, match=r"aclnn\w+ .*not in libopapi.so"):
            fused_operators.real_kernels[name].call_boxed(keys, *arguments, **keywords)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (rotary([0], cos_sin_cache=half(6, 16)), "multiples of 32"),
        (rotary([0], cos_sin_cache=half(6, 32).float()), "dtype of `query`"),
        (rotary([0], inverse=True), "`inverse`"),
        (dense(heads=257), "256 heads"),
        (dense(depth=769), "size 768"),
        (dense(dropout_p=0.5), "`dropout_p`"),
        (packed([0] * 1001 + [6], [0] * 1001 + [8]), "1000 sequences"),
        (packed([0, 6], [0, 8], window_size=(2, 0)), "`window_size`"),
        (cached([1, 1], depth=24), "multiple of 16"),
        (cached([1, 1], depth=528), "size 512"),
        (cached([1, 1], size=24), "multiple of 16, up to 512"),
        (cached([2, 2], size=16, queries=2), "multiple of 128"),
        (cached([1, 1], q=half(2, 1, 130, 16)), "groups of at most 64"),
    ],
)
def test_calls_past_a_limit_are_declined(call, reason):
    with pytest.raises(NotImplementedError, match=reason):
        outcome(*call, 1)


def test_operators_that_read_the_device_stay_out_of_graphs(monkeypatch):
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
    for call in (cache_write([0]), dense(), packed([0, 6], [0, 8]), cached([1, 1])):
        with pytest.raises(NotImplementedError, match="graph capture"):
            outcome(*call, 1)
