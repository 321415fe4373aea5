"""Every operator, slot and float dtype against fp64, in awkward layouts."""

import random

import pytest
import torch

from infini.ops._cases.accuracy import tolerance
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._binding import bind
from support import BASIC, FLOATS, float_samples, mismatch
from support.layouts import LAYOUTS, random_layout
from support.oracles import assert_right, expected, map_tensors

each_operator = pytest.mark.parametrize("name", BASIC)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
ALIKE = [(layout, layout) for layout in LAYOUTS.values()]


def samples(name, target, dtype):
    return float_samples(DECLARATIONS[name], lambda *shape: target.randn(*shape, dtype=dtype))


def check(target, name, keywords, *layouts):
    """Each layout is a pair: one for the inputs, and one for the output."""
    wanted = expected(name, **keywords)
    allocated = target.call(name, **keywords)
    assert_right(name, allocated, wanted)
    assert allocated.shape == keywords.get("out", wanted).shape
    for pair in layouts:
        check_layout(target, name, keywords, wanted, allocated, *pair)


def check_layout(target, name, keywords, wanted, allocated, lay_out_input, lay_out_output):
    inputs = map_tensors(lambda tensor: lay_out_input(tensor).tensor, keywords)
    before = map_tensors(torch.clone, inputs)
    out = lay_out_output(torch.full_like(allocated, torch.nan))
    out_name = "y" if name == "gemm" else "out"
    assert target.call(name, **inputs | {out_name: out.tensor}) is out.tensor
    assert_right(name, out.tensor, wanted)
    out.assert_guards_intact()
    for key, value in inputs.items():
        if torch.is_tensor(value):
            assert torch.equal(value, before[key])


@each_operator
@each_dtype
def test_samples_in_every_layout(target, name, dtype):
    layouts = [*ALIKE, (LAYOUTS["reversed"], LAYOUTS["contiguous"])]
    if target.is_interpreted:  # It is slow, so the dtypes share the layouts out.
        layouts = layouts[FLOATS.index(dtype) :: len(FLOATS)]
    for keywords in samples(name, target, dtype):
        check(target, name, keywords, *layouts)


def random_call(name, make, rng):
    def size():
        return rng.choice([1, 2, 3, 8, 16, 17, 40, 64, 65])

    def thinned(shape):
        return [1 if rng.random() < 0.2 else n for n in shape[rng.randint(0, 3) // 3 :]]

    batch = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))]
    m, n, k = size(), size(), size()
    shape = [*batch, m, n]
    scales = {"alpha": rng.choice([1, -2, 0.5]), "beta": rng.choice([0, 1, 0.25])}
    if name in ("add", "sub", "mul", "div"):
        return {"input": make(*thinned(shape)), "other": make(*thinned(shape))}
    if name == "cat":
        dim = rng.randrange(len(shape))
        parts = [make(*shape[:dim], size(), *shape[dim + 1 :]) for _ in range(rng.randint(1, 4))]
        return {"tensors": parts, "dim": dim}
    return {
        "cast": lambda: {"input": make(*shape), "dtype": rng.choice(FLOATS)},
        "copy": lambda: {"src": make(*thinned(shape)), "out": make(*shape)},
        "fill": lambda: {"input": make(*shape), "value": rng.random()},
        "rms_norm": lambda: {"input": make(*shape), "weight": make(n)},
        "silu_and_mul": lambda: {"input": make(*batch, m, 2 * n)},
        "mm": lambda: {"input": make(m, k), "mat2": make(k, n)},
        "bmm": lambda: {"input": make(2, m, k), "mat2": make(2, k, n)},
        "matmul": lambda: {
            "input": make(*thinned(batch), m, k),
            "other": make(*thinned(batch), k, n),
        },
        "linear": lambda: {"input": make(*batch, m, k), "weight": make(n, k), "bias": make(n)},
        "addmm": lambda: {
            "input": make(*thinned([m, n])),
            "mat1": make(m, k),
            "mat2": make(k, n),
            **scales,
        },
        "gemm": lambda: {
            "a": make(*batch, m, k),
            "b": make(*thinned(batch), k, n),
            "c": make(*thinned(shape)),
            **scales,
        },
    }[name]()


@each_operator
@each_dtype
def test_random_shapes_and_layouts(target, name, dtype):
    rng = random.Random(f"{name}{dtype}")

    def lay_out(values):
        return random_layout(values, rng)

    for _ in range(8 if target.is_interpreted else 25):
        keywords = random_call(name, lambda *shape: target.randn(*shape, dtype=dtype), rng)
        check(target, name, keywords, (lay_out, lay_out))


@each_operator
@pytest.mark.exhaustive_if_interpreted
def test_both_routes_and_expanded_inputs(target, route, name):
    def expanded(tensor):
        return tensor[:1].expand(tensor.shape) if tensor.dim() and len(tensor) else tensor

    for sample in samples(name, target, torch.bfloat16):
        keywords = map_tensors(expanded, sample) | {k: v for k, v in sample.items() if k == "out"}
        assert_right(name, target.call(name, **keywords), expected(name, **keywords))


