"""The routers and the experts in every slot, held to loops in fp64 and to known values."""

import math
import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import infini.ops as ops
from support import DEVICES, UNSANITIZED_TARGETS, Target, capture
from support.layouts import LAYOUTS

NAN, INF = math.nan, math.inf


def on(target, values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=target.device)


def ints(target, values):
    return on(target, values, torch.int32)


def looped(x, w1, w2, weights, ids, activation="silu", w1_bias=None, w2_bias=None, **_):
    x, w1, w2, weights = (tensor.cpu().double() for tensor in (x, w1, w2, weights))
    out = torch.zeros_like(x)
    for token, choices in enumerate(ids.tolist()):
        for weight, expert in zip(weights[token], choices, strict=True):
            if expert < 0:
                continue
            both = w1[expert] @ x[token] + (0 if w1_bias is None else w1_bias[expert].cpu())
            if activation == "swigluoai":
                gate, up = both[::2].clamp(max=7), both[1::2].clamp(-7, 7)
                inner = (up + 1) * gate * torch.sigmoid(1.702 * gate)
            else:
                inner = getattr(functional, activation)(both.chunk(2)[0]) * both.chunk(2)[1]
            added = 0 if w2_bias is None else w2_bias[expert].cpu()
            out[token] += weight * (w2[expert] @ inner + added)
    return out


def experts_of(target, tokens, count, hidden, inner, k, dtype=torch.bfloat16):
    sizes = ((tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner))
    x, w1, w2 = (target.randn(*shape, dtype=dtype) for shape in sizes)
    favour = torch.rand(tokens, count) * torch.rand(count) ** 2
    ids = favour.argsort(1)[:, -k:].to(target.device, torch.int32)
    return [x * 3 / hidden**0.5, w1, w2, target.randn(tokens, k), ids]


