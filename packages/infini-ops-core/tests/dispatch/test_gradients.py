"""Autograd through the allocating forms."""

import gc
import weakref

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from support import BASIC, DEVICES, FLOATS, PRODUCTS, float_samples, pinned
from support.oracles import ORACLES, map_tensors

pytestmark = pytest.mark.usefixtures("untuned")
SDPA = "scaled_dot_product_attention"
DIFFERENTIABLE = (
    *BASIC,
    *("relu", "sigmoid", "silu", "gelu", "swiglu", "add_rms_norm"),
    *("softmax", "scaled_softmax", "causal_softmax", SDPA),
    *("layer_norm", "gelu_and_mul", "rms_norm_gated", "grouped_mm", "grouped_outer"),
    "fused_experts",
    *(name for name, declaration in DECLARATIONS.items() if declaration.differentiates_reference),
)
OF_INTEGERS = ("moe_align_block_size", "get_cutlass_moe_mm_data")
OF_INTEGERS += ("gptq_marlin_repack", "awq_marlin_repack")
# These have a gradient in some of their forms, and tests of their own.
IN_PART = ("dequantized_linear", "embedding", "fused_rotary", "rotary_embedding")
IN_PART += ("flash_attn_varlen_func", "flash_attn_with_kvcache", "fused_add_rms_norm")


def samples(name, dtype, device="cpu"):
    """All in one dtype: fp32 among them would be too coarse for finite differences."""
    for keywords in float_samples(
        DECLARATIONS[name], lambda *shape: torch.randn(shape, dtype=dtype)
    ):
        if "out" not in keywords:
            keywords = map_tensors(
                lambda t: t.to(device, t.dtype if is_discrete(t) else dtype), keywords
            )
            yield keywords | ({"dtype": dtype} if "dtype" in keywords else {})


def is_discrete(tensor):
    return not (tensor.is_floating_point() or tensor.is_complex())


def as_function(operator, keywords):
    """Of the tensors that can have a gradient, and those as leaves."""
    leaves = []
    map_tensors(lambda t: is_discrete(t) or leaves.append(t.detach().requires_grad_()), keywords)

    def function(*tensors):
        rest = iter(tensors)
        return operator(**map_tensors(lambda t: t if is_discrete(t) else next(rest), keywords))

    return function, leaves


def check_gradients(name, keywords, second=True):
    function, leaves = as_function(getattr(ops, name), keywords)
    if sum(leaf.numel() for leaf in leaves) > 20_000:
        return
    fast = sum(leaf.numel() for leaf in leaves) > 60
    assert gradcheck(function, leaves, fast_mode=fast)
    if second and all(leaf.numel() for leaf in leaves):
        assert gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(name, device):
    for keywords in samples(name, torch.float64, device):
        # Torch's fused attention has no second derivative, and `fill`'s first is constant.
        check_gradients(name, keywords, second=name not in (SDPA, "fill"))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "sigmoid", *PRODUCTS])
def test_complex_gradcheck(name):
    for keywords in samples(name, torch.complex128):
        if "rounding_mode" not in keywords:
            scales = {key: 0.5 - 2j for key in ("alpha", "beta") if key in keywords}
            check_gradients(name, keywords | scales, second=False)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [4, 6])
def test_rotary_and_embedding_gradcheck(interleaved, width):
    q, k, angles = torch.randn(3, 2, 3, 2, 6, dtype=torch.float64)
    cos, sin = angles[..., :width].unbind(2)
    leaves, ids = (q.requires_grad_(), k.requires_grad_()), torch.tensor([2, 0, 2])
    for function in (
        lambda q, k: ops.fused_rotary(q, k, cos, sin, interleaved),
        lambda q, k: ops.embedding(ids, (q * k)[0, :, 0]),
    ):
        assert gradcheck(function, leaves, fast_mode=True)
        assert gradgradcheck(function, leaves, fast_mode=True)


def test_plain_tensors_are_recorded_without_torchs_dispatcher(monkeypatch):
    monkeypatch.setattr(type(ops.rms_norm), "_divert", None)
    x = torch.randn(3, 4, requires_grad=True)
    with torch.autocast("cpu"):
        result = ops.linear(ops.rms_norm(x, x[0], implementation_index=8), x)
    assert (result.dtype, torch.autograd.grad(result.sum(), x)[0].shape) == (torch.bfloat16, (3, 4))


def test_layer_norm_over_one_dimension_takes_no_views_of_its_gradients():
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4,), (4,))]
    grads = torch.autograd.grad(ops.layer_norm(*leaves), leaves, torch.randn(3, 4))
    assert [grad._is_view() for grad in grads] == [False] * 3


def test_real_inputs_of_complex_results():
    real, z = torch.randn(3, dtype=torch.float64), torch.randn(3, dtype=torch.complex128)
    check_gradients("mul", {"input": real, "other": z})
    check_gradients("div", {"input": real, "other": 1 + 2j})
    check_gradients("cat", {"tensors": [z, real]})
    check_gradients("cast", {"input": real, "dtype": z.dtype})