@each_operator
@each_dtype
@pytest.mark.exhaustive_if_interpreted
def test_declared_reference_is_right_and_accepts_the_slot(target, name, dtype):
    declaration = DECLARATIONS[name]
    for keywords in samples(name, target, dtype):
        actual = target.call(name, **keywords)
        values = bind(declaration, (), keywords)[: len(declaration.canonical)]
        values[declaration.writable[0][0]] = actual
        (reference,) = declaration.reference(*values)
        assert_right(name, reference.to(actual.dtype), expected(name, **keywords))
        assert mismatch(actual, reference, tolerance(declaration.accuracy, actual.dtype)) is None


def test_many_separate_dimensions(target):
    a = target.randn(*[3] * 9)[(slice(2),) * 9]
    b = target.randn(*[2] * 9).permute(*reversed(range(9)))
    assert torch.equal(target.call("add", a, b), a + b)
    tall = target.randn(*[3] * 6, 20, 20)[(slice(2),) * 6].mT
    assert torch.equal(target.call("copy", tall, out=tall.new_empty(tall.shape)), tall)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_mixed_float_dtypes(target, name):
    if target.maker == "cpu":
        pytest.skip("the CPU's kernels take one dtype")
    for first, second in [FLOATS[:2], FLOATS[:0:-1], FLOATS[::-2]]:
        keywords = {
            "input": target.randn(9, 36, dtype=first),
            "other": target.randn(36, dtype=second),
        }
        check(target, name, keywords, *ALIKE)
    a, b = target.randn(50), target.randn(50)
    out = target.call(name, a, b, out=torch.empty_like(a, dtype=torch.bfloat16))
    assert_right(name, out, expected(name, input=a, other=b))


@each_dtype
def test_special_values(target, dtype):
    values = torch.tensor([0.0, -0.0, 1, -1, 3, -7.5, 100, -100, torch.inf, -torch.inf, torch.nan])
    a, b = torch.cartesian_prod(values, values).to(target.device, dtype).unbind(1)
    for name in ("add", "sub", "mul", "div"):
        assert_right(name, target.call(name, a, b), expected(name, input=a, other=b))
    for mode in ("trunc", "floor"):
        wanted = expected("div", input=a, other=b, rounding_mode=mode)
        assert_right("div", target.call("div", a, b, mode), wanted)
    gated = torch.cat([a, torch.ones_like(a)])
    assert_right(
        "silu_and_mul", target.call("silu_and_mul", gated), expected("silu_and_mul", input=gated)
    )


def test_numbers_keep_fp32_precision_beside_half_tensors(target):
    x = torch.full((8,), -60000.0, dtype=torch.float16, device=target.device)
    assert target.call("add", x, 70000.0).tolist() == [10000] * 8
    assert target.call("add", x, torch.ones_like(x), 70000.0).tolist() == [10000] * 8
    assert target.call("div", x, 1e5).tolist() == [pytest.approx(-0.6, abs=1e-3)] * 8
    assert target.call("mul", x.new_full((8,), 0.5), 1e5).tolist() == [49984] * 8
    # The quotient, 2.9996, is 3 in fp16.
    assert target.call("div", x.new_tensor([4100]), x.new_tensor([1367]), "trunc").item() == 2


def test_fill_refuses_a_value_that_overflows(target):
    out = torch.zeros(4, dtype=torch.float16, device=target.device)
    with pytest.raises((ValueError, RuntimeError), match=r"`fill`.*overflow"):
        target.call("fill", out, 1e6, out)
    assert not out.any()
    assert target.call("fill", out, torch.inf, out).isinf().all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.complex64], ids=str)
def test_copy_and_cat_move_any_dtype(target, dtype):
    x = (target.randn(70, 80) * 9).to(torch.int64).to(dtype)
    assert torch.equal(target.call("copy", x.T, out=x.new_empty(80, 70)), x.T)
    assert torch.equal(target.call("cat", [x, x[:, 3:]], 1), torch.cat([x, x[:, 3:]], 1))


@each_dtype
def test_beta_zero_does_not_read_c(target, dtype):
    a, b = target.randn(3, 16, 8, dtype=dtype), target.randn(3, 8, 24, dtype=dtype)
    for shape in [(3, 16, 24), (24,), (16, 1)]:
        c = a.new_full(shape, torch.nan)
        assert_right(
            "gemm", target.call("gemm", a, b, c, 2, 0), expected("gemm", a=a, b=b, alpha=2)
        )
    y = a.new_full((16, 24), torch.nan)
    target.call("gemm", a[0], b[0], 0.5, 0.0, False, False, y)
    assert_right("gemm", y, expected("gemm", a=a[0], b=b[0], alpha=0.5))
