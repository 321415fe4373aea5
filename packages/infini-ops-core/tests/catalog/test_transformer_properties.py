"""The row and index operators on random shapes, strides and offsets, and on huge tensors."""

import random

import pytest
import torch

from support import FLOATS, UNSANITIZED_TARGETS, Target
from support.layouts import aligned_layout, random_layout
from support.oracles import assert_right
from support.transformer_oracles import expected, run_guarded

ROW_OPERATORS = (
    *("relu", "sigmoid", "silu", "gelu", "swiglu", "add_rms_norm", "fused_add_rms_norm"),
    *("softmax", "scaled_softmax", "causal_softmax", "argmax"),
)
INDEXED = ("embedding", "rotary_embedding", "reshape_and_cache_flash")


def row_problem(name, x):
    other, weight = x.flip(-1), x[(0,) * (x.dim() - 1)].clone()
    return {"input": x} | {
        "swiglu": {"gate": other},
        "add_rms_norm": {"residual": other, "weight": weight},
        "fused_add_rms_norm": {"residual": other, "weight": weight, "epsilon": 1e-5},
        "scaled_softmax": {"scale": -1.5},
        "argmax": {"dim": -1},
    }.get(name, {})


def indexed_problem(name, target, rng, dtype):
    tokens, heads, depth = rng.choice([1, 7, 70]), rng.randint(1, 5), rng.choice([2, 12, 64, 128])
    order = torch.randperm(90, device=target.device)[:tokens].to(
        rng.choice([torch.int32, torch.int64])
    )

    def make(*shape):
        return target.randn(*shape, dtype=dtype)

    if name == "embedding":
        return {"input": order, "weight": make(90, heads * depth)}
    if name == "rotary_embedding":
        turned = rng.choice([depth, 2 * -(-depth // 4)])
        return {
            "positions": order,
            "query": make(tokens, 2 * heads * depth),
            "key": make(tokens, heads, depth),
            "cos_sin_cache": make(90, turned).to(rng.choice([dtype, torch.float32])),
            "head_size": depth,
            "is_neox": rng.random() < 0.5,
            "rope_dim_offset": rng.choice([0, depth - turned]),
        }
    value_depth = rng.choice([depth, 8])
    return {
        "key": make(tokens + 1, heads, depth),
        "value": make(tokens, heads, value_depth),
        "slot_mapping": order - 5,
        "k_scale": None,
        "v_scale": None,
        "kv_cache_dtype": "auto",
        "key_cache": make(15, 6, heads, depth),
        "value_cache": make(15, 6, heads, value_depth),
    }


@pytest.mark.parametrize("name", [*ROW_OPERATORS, *INDEXED])
def test_random_problems(target, name):
    rng = random.Random(name)
    widths = [1, 8, 577, 1000, 4096, 20000, 50257, 131072, 300000]
    for width in widths[: 4 if target.device == "cpu" else None]:
        dtype, layout = rng.choice(FLOATS), rng.choice([aligned_layout, random_layout])
        if name in INDEXED:
            keywords = indexed_problem(name, target, rng, dtype)
        else:
            rows = rng.choice(
                [(1,), (2, 3), (3, 90) if width < 2000 and target.device != "cpu" else (2,)]
            )
            keywords = row_problem(name, 2 * target.randn(*rows, width, dtype=dtype))
        run_guarded(target.call, name, keywords, lambda t, lay=layout: lay(t, rng))


HUGE = (2**23 + 16, 256)


def huge():
    return torch.randn(HUGE, dtype=torch.bfloat16, device="cuda")


@pytest.mark.whole_gpu
@pytest.mark.parametrize("target", UNSANITIZED_TARGETS)
@pytest.mark.parametrize("name", ROW_OPERATORS)
def test_rows_past_2_to_the_31_elements(target, name):
    keywords = row_problem(name, huge().view(-1, 16, 256))
    tail = {k: v[-2:] if getattr(v, "ndim", 0) == 3 else v for k, v in keywords.items()}
    key, wanted = next(iter(expected(name, tail).items()))
    result = target.call(name, **keywords)
    result = keywords.get(key, result[0] if isinstance(result, tuple) else result)[-2:]
    if name == "argmax":
        assert torch.equal(result.cpu(), wanted)
    else:
        assert_right(name, result, wanted)


@pytest.mark.whole_gpu
@pytest.mark.parametrize("target", UNSANITIZED_TARGETS)
def test_indices_past_2_to_the_31_elements(target):
    x, reference = huge(), Target("cuda")
    last = torch.arange(len(x) - 32, len(x), dtype=torch.int32, device="cuda")
    tail, cache = x[-32:].clone(), x.view(-1, 16, 2, 128)
    assert torch.equal(target.call("embedding", last, x), tail)
    sample = "top_k_top_p_sampling_from_logits"
    assert torch.equal(
        target.call(sample, x, 5, 0.9, last, seed=1), reference.call(sample, tail, 5, 0.9, seed=1)
    )

    q, blocks = tail.view(1, 32, 2, 128), last[None, ::16] // 16
    offsets = last.new_tensor([0, 32])
    wanted = expected("flash_attn_with_kvcache", {"q": q, "k_cache": q, "v_cache": q})
    for result in (
        target.call("flash_attn_with_kvcache", q, cache, cache, block_table=blocks),
        target.call(
            "flash_attn_varlen_func", q[0], cache, cache, offsets, offsets, None, blocks, 32, 32
        )[None],
    ):
        assert_right("attention", result, wanted["out"], wanted.slack)

    rows = -tail.view(32, 2, 128)
    halves = [part[..., :64] for part in (rows, rows, cache, cache[..., 64:])]
    target.call("reshape_and_cache_flash", *halves[:2], last, None, None, "auto", *halves[2:])
    assert torch.equal(x[-32:].view(32, 2, 2, 64), halves[0][:, :, None].expand(32, 2, 2, 64))

    if target.maker != "torch":  # Its fp32 copies would take most of the GPU.
        turned, quarter_turn = x[-32:].clone(), x.new_tensor([[0] * 128 + [1] * 128])
        target.call("rotary_embedding", last.new_zeros(len(x)), x, None, quarter_turn, 256, True)
        assert torch.equal(x[-32:], torch.cat([-turned[:, 128:], turned[:, :128]], 1))
