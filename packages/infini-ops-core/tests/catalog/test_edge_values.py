"""Values and settings under which torch's kernels, or the tensor cores, go wrong in silence."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import infini.ops as ops
from infini.ops import _torch_probes
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation
from support import FLOATS, GPU, PRODUCTS, float_samples, oracles, pinned
from support.oracles import assert_right

SPECIAL = [-0.0, 0.0, -1.0, 1.0, -torch.inf, torch.inf, torch.nan, -200.0]
TORCHS = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "silu": torch.nn.functional.silu,
    "copy": torch.clone,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "swiglu": lambda input, gate: input * torch.nn.functional.silu(gate),
}


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", TORCHS)
def test_a_zero_has_torchs_sign(target, name, dtype):
    pairs = torch.tensor(list(itertools.product(SPECIAL, SPECIAL)), device=target.device)
    operands = pairs.to(dtype).T.contiguous()[: 1 if name in list(TORCHS)[:4] else 2]
    ours, theirs = target.call(name, *operands), TORCHS[name](*operands)
    is_zero = theirs == 0
    assert is_zero.any()
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert torch.equal(ours[is_zero].signbit(), theirs[is_zero].signbit())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("batch", [(), (1,), (3,), (2, 2)], ids=str)
def test_a_product_scaled_by_zero_is_still_written(target, batch, dtype):
    ones = torch.ones(*batch, 17, 17, dtype=dtype, device=target.device)
    for c, beta, wanted in [(ones, 2, 2), (ones[..., 0, :].flatten()[:17], 2, 2), (None, 2, 0)]:
        y = torch.full_like(ones, torch.nan)
        assert target.call("gemm", ones, ones, c, 0, beta, y=y).unique().tolist() == [wanted]
    y = ones.clone()
    assert target.call("gemm", ones, ones, y, 0, 2, y=y).unique().tolist() == [2]


def beside_nan(tensor):
    padded = torch.nn.functional.pad(tensor, (1, 40) * tensor.dim(), value=torch.nan)
    return padded[(slice(1, -40),) * tensor.dim()]


class InnerSizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            self.seen.add(args[-1].shape[-2])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("depth", [33, 50, 257])
def test_nan_beside_a_factor_stays_out(depth):
    """It can fail only on a CPU with AMX."""
    for batch, rows in itertools.product([(), (2,)], [5, 64, 200]):
        a, b = (
            torch.randn(*batch, rows, depth).bfloat16(),
            torch.randn(*batch, depth, 64).bfloat16(),
        )
        wanted = oracles.expected("matmul", input=a, other=b)
        assert_right("matmul", ops.matmul(beside_nan(a), beside_nan(b), config=pinned(8)), wanted)
        a[..., 1::2, :] = torch.nan
        result = ops.matmul(a, b, config=pinned(8))
        assert_right("matmul", result[..., ::2, :], wanted[..., ::2, :])


@pytest.mark.parametrize("name", PRODUCTS)
def test_amx_gets_no_ragged_inner_size(name, monkeypatch):
    monkeypatch.setattr(_torch_probes, "has_amx", True)
    slot = REGISTRY.platform(torch.device("cpu")).slot(name, 8)
    with InnerSizes() as sizes:
        for keywords in float_samples(
            DECLARATIONS[name], lambda *s: beside_nan(torch.randn(s).bfloat16())
        ):
            call, _ = ops.tuning._queries.describe_call(getattr(ops, name), (), keywords)
            slot.prepare(call).runner(*call.arguments)
            with torch.utils._python_dispatch._disable_current_modes():
                assert_right(name, call.arguments[-1], oracles.expected(name, **keywords))
    assert {size % 32 for size in sizes.seen} == {0}


class RoundsFactors(TorchDispatchMode):
    """Stands in for AMX under the precision "medium"."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm") and args[0].dtype is torch.float32:
            args = [factor.bfloat16().float() for factor in args]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "name",
    ["mm", "scaled_dot_product_attention", "flash_attn_varlen_func", "flash_attn_with_kvcache"],
)
def test_a_reference_is_exact_at_any_precision(name, precision):
    keywords = next(float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape)))
    arguments = ops.tuning._queries.describe_call(getattr(ops, name), (), keywords)[0].arguments
    (exact,) = DECLARATIONS[name].reference(*arguments)
    precision("medium")
    with RoundsFactors():
        (result,) = DECLARATIONS[name].reference(*arguments)
    torch.testing.assert_close(result.float(), exact)


