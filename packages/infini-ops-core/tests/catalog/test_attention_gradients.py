"""The gradients of both FlashAttention forms, held to a softmax for each sequence in fp64."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from support import DEVICES, GPU, pinned
from support.gradients import exact

pytestmark = pytest.mark.usefixtures("untuned")


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def attention(q, k, v, causal=False, window_size=(-1, -1), sinks=None, softmax_scale=None):
    """Of one sequence."""
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (torch.inf if size < 0 else size for size in window_size)
    powers = scores.exp() * ((ahead >= -left) & (ahead <= (0 if causal else right)))
    total = powers.sum(2) + (0 if sinks is None else sinks.exp()[:, None])
    return torch.einsum("hqk,khd->qhd", powers / total.clamp(min=1e-30)[..., None], v)


def packed(q, k, v, q_lengths, k_lengths, **options):
    parts = [t[: sum(n)].split(n) for t, n in ((q, q_lengths), (k, k_lengths), (v, k_lengths))]
    return torch.cat([attention(*part, **options) for part in zip(*parts, strict=True)])


def assert_alike(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.cpu() - theirs).norm() <= 2 * max(torch.finfo(ours.dtype).eps, 1e-6) * (
            theirs.norm()
        )


def heads(device, dtype, *shapes):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


SLOTS = [
    pytest.param("cpu", torch.float32, 8, id="cpu"),
    pytest.param("cuda", torch.float32, 8, id="cuda-torch", marks=GPU),
    pytest.param("cuda", torch.bfloat16, 3, id="cuda-flash", marks=GPU),
    pytest.param("cuda", torch.float16, 3, id="cuda-flash-fp16", marks=GPU),
]
CUDNN = pytest.param("cuda", torch.bfloat16, 2, id="cuda-cudnn", marks=GPU)


@pytest.fixture
def backward_in(monkeypatch):
    """Pins the slot of the backward pass, and counts its calls."""
    backward, calls = ops.flash_attn_backward, []

    def pin(slot):
        def call(*args, **keywords):
            calls.append(slot)
            return backward(*args, **keywords, config=pinned(slot))

        monkeypatch.setattr(ops, "flash_attn_backward", call)

    yield pin
    assert calls


@pytest.mark.parametrize(("device", "dtype", "slot"), SLOTS)
@pytest.mark.parametrize(
    "options", [{"causal": True}, {}, {"window_size": (20, 3), "softmax_scale": -0.1}], ids=str
)
def test_packed_sequences_with_padding_and_blind_queries(backward_in, device, dtype, slot, options):
    backward_in(slot)
    q_lengths, k_lengths = [5, 150, 0, 3, 70], [1, 150, 9, 0, 200]
    leaves = heads(device, dtype, (230, 4, 64), (362, 2, 64), (362, 2, 64))
    grad, wide = torch.randn(230, 4, 64).to(dtype), exact(*leaves)
    grad[-2:] = torch.nan
    for leaf in leaves:
        leaf.data[-2:] = torch.nan
    bounds = offsets(q_lengths, device), offsets(k_lengths, device)
    result = ops.flash_attn_varlen_func(
        *leaves, *bounds, max_seqlen_q=150, max_seqlen_k=200, **options
    )
    found = torch.autograd.grad(result, leaves, grad.to(device))
    expected = packed(*wide, q_lengths, k_lengths, **options)
    assert_alike(found, torch.autograd.grad(expected, wide, grad[:-2].double()))
    assert not any(tensor[-2:].any() for tensor in found)
    assert not found[0][155:158].any()
    assert not (options.get("causal") and found[0][:4].any())


@pytest.mark.parametrize(("device", "dtype", "slot"), [*SLOTS, CUDNN])
@pytest.mark.parametrize(("causal", "keys", "depth"), [(True, 200, 128), (False, 77, 64)])
def test_a_dense_batch_with_sinks(backward_in, device, dtype, slot, causal, keys, depth):
    backward_in(slot)
    shapes = (2, 4, 200, depth), (3, 2, keys, depth), (3, 2, keys, depth), (4,)
    leaves = heads(device, dtype, *shapes)
    grad, wide = torch.randn(2, 200, 4, depth).to(dtype), exact(*leaves)
    ours, theirs = ([t.transpose(1, 2) for t in side[:3]] for side in (leaves, wide))
    result = ops.flash_attn_with_kvcache(*ours, causal=causal, sinks=leaves[3])
    rows = [attention(*row, causal, sinks=wide[3]) for row in zip(*theirs, strict=False)]
    wanted = torch.autograd.grad(torch.stack(rows), wide, grad.double())
    assert_alike(torch.autograd.grad(result, leaves, grad.to(device)), wanted)


@pytest.mark.parametrize("uses", [(0,), (1,), (0, 1)])
def test_gradcheck_of_every_option(uses):
    leaves = heads("cpu", torch.float64, (5, 2, 3), (6, 1, 3), (6, 1, 4), (2,))
    options = {"softcap": 1.5, "alibi_slopes": torch.rand(2), "window_size": (2, 0)}
    options |= {"max_seqlen_q": 3, "max_seqlen_k": 4, "return_attn_probs": True}

    def function(q, k, v, sinks):
        bounds = offsets([3, 2]), offsets([2, 4])
        results = ops.flash_attn_varlen_func(q, k, v, *bounds, sinks=sinks, **options)
        return tuple(results[index].double() for index in uses)

    # The log-sum-exp is fp32.
    assert torch.autograd.gradcheck(function, leaves, eps=1e-3, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_global", [False, True])
def test_a_deterministic_backward_pass_gives_the_same_bits(device, is_global):
    length = 64 if device == "cpu" else 1024
    leaves = heads(device, torch.bfloat16, (length, 8, 64), (length, 2, 64), (length, 2, 64))
    bounds = [offsets([length], device)] * 2
    lengths = {"max_seqlen_q": length, "max_seqlen_k": length}
    result = ops.flash_attn_varlen_func(*leaves, *bounds, **lengths, deterministic=True)
    grad = torch.randn_like(result)
    torch.use_deterministic_algorithms(is_global)
    try:
        first, *others = (torch.autograd.grad(result, leaves, grad, True) for _ in range(20))
    finally:
        torch.use_deterministic_algorithms(False)
    for other in others:
        assert_close(other, first, rtol=0, atol=0)


def test_a_paged_or_growing_cache_is_refused_and_left_alone():
    (q,), cache = heads("cpu", torch.float32, (1, 1, 1, 8)), torch.zeros(1, 4, 1, 8)
    with pytest.raises(NotImplementedError, match="not differentiable with `k`"):
        ops.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=0)
    with pytest.raises(NotImplementedError, match="not differentiable with `block_table`"):
        ops.flash_attn_with_kvcache(q, cache, cache, block_table=torch.zeros(1, 1).int())
    assert not cache.any()
    assert ops.flash_attn_with_kvcache(q, cache, cache).requires_grad
    with pytest.raises(NotImplementedError, match="not differentiable with `cache_seqlens`"):
        ops.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=2)


def test_a_repeated_call_does_not_work_out_its_gradients_again(monkeypatch):
    q, k, v = heads("cpu", torch.float32, *[(1, 4, 1, 8)] * 3)
    first = torch.autograd.grad(ops.flash_attn_with_kvcache(q, k, v).sum(), q)
    monkeypatch.setattr("infini.ops._dispatch.autograd.Recipe.__init__", None)
    assert_close(torch.autograd.grad(ops.flash_attn_with_kvcache(q, k, v).sum(), q), first)
