"""The three attentions, on random problems and at their edges."""

import math
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import infini.ops as ops
from infini.ops._catalog.attention import dense, ragged
from infini.ops._registry.operators import DECLARATIONS
from support import FLOATS, GPU_TARGETS, TARGETS, TRITON_TARGETS, Target, float_samples
from support.attention_problems import KVCACHE, LARGE, VARLEN, Choices, random_problem
from support.layouts import Guarded, aligned_layout, random_layout
from support.oracles import map_tensors
from support.transformer_oracles import run_and_check, run_guarded


@pytest.mark.parametrize("name", [VARLEN, KVCACHE])
@pytest.mark.parametrize("target", TRITON_TARGETS)
@pytest.mark.parametrize("seed", range(4))
def test_random_problems_in_triton(target, name, seed):
    rng = random.Random(f"{name}{seed}")
    for _ in range(4):
        keywords = random_problem(name, target, rng, Choices())
        if keywords["q"].numel():
            run_and_check(
                target.call, name, map_tensors(lambda t: random_layout(t, rng).tensor, keywords)
            )


@pytest.mark.parametrize("name", [VARLEN, KVCACHE])
@pytest.mark.parametrize("target", GPU_TARGETS[1:])
@pytest.mark.parametrize("seed", range(8))
def test_large_random_problems(target, name, seed):
    rng = random.Random(f"{name}{seed}")
    for _ in range(5 if target.maker == "vendor" else 1):
        keywords = random_problem(name, target, rng, LARGE)
        if keywords["q"].numel():
            run_guarded(target.call, name, keywords, lambda t: aligned_layout(t, rng))


@pytest.mark.parametrize("name", [VARLEN, KVCACHE])
@pytest.mark.parametrize("target", GPU_TARGETS[1:])
def test_nonsense_lengths_and_blocks_stay_inside(target, name):
    rng, nonsense = random.Random(name), [-(2**31), -5, 0, 70, 999, 2**31 - 1]
    q, k, v = target.randn(3, 4, 40, 2, 64, dtype=torch.float16)

    def integers(*shape):
        values = rng.choices([*nonsense, 1, 2, 3], k=math.prod(shape))
        return torch.tensor(values, dtype=torch.int32, device=target.device).view(shape)

    for queries in [1, 40] * 10:
        table, out = integers(4, 3), Guarded(torch.zeros_like(q[:, :queries]))
        caches = Guarded(k), Guarded(v)
        operands = [cache.tensor for cache in caches]
        if name == VARLEN:
            packed = q[:, :queries].flatten(0, 1), *operands, integers(5), integers(5)
            target.call(name, *packed, None, table, 40, 40, out=out.tensor.flatten(0, 1))
        else:
            given = {"cache_seqlens": integers(4), "block_table": table, "out": out.tensor}
            target.call(name, q[:, :queries], *operands, k[:, :2], v[:, :2], **given)
        assert out.tensor.isfinite().all()
        for guarded in (out, *caches):
            guarded.assert_guards_intact()


@pytest.mark.parametrize("name", [VARLEN, KVCACHE])
@pytest.mark.parametrize("target", [TARGETS[0], GPU_TARGETS[0]])
@pytest.mark.parametrize("how", ["plain", "padded", "padded in pieces"])
def test_random_problems(target, name, how, request, monkeypatch):
    if how != "plain":
        request.getfixturevalue("unreadable")
    if how == "padded in pieces":
        monkeypatch.setattr(ragged, "MAX_SCORES", 100)
    rng = random.Random(name + how)
    for _ in range(50):
        keywords = random_problem(name, target, rng, Choices())
        run_and_check(
            target.call, name, map_tensors(lambda t: random_layout(t, rng).tensor, keywords)
        )


@pytest.mark.parametrize("name", [VARLEN, KVCACHE])
@pytest.mark.parametrize("target", [*TARGETS[:3], GPU_TARGETS[0], GPU_TARGETS[2]])
def test_random_problems_with_later_options(target, name):
    rng = random.Random(name)
    for _ in range(8 if target.maker == "triton" else 100):
        keywords = random_problem(name, target, rng, Choices(widths=(1, 8, 32, 64)))
        layout = random_layout if target.maker != "cpu" else aligned_layout
        with target.unless_declined():
            run_guarded(target.call, name, keywords, lambda t, lay=layout: lay(t, rng))


@pytest.mark.parametrize("name", [VARLEN, KVCACHE])
def test_later_options_where_lengths_cannot_be_read(unreadable, name):
    rng, target = random.Random(name), Target("cpu")
    for _ in range(50):
        run_and_check(target.call, name, random_problem(name, target, rng, Choices(widths=(1, 64))))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_prefill_on_torchs_kernel_for_the_cpu(dtype):
    rng, target = random.Random(0), Target("cpu")
    for _ in range(40):
        choices = Choices((dtype,), queries=(1, 5, 17), widths=(8, 64))
        plain = {"alibi_slopes": None, "softcap": 0, "sinks": None, "return_attn_probs": False}
        keywords = random_problem(VARLEN, target, rng, choices) | plain
        with torch.profiler.profile() as profile:
            result = run_and_check(target.call, VARLEN, keywords)
        names = {event.name for event in profile.events()}
        assert "aten::scaled_dot_product_attention" in names or not result["out"].any()


@pytest.mark.parametrize("name", ["scaled_dot_product_attention"])
@pytest.mark.parametrize("scale", [-0.1, 0])
def test_a_scale_that_is_not_positive(target, name, scale):
    operands = zip(("query", "key", "value"), target.randn(3, 1, 2, 150, 64).half(), strict=True)
    run_and_check(target.call, name, dict(operands, scale=scale, is_causal=True))