def test_rounded_products_pass_only_while_they_are_allowed(install, precision):
    def rounded(input, weight, bias, out):
        out.copy_(input.bfloat16().double() @ weight.bfloat16().double().T)

    install("acme", Implementation("linear", 21, rounded))
    x, weight = torch.randn(8, 512), torch.randn(256, 512)
    precision("medium")
    assert list(ops.explain(ops.linear, x, weight).timings) == [0, 8, 21]
    ops.tuning.record(ops.linear, x, weight, implementation_index=21)
    assert not torch.allclose(
        ops.linear(x, weight).double(), x.double() @ weight.double().T, 0, 0.01
    )
    precision("highest")
    assert_right("linear", ops.linear(x, weight), x.double() @ weight.double().T)
    assert "wrong result" in ops.explain(ops.linear, x, weight).declined[21]


@GPU
@pytest.mark.parametrize("slot", [1, 8, pytest.param(10, marks=pytest.mark.triton)])
def test_tf32_rounds_its_factors(slot, precision):
    precision("high")
    eye = torch.eye(64, device="cuda")
    for value, wanted in [(1 + 0.9 * 2**-10, 1 + 2**-10), (-1 - 0.4 * 2**-10, -1)]:
        full = torch.full_like(eye, value)
        for factors in [(full, eye), (eye, full)]:
            assert ops.mm(*factors, config=pinned(slot)).unique().tolist() == [wanted]
    a, b = torch.rand(2, 512, 512, device="cuda")
    ratio = ops.mm(a, b, config=pinned(slot)).double().sum() / (a.double() @ b.double()).sum()
    assert abs(ratio - 1) < 5e-5
    a[0, 0], a[1, 0] = torch.inf, torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    result = ops.mm(a, b + 1, config=pinned(slot))
    assert (result[0].isinf().all(), result[1].isnan().all(), result[2:].isfinite().all()) == (
        1,
    ) * 3


@pytest.mark.triton
@pytest.mark.interpreted
def test_the_rounding_to_tf32():
    from support.kernels import rounded_to_tf32

    unit = 2**-10
    pairs = [(1 + 0.9 * unit, 1 + unit), (1 + unit / 2, 1), (-1 - 1.5 * unit, -1 - 2 * unit)]
    pairs += [(2 - unit / 4, 2), (torch.inf, torch.inf), (torch.nan, torch.nan), (0, 0), (3, 3)]
    values, wanted = torch.tensor(pairs).T.contiguous()
    rounded_to_tf32[(1,)](values, 8)
    torch.testing.assert_close(values, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_without_narrow_products_multiplies_in_fp32(monkeypatch, dtype):
    monkeypatch.setattr(_torch_probes, "has_amx", False)
    monkeypatch.setattr(_torch_probes, "lacks_cpu_products", lambda _: True)
    monkeypatch.setattr("infini.ops._catalog.matrix.in_torch._WIDENED_ELEMENTS", 1)
    shapes = (2, 9, 40), (600, 40), (600,), (18, 600)
    x, weight, bias, c = (torch.randint(-9, 9, shape).to(dtype) for shape in shapes)
    product = x.double() @ weight.double().T
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = ops.linear(x, weight, bias, config=pinned(8))
    widths = [e.input_shapes[2][1] for e in profile.events() if e.name == "aten::addmm"]
    assert widths == [256, 256, 88]
    assert actual.equal((product + bias).to(dtype))
    expected = 2 * product.flatten(0, 1) - c
    ops.addmm(c, x.flatten(0, 1), weight.T, beta=-1, alpha=2, out=c, config=pinned(8))
    assert c.equal(expected.to(dtype))