def assert_near(actual, expected):
    errors = (actual.cpu().double() - expected).norm(dim=-1)
    assert (errors <= 1.5 * torch.finfo(actual.dtype).eps * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("name", ["fused_experts"])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.exhaustive_if_interpreted
def test_experts_against_fp64(target, name, seed):
    rng = random.Random(seed)
    count = rng.choice([5, 16, 70])
    tokens = rng.choice([1, 3, 5 * count] if target.maker != "cpu" else [1, 3, count])
    sizes = (tokens, count, 8 * rng.randint(2, 70), 8 * rng.randint(2, 40), rng.randint(1, 4))
    operands = experts_of(target, *sizes, rng.choice([torch.bfloat16, torch.float16]))
    options = {"activation": ("silu", "gelu", "swigluoai")[seed % 3]}
    if seed % 3 == 2:
        biases = (target.randn(*w.shape[:2], dtype=w.dtype) for w in operands[1:3])
        options |= dict(zip(("w1_bias", "w2_bias"), biases, strict=True))
    if seed > 2 and target.maker != "cpu":
        operands[1:3] = (w.mT.contiguous().mT for w in operands[1:3])
    guarded = LAYOUTS["padded"](torch.empty_like(operands[0]))
    actual = target.call(name, *operands, **options, out=guarded.tensor)
    assert_near(actual, looped(*operands, **options))
    guarded.assert_guards_intact()
    assert target.call(name, *operands, **options).equal(actual)


@pytest.mark.parametrize("name", ["fused_experts"])
def test_experts_on_other_ranks_add_nothing(target, name):
    x, w1, w2, *_ = experts_of(target, 2, 2, 16, 8, 2)
    w1[1], w2[1] = NAN, NAN
    weights = on(target, [[0.5, NAN], [NAN, 0]])
    expected = looped(x, w1, w2, weights, ints(target, [[0, -1], [-1, -1]]))
    for ids, mapping in (([[0, -1], [-1, -1]], None), ([[2, 0], [1, -1]], [-1, -1, 0])):
        freed = [x.new_full((size,), NAN) for size in (32, 64, 128, 256, 512)]
        del freed
        mapping = mapping and ints(target, mapping)
        actual = target.call(name, x, w1, w2, weights, ints(target, ids), expert_map=mapping)
        assert_near(actual, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_finite_and_zero_for_an_unused_expert(device):
    target = Target(device)
    x, w1, w2, weights, _ = experts_of(target, 2, 2, 16, 8, 2)
    leaves = [tensor.requires_grad_() for tensor in (x, w1, w2, weights)]
    target.call("fused_experts", *leaves, ints(target, [[0, -1], [-1, -1]])).sum().backward()
    assert all(leaf.grad.isfinite().all() and leaf.grad[0].any() for leaf in leaves)
    assert not any(leaf.grad[1].any() for leaf in leaves)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mapping", [None, [2, -1, 0, 1]])
def test_the_weight_of_a_route_with_no_expert_reaches_no_gradient(device, mapping):
    target = Target(device)
    *factors, weights, _ = experts_of(target, 3, 3, 16, 8, 2, torch.float32)
    ids = ints(target, [[2, -1], [-1, -1], [1, 0]])
    local = ids if mapping is None else ints(target, [*mapping, -1])[ids]
    biases = {"w1_bias": target.randn(3, 16), "w2_bias": target.randn(3, 16)}
    factors.append(weights.where(local >= 0, NAN))
    leaves = [tensor.requires_grad_() for tensor in (*factors, *biases.values())]
    mapped = {"expert_map": mapping and ints(target, mapping)}
    actual = target.call("fused_experts", *factors, ids, **biases, **mapped)
    expected, grad = looped(*factors, local, **biases).to(actual), torch.randn_like(actual)
    both = ((out, *torch.autograd.grad(out, leaves, grad)) for out in (actual, expected))
    assert_close(*both, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["fused_experts"])
@pytest.mark.parametrize(("activation", "expected"), [("silu", -90), ("swigluoai", -42)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_gate_of_10_and_an_up_of_minus_9(target, name, activation, expected, interleaved):
    x, w1 = on(target, [[1] + [0] * 7], torch.float16), torch.zeros(1, 16, 8)
    w1[0, :, 0] = torch.tensor([10, -9] * 8 if interleaved else [10] * 8 + [-9] * 8)
    factors = x, w1.to(x), torch.eye(8)[None].to(x), on(target, [[1]]), ints(target, [[0]])
    actual = target.call(name, *factors, activation, interleaved=interleaved)
    assert actual.tolist() == [[expected] * 8]


@pytest.mark.parametrize("target", UNSANITIZED_TARGETS)
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_graph_follows_the_routing(target, tokens):
    *factors, ids = experts_of(target, tokens, 12, 64, 32, 3)
    static, graph = torch.zeros_like(ids), torch.cuda.CUDAGraph()
    target.call("fused_experts", *factors, static)
    with capture(graph):
        out = target.call("fused_experts", *factors, static)
    static.copy_(ids)
    graph.replay()
    assert_near(out, looped(*factors, ids))


def test_an_id_past_the_experts_raises_on_the_cpu():
    factors = torch.ones(1, 8), torch.ones(2, 8, 8), torch.ones(2, 8, 4), torch.ones(1, 1)
    for slot in (0, 8):
        with pytest.raises(IndexError, match="topk_ids"):
            ops.fused_experts(*factors, torch.tensor([[2]]), implementation_index=slot)


@pytest.mark.parametrize("name", ["grouped_mm"])
def test_grouped_mm_against_fp64(target, name):
    a, b = target.randn(70, 264, dtype=torch.float16), target.randn(4, 264, 72, dtype=torch.float16)
    groups = zip(
        a.cpu().double().split([3, 0, 50, 9, 8]),
        [*b.cpu().double(), torch.zeros(264, 72).double()],
        strict=True,
    )
    expected = torch.cat([rows @ weights for rows, weights in groups])
    assert_near(target.call(name, a, b, ints(target, [3, 3, 53, 62])), expected)


@pytest.mark.parametrize("name", ["topk_softmax", "topk_sigmoid", "grouped_topk"])
def test_rows_of_padding_get_distinct_experts(target, name):
    logits = target.randn(4, 8)
    logits[1], logits[2] = NAN, -INF
    sizes = (None, 1, 1, 2, True, 1, 1) if name == "grouped_topk" else ()
    options = {} if sizes else {"topk": 2, "renormalize": True}
    weights, ids, *_ = target.call(name, logits, *sizes, **options)
    wide = logits[::3].cpu().double()
    best = (wide.softmax(1) if name == "topk_softmax" else wide.sigmoid()).topk(2)
    assert (ids[1:3].tolist(), weights[1:3].tolist()) == ([[0, 1]] * 2, [[0, 0]] * 2)
    assert ids[::3].tolist() == best.indices.tolist()
    assert_close(
        weights[::3].cpu().double(), best.values / best.values.sum(1, True), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("name", ["topk_sigmoid"])
def test_the_bias_only_selects(target, name):
    logits, bias = on(target, [[-18, -19, -30, -30]]), on(target, [12, 12, 0, 0])
    weights, ids, _ = target.call(name, logits, bias, None, True, topk=2)
    assert (ids.tolist(), weights.tolist()) == ([[0, 1]], [pytest.approx([0.731, 0.269], abs=1e-3)])


@pytest.mark.parametrize("name", ["topk_softmax"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32])
def test_the_outputs_set_k_and_the_dtype_of_the_ids(target, name, dtype):
    logits, bias = on(target, [[0, 2, 1, 1], [1, 1, 1, 1]]), on(target, [NAN, -INF, 0, 0])
    outputs = [
        torch.empty(2, 3, dtype=t, device=target.device)
        for t in (torch.float32, dtype, torch.int32)
    ]
    target.call(name, logits, bias, on(target, [0, 1], torch.bool), False, *outputs)
    assert outputs[1].tolist() == [[2, 3, 0], [2**32 - 1 if dtype is torch.uint32 else -1] * 3]
    assert (outputs[0][1].tolist(), outputs[2].tolist()) == ([0.25] * 3, [[0, 2, 4], [1, 3, 5]])


@pytest.mark.parametrize("name", ["grouped_topk"])
def test_a_group_counts_by_its_best_two_and_a_dropped_one_not_at_all(target, name):
    scores = on(target, [[0.9, 0.8, 0.5, 0.4], [0.9, 0, 0.6, 0.5], [INF, 0.1, 0.3, 0.2]])
    weights, ids = target.call(name, scores, on(target, [-1] * 4), 2, 1, 2, False, 2, 0)
    assert ids.tolist() == [[0, 1], [2, 3], [2, 3]]
    assert_close(weights, 2 * scores.gather(1, ids.long()))


@pytest.mark.parametrize("name", ["grouped_topk"])
def test_its_sums_are_rounded_like_the_scores(target, name):
    scores = on(target, [[1, 1, 1, 1]], torch.bfloat16)
    assert target.call(name, scores, on(target, [0, 0, 0, 1e-3]), 2, 1, 1)[1].tolist() == [[0]]


@pytest.mark.parametrize("name", ["moe_align_block_size"])
def test_routes_are_aligned_in_order(target, name):
    ids, mapping = ints(target, [[3, 0], [1, 3], [3, 7], [-1, 2]]), ints(target, [2, -1, 9, 0])
    routes, experts, total = target.call(name, ids, mapping, 4, 2)
    assert routes.tolist() == [0, 3, 4, 8, 1, 8] + [8] * 6
    assert (experts.tolist(), total.tolist()) == ([0, 0, 2, -1, -1, -1], [6])


@pytest.mark.parametrize("name", ["get_cutlass_moe_mm_data"])
def test_cutlass_problems_in_the_short_form(target, name):
    ids = ints(target, [[1, -1], [0, 1]])
    outputs = [ids.new_empty(shape) for shape in (3, (2, 3), (2, 3), 4, 4, 3)]
    target.call(name, ids, 2, 5, 7, *outputs)
    offsets, first, second, tokens, places, scaled = (tensor.tolist() for tensor in outputs)
    assert (offsets, tokens[:3], places, scaled) == (
        [0, 1, 3],
        [1, 0, 1],
        [1, 3, 0, 2],
        [0, 128, 256],
    )
    assert (first, second) == ([[1, 10, 7], [2, 10, 7]], [[1, 7, 5], [2, 7, 5]])
    target.call(name, ids, 2, 5, 7, False, *outputs[:5])
    assert (outputs[1].tolist(), outputs[2].tolist()) == (
        [[5, 1, 7], [5, 2, 7]],
        [[7, 1, 5], [7, 2, 5]],
    )


@pytest.mark.parametrize("name", ["moe_sum"])
def test_the_sum_skips_routes_with_no_expert(target, name):
    input = on(target, [[[1], [NAN], [4]], [[256], [1], [1]]], torch.bfloat16)
    ids, mapping = ints(target, [[0, -1, 1], [0, 0, 0]]), ints(target, [0, -1])
    assert target.call(name, input, ids, mapping).tolist() == [[1], [258]]
    assert target.call(name, input[1:], input.new_empty(1, 1)).tolist() == [[258]]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("topk_softmax", (), "pass `topk`, or outputs"),
        ("grouped_topk", (None, 3, 1, 1), "must divide the 4 experts"),
        ("grouped_topk", (None, 2, 1, 3), "and hold 3 experts"),
        ("grouped_mm", (torch.ones(2, 4, 3), torch.tensor([2, 1])), "`offs` must rise"),
    ],
)
def test_a_bad_call_gets_a_message(name, arguments, message):
    with pytest.raises(ops.InfiniOpsError, match=message):
        getattr(ops, name)(torch.ones(2, 4), *arguments)