@pytest.mark.parametrize("name", [KVCACHE])
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("size", [59000, -59000])
def test_huge_scores_do_not_overflow(target, name, queries, size):
    if target.maker == "cpu" and queries > 16:
        pytest.skip("the CPU's kernel takes few queries")
    v = target.randn(1, 200, 1, 64).half()
    q, k = v.new_zeros(1, queries, 1, 64), torch.full_like(v, 61000)
    q[..., 0] = size  # One term, so that the scores are equal in any order of summing.
    run_and_check(target.call, name, {"q": q, "k_cache": k, "v_cache": v, "softmax_scale": 0.11})


@pytest.mark.parametrize("name", [KVCACHE])
def test_blocks_behind_the_window_are_not_read(target, name):
    q, caches = target.randn(1, 1, 2, 64).half(), target.randn(2, 3, 4, 2, 64).half()
    caches[:, 0] = torch.nan
    keywords = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "cache_seqlens": 14}
    table = torch.tensor([[-5, 0, 1, 2]], device=target.device)
    result = run_and_check(
        target.call, name, keywords | {"block_table": table, "window_size": (5, 0)}
    )
    assert result["out"].isfinite().all()


@pytest.mark.parametrize("name", [KVCACHE])
def test_no_keys_give_zeros_and_no_queries_still_append(target, name):
    q, empty = target.randn(2, 1, 2, 64).half(), target.randn(2, 0, 2, 64).half()
    out, lse = target.call(name, q, empty, empty, return_softmax_lse=True)
    assert (out.unique().tolist(), lse.unique().tolist()) == ([0], [torch.inf])
    k_cache, v_cache = q.new_zeros(2, 2, 1, 2, 64)
    for none in (empty, q[:, :, :0]):
        result = ops.flash_attn_with_kvcache(none, k_cache.zero_(), v_cache, q, q, cache_seqlens=0)
        assert result.numel() == 0
        assert torch.equal(k_cache, q)


@pytest.mark.parametrize(
    "change",
    [
        {"cache_seqlens": 8},
        {"cache_seqlens": torch.tensor([0, -1])},
        {"cache_batch_idx": torch.tensor([0, 2])},
        {"block_table": torch.tensor([[0], [7]])},
        {"block_table": torch.tensor([[7, 0], [1, 1]]), "cache_seqlens": 9},
        {"rotary_cos": torch.ones(2, 2), "rotary_sin": torch.ones(2, 2)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_append_outside_the_cache_raises_first_or_stays_inside(change, request):
    buffer, new = torch.zeros(4, 2, 8, 1, 4), torch.ones(2, 1, 1, 4)
    keywords = {"q": new, "k_cache": buffer[1], "v_cache": buffer[2], "k": new, "v": new}
    keywords |= {"cache_seqlens": 3} | change
    with pytest.raises(IndexError, match="`cache_seqlens`"):
        ops.flash_attn_with_kvcache(**keywords)
    assert not buffer.any()
    request.getfixturevalue("unreadable")
    assert ops.flash_attn_with_kvcache(**keywords).isfinite().all()
    assert not buffer[::3].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"max_seqlen_q": 1}, ValueError, "`max_seqlen_q`"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 2])}, ValueError, "`cu_seqlens_k` must rise"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 6])}, IndexError, "outside `k`"),
        ({"cu_seqlens_q": torch.tensor([0, 3, 6])}, IndexError, "outside `q`"),
        ({"dropout_p": 0.1}, NotImplementedError, "`dropout_p`"),
    ],
)
def test_lengths_that_do_not_fit_are_named(change, error, message):
    x, offsets = torch.ones(5, 1, 4), torch.tensor([0, 2, 5])
    keywords = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 3}
    ops.flash_attn_varlen_func(x, x, x, **keywords, max_seqlen_k=3)
    with pytest.raises(error, match=message):
        ops.flash_attn_varlen_func(x, x, x, **keywords | change, max_seqlen_k=3)


def test_the_three_agree_with_torch_on_one_problem():
    q, k, v = torch.randn(3, 2, 9, 4, 16)
    wanted = scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
    offsets, packed = torch.tensor([0, 9, 18]), [t.flatten(0, 1) for t in (q, k, v)]
    for result in (
        ops.flash_attn_with_kvcache(q, k, v, causal=True),
        ops.flash_attn_varlen_func(*packed, offsets, offsets, None, None, 9, 9, causal=True),
    ):
        torch.testing.assert_close(result.reshape(q.shape).transpose(1, 2), wanted)


def test_dense_attention_in_pieces(monkeypatch):
    monkeypatch.setattr(dense, "MAX_SCORES", 5)
    monkeypatch.setattr(dense, "_HAS_FULL_ATTENTION", False)
    name = "scaled_dot_product_attention"
    for keywords in float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape)):
        run_and_check(lambda name, **given: getattr(ops, name)(**given), name, keywords)


@pytest.mark.parametrize("batch", [(), (1, 1)])
def test_dropout_drops_and_is_never_tuned(batch):
    query, key, before = torch.zeros(*batch, 4000, 8), torch.ones(*batch, 1, 8), ops.tuning.stats()
    result = ops.scaled_dot_product_attention(query, key, key, dropout_p=0.5)
    assert result.unique().tolist() == [0, 2]
    assert result.mean() == pytest.approx(1, abs=0.07)
    assert ops.tuning.stats() == before
    assert (ops.scaled_dot_product_attention(query, key, key) == 1).all()
