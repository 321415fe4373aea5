"""Sinks, fp8 and latent caches, trees and merging, held to values that are known."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._backends.triton import attention as triton_attention
from infini.ops.plugin import Implementation
from support import GPU_TARGETS, TRITON_TARGETS, UNSANITIZED_TARGETS, capture, pinned
from support.attention_problems import KVCACHE, VARLEN
from support.layouts import aligned_layout
from support.transformer_oracles import run_and_check, run_guarded

E4M3, INF = torch.float8_e4m3fn, math.inf
decoding = pytest.mark.parametrize("name", [KVCACHE])


def on(target, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=target.device)


@decoding
@pytest.mark.parametrize("kind", ["fp8", "auto"])
def test_an_fp8_cache_is_read_as_it_was_written(target, name, kind):
    q, k, v = target.randn(3, 12, 2, 64, dtype=torch.bfloat16)
    scales = [on(target, [scale], torch.float32) for scale in (0.25, 0.5)]
    caches = q.new_zeros(2, 3, 4, 2, 64).to(E4M3 if kind == "fp8" else q.dtype)
    ops.reshape_and_cache_flash(k, v, on(target, range(12)), *scales, kind, *caches)
    if kind == "fp8":
        k, v = (c.flatten(0, 1).float() * scale for c, scale in zip(caches, scales, strict=True))
    heads = (tensor.cpu().double().transpose(0, 1) for tensor in (q, k, v))
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(
        0, 1
    )

    options = {"k_descale": scales[0], "v_descale": scales[1], "causal": True}
    offsets, table = on(target, [0, 12]), on(target, [[0, 1, 2]])
    for actual in (
        target.call(
            VARLEN, q, *caches.flatten(1, 2), offsets, offsets, None, None, 12, 12, **options
        ),
        target.call(VARLEN, q, *caches, offsets, offsets, None, table, 12, 12, **options),
        target.call(name, q[None, -1:], *caches, block_table=table, **options)[0],
    ):
        assert_close(actual.cpu().double(), wanted[-len(actual) :], rtol=8e-3, atol=8e-3)


@pytest.mark.parametrize("name", ["reshape_and_cache_flash"])
@pytest.mark.parametrize(("kind", "fp8"), [("fp8", E4M3), ("fp8_e5m2", torch.float8_e5m2)])
@pytest.mark.parametrize("target", [*TRITON_TARGETS, GPU_TARGETS[1]])
def test_every_fp8_rounding(target, name, kind, fp8):
    codes = torch.arange(256, dtype=torch.uint8).view(fp8).float().sort().values
    ties = ((codes + codes.roll(1)) / 2).nan_to_num(3e38)
    rows = torch.stack([codes, ties, ties.nextafter(codes), ties.nextafter(codes.roll(1))])
    rows, one = rows[None].to(target.device), on(target, [1], torch.float32)
    caches = torch.zeros(2, 1, 1, 4, 256, dtype=torch.uint8, device=target.device)
    target.call(name, rows, rows, on(target, [0]), one, one, kind, *caches)
    wanted = rows.cpu().clamp(-torch.finfo(fp8).max, torch.finfo(fp8).max).to(fp8).float()
    assert_close(caches[1, 0].cpu().view(fp8).float(), wanted, rtol=0, atol=0, equal_nan=True)


@decoding
@pytest.mark.parametrize("fp8", [E4M3, torch.float8_e5m2], ids=str)
def test_every_fp8_value_is_read(target, name, fp8):
    v = torch.arange(256, dtype=torch.uint8, device=target.device).view(fp8).view(2, 1, 1, 128)
    q = torch.zeros_like(v, dtype=torch.float16)
    actual = target.call(name, q, q.to(fp8), v)
    assert_close(actual, v.half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["merge_attn_states"])
def test_merging_takes_natural_logs_and_either_infinity(target, name):
    a = on(target, [[[1] * 8], [[torch.nan] * 8], [[torch.nan] * 8], [[5] * 8]], torch.float32)
    b = on(target, [[[0] * 8], [[torch.nan] * 8], [[2] * 8], [[torch.nan] * 8]], torch.float32)
    a_lse, b_lse = on(target, [[[3, INF, INF, -900]], [[1, -INF, 900, -INF]]], torch.float32)
    out, lse = target.call(name, a, a_lse, b, b_lse, out=a)
    assert out[:, 0, 0].tolist() == pytest.approx([0.880797, 0, 2, 5])
    assert lse[0].tolist() == pytest.approx([3.126928, INF, 900, -900])


@pytest.mark.parametrize("name", ["merge_attn_states"])
def test_merged_halves_are_the_whole(target, name):
    q, k, v = target.randn(3, 9, 2, 64)
    queries, sinks = on(target, [0, 9]), target.randn(2)

    def attend(keys, **options):
        count = len(k[keys])
        given = q, k[keys], v[keys], queries, on(target, [0, count]), None, None, 9, count
        return ops.flash_attn_varlen_func(*given, return_attn_probs=True, **options)[:2]

    merged = target.call(name, *attend(slice(4), sinks=sinks), *attend(slice(4, None)))
    assert_close(merged, attend(slice(None), sinks=sinks))


@decoding
def test_latent_attention_is_the_expanded_one(target, name):
    scale = (1 + 0.1 * 0.707 * math.log(40)) ** 2 / math.sqrt(192)
    assert scale == pytest.approx(0.1147, abs=5e-5)
    q, latents, rotated = torch.randn(4, 192), torch.randn(21, 512), torch.randn(21, 64)
    up_k, up_v = torch.randn(2, 4, 128, 512) / 512**0.5
    scores = (q[:, None, :128] @ up_k @ latents.T)[:, 0] + q[:, 128:] @ rotated.T
    weights, wanted_lse = (scores * scale).softmax(1), (scores * scale).logsumexp(1)
    wanted = (up_v @ (weights @ latents)[..., None])[..., 0]

    def half(tensor):
        return tensor.to(target.device, torch.float16)

    cache = half(torch.full((3, 16, 576), torch.nan))
    slots = on(target, [*range(32, 48), *range(5)])
    target.call("concat_and_cache_mla", half(latents), half(rotated), cache, slots)
    absorbed = half(torch.cat([(q[:, None, :128] @ up_k)[:, 0], q[:, 128:]], 1))[None, None]
    given = {"cache_seqlens": 21, "block_table": on(target, [[2, 0]]), "softmax_scale": scale}
    keys = cache[:, :, None]
    out, lse = target.call(name, absorbed, keys, keys[..., :512], **given, return_softmax_lse=True)
    values = (up_v @ out[0, 0, ..., None].float().cpu())[..., 0]
    assert_close((values, lse[0, :, 0].cpu()), (wanted, wanted_lse), rtol=0, atol=5e-3)

    keys = torch.cat([(latents @ up_k.mT).transpose(0, 1), rotated[:, None].expand(-1, 4, -1)], 2)
    given = map(half, (q[None], keys, (latents @ up_v.mT).transpose(0, 1).contiguous()))
    offsets = on(target, [0, 1]), on(target, [0, 21]), None, None, 1, 21
    out, lse, _ = target.call(VARLEN, *given, *offsets, softmax_scale=scale, return_attn_probs=True)
    assert_close((out[0].float().cpu(), lse[:, 0].cpu()), (wanted, wanted_lse), rtol=0, atol=5e-3)


@decoding
@pytest.mark.parametrize(
    ("splits", "softcap", "dtype"), [(1, 0, torch.float32), (8, 2, torch.bfloat16)]
)
def test_a_sink_counts_once_and_is_neither_scaled_nor_capped(target, name, splits, softcap, dtype):
    ones = torch.ones(2, 4096, 1, 64, dtype=torch.float16, device=target.device)
    sinks, options = on(target, [math.log(4096)], dtype), {"softcap": softcap, "num_splits": splits}
    options |= {"cache_seqlens": on(target, [4096, 0]), "return_softmax_lse": True}
    out, lse = target.call(name, 0 * ones[:, :1], ones, ones, sinks=sinks, **options)
    share = 4096 / (4096 + math.exp(sinks.item()))  # 0.5, but for the sink's own rounding.
    assert out[:, 0, 0].unique(dim=1).tolist() == [[pytest.approx(share, abs=5e-4)], [0]]
    assert lse.flatten().tolist() == pytest.approx([math.log(4096 / share), sinks.item()])


@decoding
def test_each_branch_of_a_tree_is_its_own_sequence(target, name):
    q, k, v = target.randn(3, 1, 20, 2, 64, dtype=torch.float16)
    paths = [[0], [0, 1], [0, 2], [0, 1, 3]]
    tree = on(target, [[node in path for node in range(4)] for path in paths], torch.bool)
    actual = target.call(name, q[:, 16:], k, v, tree_mask=tree)
    for node, path in enumerate(paths):
        seen = [*range(16), *(16 + ancestor for ancestor in path)]
        alone = ops.flash_attn_with_kvcache(q[:, 16 + node, None], k[:, seen], v[:, seen])
        assert_close(actual[:, node], alone[:, 0], rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("name", [VARLEN, KVCACHE])
@pytest.mark.parametrize("target", TRITON_TARGETS)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (300, 0)}], ids=str)
def test_keys_that_are_split_among_programs(target, name, options, monkeypatch):
    counts, join = [], triton_attention.merge.joining
    monkeypatch.setattr(triton_attention, "_KEYS_WORTH_A_SPLIT", 128)
    monkeypatch.setattr(
        triton_attention.merge, "joining", lambda *a: counts.append(a[1]) or join(*a)
    )
    q = target.randn(2, 20 if options else 1, 2, 16, dtype=torch.float16)
    k, v = target.randn(2, 2, 500, 1, 16, dtype=q.dtype)
    k[0, 3:], v[0, 3:] = torch.nan, torch.nan
    given, lengths = options | {"sinks": target.randn(2)}, on(target, [3, 470])
    if name == KVCACHE:
        given |= {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": lengths}
        given |= {"k": q[:, :2, :1], "v": q[:, :2, 1:], "return_softmax_lse": True}
    else:
        given |= {"q": q.flatten(0, 1), "k": k, "v": v, "block_table": on(target, [[0], [1]])}
        given |= {"cu_seqlens_q": on(target, [0, 1, 2]) * q.shape[1], "cu_seqlens_k": None}
        given |= {"seqused_k": lengths, "max_seqlen_q": 20, "max_seqlen_k": 470}
    run_guarded(target.call, name, given, lambda t: aligned_layout(t, random.Random(0)))
    assert set(counts) == {4}


@decoding
@pytest.mark.parametrize("target", UNSANITIZED_TARGETS)
def test_a_graph_that_was_captured_on_dummy_lengths(target, name):
    q, (k, v) = target.randn(4, 1, 8, 128).half(), target.randn(2, 4, 3000, 2, 128).half()
    given = {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": on(target, [1] * 4)}
    graph = torch.cuda.CUDAGraph()
    target.call(name, **given)
    with capture(graph):
        out = target.call(name, **given)
    for lengths in ([3000, 0, 5, 700], [2, 2, 2999, 1]):
        given["cache_seqlens"].copy_(on(target, lengths))
        run_and_check(lambda *_, **__: graph.replay() or out, name, given)


@pytest.mark.parametrize(
    ("change", "addition"),
    [
        (lambda k: {"v_cache": k[..., :4]}, "another head size for values"),
        (lambda k: {"k_cache": k.to(E4M3), "v_cache": k.to(E4M3)}, "fp8 keys"),
        (lambda k: {"sinks": torch.zeros(1)}, "`sinks`"),
    ],
)
def test_a_kernel_for_the_released_parameters_gets_no_later_call(install, change, addition):
    install("old", Implementation(KVCACHE, 21, lambda *arguments: arguments[-2].fill_(7)))
    k = torch.ones(1, 1, 1, 8)
    given = {"q": k, "k_cache": k, "v_cache": k, "config": pinned(21)}
    assert (ops.flash_attn_with_kvcache(**given) == 7).all()
    with pytest.raises(NotImplementedError, match=f"version 1, and {addition} came with 2"):
        ops.flash_attn_with_kvcache(**given | change(k))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"cu_seqlens_k": None},
            ValueError,
            "`cu_seqlens_k`, or both `seqused_k` and `block_table`",
        ),
        ({"seqused_k": torch.tensor([2, -1])}, ValueError, "`seqused_k` must be from 0"),
        ({"seqused_k": torch.tensor([2, 4])}, IndexError, "`seqused_k` points outside `k`"),
        ({"sinks": torch.zeros(2)}, ValueError, r"`sinks` must have shape \[1\]"),
        ({"k_descale": torch.ones(3, 1)}, ValueError, "`k_descale`"),
        ({"k": torch.ones(5, 1, 4).to(E4M3)}, TypeError, "`v` has dtype torch.float32, but `k`"),
        ({"v": torch.ones(4, 1, 4)}, ValueError, r"`v` must have shape \[5, 1, Dv\]"),
    ],
)
@pytest.mark.parametrize("slot", [0, 8])
def test_bad_options_are_named(slot, change, error, message):
    x, offsets = torch.ones(5, 1, 4), torch.tensor([0, 2, 5])
    given = {"q": x, "k": x, "v": x, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    with pytest.raises(error, match=message):
        ops.flash_attn_varlen_func(
            **given | change, max_seqlen_q=9, max_seqlen_k=9, config=pinned(slot)
        )