def test_vector_weights_and_transposed_batches():
    def randn(*shape):
        return torch.randn(shape, dtype=torch.float64)

    check_gradients("linear", {"input": randn(2, 3, 4), "weight": randn(4)})
    check_gradients("linear", {"input": randn(4), "weight": randn(2, 3, 4)})
    check_gradients("gemm", {"a": randn(2, 4, 3), "b": randn(4, 2), "trans_a": True})
    check_gradients("gemm", {"a": randn(3, 4), "b": randn(2, 2, 4), "trans_b": True})


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_slot_gives_the_gradients_of_a_layer(target, dtype):
    if (target.device, dtype) == ("cpu", torch.float16) and torch.__version__ < "2.2":
        pytest.skip("this torch has no fp16 product on the CPU")

    def layer(call, x, weight, up):
        hidden = call("silu_and_mul", input=call("linear", input=x, weight=up))
        return call("rms_norm", input=call("add", input=hidden, other=x), weight=weight)

    shapes = ((5, 64), (64,), (128, 64))
    leaves = [(target.randn(*shape, dtype=dtype) / 4).requires_grad_() for shape in shapes]
    wide = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    grad = target.randn(5, 64, dtype=dtype)
    layer(target.call, *leaves).backward(grad)
    layer(lambda name, **keywords: ORACLES[name](**keywords), *wide).backward(grad.cpu().double())
    for leaf, exact in zip(leaves, wide, strict=True):
        assert leaf.grad.dtype is dtype
        error = (leaf.grad.cpu() - exact.grad).norm() / exact.grad.norm()
        assert error < 4 * torch.finfo(dtype).eps  # Half a unit for each rounding on the way.


@pytest.mark.parametrize(
    "name", sorted({*DECLARATIONS} - {*DIFFERENTIABLE, *OF_INTEGERS, *IN_PART})
)
def test_the_rest_refuse(name):
    keywords = next(float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape)))
    with pytest.raises(NotImplementedError, match=f"`{name}` is not differentiable, but"):
        getattr(ops, name)(
            **map_tensors(lambda t: t.requires_grad_(t.is_floating_point()), keywords)
        )


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_any_one_input_may_need_it(name):
    *_, keywords = samples(name, torch.float64)
    function, leaves = as_function(getattr(ops, name), keywords)

    def gradients(inputs):
        outputs = function(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        loss = sum(output.sin().sum() for output in outputs)
        return torch.autograd.grad(loss, [tensor for tensor in inputs if tensor.requires_grad])

    for leaf, wanted in zip(leaves, gradients(leaves), strict=True):
        assert_close(gradients([t if t is leaf else t.detach() for t in leaves])[0], wanted)


def test_only_what_a_gradient_reads_is_kept():
    leaf = torch.randn(4, 4, requires_grad=True)
    for function in (ops.add, ops.mul, ops.linear, lambda a, b: ops.cat([a, b])):
        hidden = leaf * 2
        result, alive = function(hidden, torch.ones(4, 4)), weakref.ref(hidden)
        del hidden
        assert alive() is None
        assert result.requires_grad


def test_a_result_does_not_keep_itself_alive():
    gc.disable()
    try:
        alive = weakref.ref(ops.softmax(torch.randn(4, requires_grad=True)))
        assert alive() is None
    finally:
        gc.enable()


def test_changing_a_kept_tensor_fails_backward():
    factor = torch.randn(4)
    result = ops.mul(torch.randn(4, requires_grad=True), factor)
    ops.add(factor, 1, out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_an_integer_result_has_no_gradient():
    assert not ops.cast(torch.ones(2, requires_grad=True), dtype=torch.int32).requires_grad


def test_hidden_columns_pass_no_gradient():
    x = torch.randn(4, 3, requires_grad=True)
    kept = torch.ones(4, 3, dtype=torch.bool).tril(-1)
    ops.causal_softmax(x).log()[kept].sum().backward()
    assert x.grad.isfinite().all()
    assert not x.grad[~kept].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [(), (1, 2)])
def test_attention_corners(device, batch):
    def operands(queries=3):
        sizes = {"query": queries, "key": 4, "value": 4}
        return {n: torch.randn(*batch, s, 2, device=device).double() for n, s in sizes.items()}

    blind = torch.ones(*batch, 3, 4, dtype=torch.bool, device=device).tril(-1)
    for keywords in (
        operands() | {"attn_mask": blind},
        operands() | {"is_causal": True, "scale": -1},
        operands(queries=0),
    ):
        function, leaves = as_function(ops.scaled_dot_product_attention, keywords)
        assert_close(function(*leaves), ops.scaled_dot_product_attention(**keywords))
        check_gradients(SDPA, keywords, second=False)


def test_dropout_has_one_mask_both_ways():
    query, value = torch.randn(1, 1, 8, 8), torch.eye(8)[None, None].requires_grad_()
    weights = ops.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    weights.sum().backward()
    assert (weights == 0).any()
    assert_close(value.grad[..., 0], weights.sum(-2))


def test_attention_with_a_gradient_is_checked_and_runs_in_slot_8():
    x = torch.randn(1, 1, 4, 8, requires_grad=True)
    assert ops.scaled_dot_product_attention(x, x, x, config=pinned(8)).requires_grad
    with pytest.raises(NotImplementedError, match="only slot 8"):
        ops.scaled_dot_product_attention(x, x, x, config=pinned(0))
    with pytest.raises(ops.InfiniOpsError, match="`key` must have shape"):
        ops.scaled_dot_product_attention(x, x[..., :4], x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap", [torch.vmap, lambda f: lambda x: checkpoint(f, x, use_reentrant=False)]
)
def test_under_vmap_and_checkpointing(wrap):
    x = torch.randn(3, 4, requires_grad=True)
    wrap(lambda rows: ops.mul(ops.sigmoid(rows), rows))(x).sum().backward()
    assert_close(x.grad, torch.autograd.grad(torch.nn.functional.silu(x).sum(), x)[0])
