"""Each backward operator in every slot, and the calls whose gradients they are."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import infini.ops as ops
from support import DEVICES, FLOATS
from support.gradients import assert_all_near, assert_near, exact

each_dtype = pytest.mark.parametrize("dtype", FLOATS)
GATES = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
}


def named(name):
    return pytest.mark.parametrize("name", [name])


@named("rms_norm_backward")
@each_dtype
@pytest.mark.parametrize("shape", [(3, 700, 8), (5, 1000)])
def test_the_rms_norms(target, name, dtype, shape):
    grad, x = target.randn(2, *shape, dtype=dtype)
    weight = target.randn(shape[-1], dtype=dtype)
    wide, factors = exact(x, weight)
    y = wide / (wide.square().mean(-1, keepdim=True) + 0.1).sqrt() * (1 + factors)
    found = target.call(name, grad, x, weight, 0.1, 1.0, residual_grad=grad)
    assert_all_near(found, y + wide, (wide, factors), grad)


@named("layer_norm_backward")
@each_dtype
def test_the_layer_norms(target, name, dtype):
    (grad, x), affine = target.randn(2, 90, 200, dtype=dtype), target.randn(2, 200, dtype=dtype)
    wide = exact(x + 3, *affine)
    y = functional.layer_norm(wide[0], (200,), *wide[1:], 0.1)
    assert_all_near(target.call(name, grad, x + 3, *affine, 0.1), y, wide, grad)


@named("gated_activation_backward")
@each_dtype
@pytest.mark.parametrize("activation", GATES)
def test_the_gates(target, name, dtype, activation):
    x, gate = (3 * target.randn(5, 2600, dtype=dtype)).chunk(2, 1)
    grad, wide = target.randn(1300, dtype=dtype).expand(5, -1), exact(x, gate)
    found = target.call(name, grad, x, gate, activation)
    assert_all_near(found, wide[0] * GATES[activation](wide[1]), wide, grad)


@named("softmax_backward")
@pytest.mark.parametrize(("shape", "dim"), [((3, 20000), 1), ((4, 33, 5), 1), ((), 0)])
def test_the_softmaxs(target, name, shape, dim):
    grad, x = target.randn(2, *shape)
    wide = exact(x)
    y = (wide[0] * -0.5).softmax(dim)
    found = target.call(name, grad, y.detach().to(grad), dim, -0.5)
    assert_all_near(found, y, wide, grad)


@named("embedding_backward")
@each_dtype
def test_a_frequent_token_is_summed_in_fp32(target, name, dtype):
    indices = torch.tensor([[5, 2, 9, 5] * 150] * 2, device=target.device).T
    grad = target.randn(600, 2, 40, dtype=dtype) + 1
    wide = exact(torch.zeros(11, 40))
    found = target.call(name, grad, indices, 11, 9)
    assert_all_near(found, functional.embedding(indices.cpu(), wide[0], 9), wide, grad)
    assert found.any(1).nonzero().flatten().tolist() == [2, 5]


@named("grouped_outer")
@each_dtype
def test_an_expert_that_loses_its_tokens_gets_zeros(target, name, dtype):
    a, b = target.randn(10, 24, dtype=dtype), target.randn(10, 40, dtype=dtype)
    a[8:], out = torch.nan, target.randn(3, 24, 40, dtype=dtype)
    for ends in ([3, 5, 8], [3, 3, 8]):
        target.call(name, a, b, torch.tensor(ends, device=target.device), out)
        for product, start, end in zip(out, [0, *ends], ends, strict=False):
            assert_near(product, a[start:end].cpu().double().T @ b[start:end].cpu().double())
    assert not out[1].any()


def looped_experts(x, w1, w2, weights, b1, b2, ids):
    both = torch.einsum("tkih,th->tki", w1[ids], x) + b1[ids]
    gate, up = both.chunk(2, -1)
    results = torch.einsum("tkhi,tki->tkh", w2[ids], functional.silu(gate) * up) + b2[ids]
    return (results * (weights * (ids >= 0))[..., None]).sum(1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_experts(untuned, device, dtype):
    shapes = (40, 32), (4, 48, 32), (4, 32, 24), (40, 2), (4, 48), (4, 32)
    leaves = [(torch.randn(shape) / 3).to(device, dtype).requires_grad_() for shape in shapes]
    ids, grad = (
        torch.tensor([-1, 0, 1, 3])[torch.randint(4, (40, 2))],
        torch.randn(40, 32).to(dtype),
    )
    ids[0], wide = -1, exact(*leaves)
    result = ops.fused_experts(*leaves[:4], ids.to(device), "silu", None, *leaves[4:])
    found = torch.autograd.grad(result, leaves, grad.to(device))
    wanted = torch.autograd.grad(looped_experts(*wide, ids), wide, grad.double())
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.cpu() - theirs).norm() < 3 * torch.finfo(dtype).eps * theirs.norm()
    assert not found[0][0].any()
    assert not any(found[index][2].any() for index in (1, 2, 4, 5))


def angles(width):
    return torch.randn(2, 1, 3, width, dtype=torch.float64)


IDS = torch.tensor([[2, 0, 2], [1, 1, 3]])
CALLS = {
    "rms_norm": (lambda x, w: ops.rms_norm(x, w[0]), "rms_norm_backward"),
    "add_rms_norm": (lambda x, w: sum(ops.add_rms_norm(x, x * 2, w[0])), "rms_norm_backward"),
    "layer_norm": (lambda x, w: ops.layer_norm(x, w[0], w[1]), "layer_norm_backward"),
    "rms_norm_gated": (lambda x, w: ops.rms_norm_gated(x, x, w[0]), "gated_activation_backward"),
    "swiglu": (lambda x, w: ops.swiglu(x, x * w[0]), "gated_activation_backward"),
    "silu_and_mul": (lambda x, w: ops.silu_and_mul(x * w[0]), "gated_activation_backward"),
    "gelu_and_mul": (lambda x, w: ops.gelu_and_mul(x * w[0]), "gated_activation_backward"),
    "causal_softmax": (lambda x, w: ops.causal_softmax(x * w[0]), "softmax_backward"),
    "embedding": (lambda x, w: ops.embedding(IDS, w) * x[:, :, 0], "embedding_backward"),
    "fused_rotary": (lambda x, w: sum(ops.fused_rotary(x, x * w, *angles(4))), "fused_rotary"),
    "attention": (lambda x, w: ops.flash_attn_with_kvcache(x, x, x * w), "flash_attn_backward"),
    "grouped_mm": (
        lambda x, w: ops.grouped_mm(w, x[0].mT, torch.tensor([1, 1, 4])),
        "grouped_outer",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_backward_pass_is_an_operator_and_can_run_again(untuned, name):
    (function, backward), leaves = CALLS[name], exact(torch.randn(2, 3, 4, 8), torch.randn(4, 8))
    saved = []

    def keep(tensor):
        saved.append((tensor, tensor.clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = function(*leaves)
    grad = torch.randn_like(result)
    saved.append((grad, grad.clone()))
    with ops.profile() as profile:
        first, second = (torch.autograd.grad(result, leaves, grad, True) for _ in range(2))
    assert profile.counts[f"infini::{backward}"] == 2
    assert_close(first, second, rtol=0, atol=0)
    assert all(tensor.equal(copy) for tensor, copy in saved)


@pytest.mark.parametrize("name", CALLS)
def test_it_compiles_both_ways(untuned, monkeypatch, name):
    fixed = angles(4)
    monkeypatch.setitem(globals(), "angles", lambda _: fixed)
    function, leaves = CALLS[name][0], exact(torch.randn(2, 3, 4, 8), torch.randn(4, 8))
    sides = torch.compile(function, backend="aot_eager", fullgraph=True), function
    assert_close(*(torch.autograd.grad(side(*leaves).sin().sum(), leaves) for side in sides))


@pytest.mark.parametrize("compiles", [False, True])
def test_the_forms_that_work_in_place(untuned, compiles):
    positions, cache = torch.tensor([2, 0, 1]), torch.randn(3, 4, dtype=torch.float64)

    def layer(x, weight):
        both, residual = x * 1, x.cos()
        ops.fused_add_rms_norm(both, residual, weight, 0.1)
        ops.rotary_embedding(positions, both[:, :12], both[:, 12:], cache, 6, True)
        return both + residual

    leaves = exact(torch.randn(3, 18), torch.randn(18))
    function = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiles else layer
    with torch.no_grad():
        expected = layer(*leaves)
    assert_close(function(*leaves), expected)
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_undefined_grad=False)
    kept = leaves[0].clone()
    with pytest.raises(RuntimeError, match="leaf"):
        ops.rotary_embedding(positions, leaves[0], None, cache, 6, True)
    assert leaves[0].equal(kept)


@pytest.mark.parametrize(
    "options", [{"sparse": True}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}]
)
def test_an_embeddings_options(options):
    leaves = exact(torch.randn(4, 8))
    ours, theirs = (
        torch.autograd.grad(look_up(IDS, *leaves, -1, **options).sin().sum(), leaves)[0]
        for look_up in (ops.embedding, functional.embedding)
    )
    assert ours.is_sparse == theirs.is_sparse
    assert_close(ours.to_dense(), theirs.to_dense())
