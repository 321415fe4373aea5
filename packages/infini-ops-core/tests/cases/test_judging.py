"""The conformance suite and the tuner fail what is wrong, and pass what is only different."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor

import infini.ops as ops
from infini.ops import testing
from infini.ops.plugin import Implementation, Library
from support import pinned
from support.backends import compile_c, plain_add

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
FP4 = getattr(torch, "float4_e2m1fn_x2", None)


@pytest.fixture
def verdicts(install):
    """Of the suite and of the tuner, on one call."""

    def judge(operator, run, *arguments, **keywords):
        install("acme", Implementation(operator.__name__, 21, run))
        try:
            testing.assert_conforms(*testing.subjects("acme"))
            conforms = True
        except AssertionError as error:
            conforms = "wrong result" not in str(error) and str(error)
        return conforms, 21 in ops.explain(operator, *arguments, **keywords).timings

    return judge


def rows(make):
    return [{"x": make(64, 256)}]


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize(("factor", "passes"), [(1.2, False), (1.05, False), (1 + 1e-6, True)])
def test_an_fp8_output(declare, verdicts, dtype, factor, passes):
    @declare(samples=rows)
    def op(x: Tensor) -> Tensor:
        return (x / 0.3).to(dtype)

    found = verdicts(op, lambda x: (x.float() / 0.3 * factor).to(dtype), torch.zeros(64, 256))
    assert found == (passes, passes)


@pytest.mark.parametrize("name", ["add", "cast"])
def test_our_own_fp8_output_that_is_too_large(verdicts, name):
    def run(*arguments):
        *inputs, out = arguments
        if out.dtype not in FP8:
            return getattr(ops, name)(*arguments, implementation_index=8)
        return (1.2 * (inputs[0] + (inputs[1] * inputs[2] if name == "add" else 0))).to(out.dtype)

    x, out = torch.ones(9, 64), torch.empty(9, 64, dtype=FP8[0])
    assert verdicts(getattr(ops, name), run, *[x] * (1 + (name == "add")), out=out) == (
        False,
        False,
    )


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale.float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rounded", "passes"),
    [
        (lambda q: (q + 0.5).floor(), True),
        (lambda q: (q + 0.5 * q.sign()).trunc(), True),
        (torch.trunc, False),
        (lambda q: q.round() + 1, False),
    ],
)
def test_int8_roundings(declare, verdicts, dtype, rounded, passes):
    def run(x):
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return rounded(x.float() * (1 / scale)).clamp(-127, 127).to(torch.int8), scale

    op = declare(samples=rows)(quantize)
    assert verdicts(op, run, torch.zeros(64, 256, dtype=dtype)) == (passes, passes)


def test_halves_may_round_either_way(declare, verdicts):
    @declare(samples=lambda make: [{"x": (8 * make(64)).round() / 2}])
    def op(x: Tensor) -> Tensor:
        return x.round().to(torch.int8)

    assert verdicts(op, lambda x: (x + 0.5).floor().to(torch.int8), torch.ones(64)) == (True, True)


def unpacked(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


@pytest.mark.parametrize("word", [torch.uint8, torch.int32])
@pytest.mark.parametrize(("mask", "passes"), [(15, False), (255, True)])
def test_an_int4_product(declare, verdicts, word, mask, passes):
    def samples(make):
        return [{"x": make(4, 64), "packed": make(8, 32, dtype=torch.uint8).view(word)}]

    @declare(samples=samples)
    def op(x: Tensor, packed: Tensor) -> Tensor:
        return x @ (unpacked(packed.contiguous().view(torch.uint8)).to(x.dtype) - 8).T

    def run(x, packed):
        return x.float() @ (unpacked(packed.contiguous().view(torch.uint8) & mask).float() - 8).T

    zeros = torch.zeros(8, 32, dtype=torch.uint8).view(word)
    assert verdicts(op, run, torch.zeros(4, 64), zeros) == (passes, passes)


def last_first(x, k, dim=-1, largest=True, sorted=True):
    values, indices = x.flip(dim).sort(dim=dim, descending=largest, stable=True)
    values, indices = values.narrow(dim, 0, k), x.shape[dim] - 1 - indices.narrow(dim, 0, k)
    return (values, indices) if sorted else (values.flip(dim), indices.flip(dim))


def repeating(x, *rest):
    values, _ = last_first(x, *rest)
    return values, (x.unsqueeze(-2) == values.unsqueeze(-1)).int().argmax(-1)


def shifted(x, *rest):
    values, indices = last_first(x, *rest)
    return values, indices.roll(1, 0)


@pytest.mark.parametrize(
    ("run", "passes"), [(last_first, True), (repeating, False), (shifted, False)]
)
def test_tied_top_k_of_a_declared_operator(declare, verdicts, run, passes):
    @declare(samples=lambda make: [{"x": make(8, 300).round()}])
    def op(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.topk(40)

    x = torch.zeros(8, 3000, dtype=torch.bfloat16)
    assert verdicts(op, lambda x: run(x, 40), x) == (passes, passes)


@pytest.mark.parametrize(("run", "passes"), [(last_first, True), (shifted, False)])
def test_tied_top_k_of_aten(verdicts, run, passes):
    x = torch.zeros(8, 3000, dtype=torch.bfloat16)
    found = verdicts(ops.topk, lambda *arguments: run(*arguments[:5]), x, 40)
    assert found == (passes, passes)


def test_argmax_must_still_give_the_first(verdicts):
    def last(input, dim, keepdim, out):
        if dim is None:
            return ops.argmax(input, dim, keepdim, implementation_index=8)
        return input.shape[dim] - 1 - input.flip(dim).argmax(dim, keepdim)

    x = torch.zeros(8, 100_000, dtype=torch.bfloat16)
    assert verdicts(ops.argmax, last, x, -1)[0] is False


def test_a_cache_write_that_skips_fp8(verdicts):
    def write(*arguments):
        if arguments[5] == "auto":
            ops.reshape_and_cache_flash(*arguments, implementation_index=8)

    rows, one, caches = torch.ones(2, 2, 8), torch.ones(1), torch.zeros(2, 4, 4, 2, 8).to(FP8[0])
    arguments = (rows, rows, torch.arange(2), one, one, "fp8", *caches)
    assert verdicts(ops.reshape_and_cache_flash, write, *arguments) == (False, False)


@pytest.mark.parametrize("listing", ["variants", "extra_variants"])
def test_a_variant_that_writes_zeros(install, listing):
    def prepare(call, variant):
        return (lambda *arguments: arguments[-1].zero_()) if variant else plain_add

    install("acme", Implementation("add", 21, prepare=prepare, **{listing: lambda call: ["fast"]}))
    with pytest.raises(AssertionError, match=r"wrong result.*\(variant `fast`: input=float32"):
        testing.assert_conforms(*testing.subjects("acme"))


@pytest.mark.parametrize("misreads", [False, True])
def test_a_c_kernel_and_an_integer_eps(install, tmp_path, misreads):
    source = Path(__file__).with_name("rms_norm.c")
    path = compile_c(source, tmp_path / "libnorm.so", f"-DMISREADS={int(misreads)}")
    install("acme", *Library(str(path)).implementations())
    x = torch.ones(4, 8)
    assert (21 in ops.explain(ops.rms_norm, x, x[0], 1e-6).timings) != misreads
    if misreads:
        with pytest.raises(AssertionError, match=r"another type of number: .* eps=3,"):
            testing.assert_conforms(*testing.subjects("acme"))
    else:
        testing.assert_conforms(*testing.subjects("acme"))


@pytest.mark.skipif(FP4 is None, reason="this torch has no fp4")
def test_fp4_and_e8m0_inputs_are_tuned(declare, verdicts, route):
    def samples(make):
        return [{"x": make(4, 16, dtype=FP4), "scale": make(4, 1, dtype=torch.float8_e8m0fnu)}]

    def decode(x: Tensor, scale: Tensor) -> Tensor:
        return unpacked(x.view(torch.uint8)).float() * scale.float()

    op, (call,) = declare(samples=samples)(decode), samples(_zeros)
    assert verdicts(op, decode, **call) == (True, True)
    assert op(**call, config=pinned(21)).shape == (4, 32)


def _zeros(*shape, dtype):
    return torch.zeros(shape, dtype=torch.uint8).view(dtype)


def test_a_call_that_cannot_be_tuned_says_why(declare, install):
    @declare(samples=rows)
    def op(x: Tensor) -> Tensor:
        return torch.linalg.cholesky(x)

    install("acme", Implementation(op.__name__, 21, lambda x, out: torch.linalg.cholesky(x)))
    with pytest.warns(RuntimeWarning, match="cannot be tuned for .*not positive-definite"):
        assert op(torch.eye(8)).equal(torch.eye(8))


def test_a_test_of_a_slot_fails_if_the_slot_declines_every_call(tmp_path):
    (tmp_path / "shy.py").write_text(
        "from infini.ops._registry.slot import Slot\n"
        "Slot.declines = lambda s, c: s.index == 0 and 'takes tensors of one dtype' or None\n"
    )
    tests = Path(__file__).parents[1] / "catalog/test_operators.py"
    arguments = ["-p", "shy", "-o", f"pythonpath={tmp_path} {tests.parents[1]}", "-qx", str(tests)]
    command = [sys.executable, "-m", "pytest", *arguments, "-k", "cpu-kernels"]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert "the slot declined every call" in printed
    assert " passed" not in printed.splitlines()[-1]
