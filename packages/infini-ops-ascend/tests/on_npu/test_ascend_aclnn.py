"""Slot 0's prototypes, precision and limits."""

import re
from pathlib import Path

import pytest
import torch
import torch_npu
from ascend_stand_in import launches, live_objects, unrepeatable_executors
from ascend_stand_in.calling import moved, pinned
from ascend_stand_in.host_operators import TILE, memory_of

import infini.ops as ops


def rms_norm(x, weight, eps):
    if x.is_cpu:
        return torch.rms_norm(x, weight.shape, weight, eps)
    return torch_npu.npu_rms_norm(x, weight, eps)[0]


def cast(x, dtype):
    return x.to(dtype) if x.is_cpu else torch_npu._npu_dtype_cast(x, dtype)


def gemm(a, b, c, **scales):
    return torch.baddbmm(c, a, b, **scales)


MATRIX, BATCH, SCALES = (4, 4), (2, 4, 4), {"alpha": 3, "beta": -0.5}
# By aclnn operator: ours, torch's, the arguments with shapes for tensors, and the keywords.
CALLS = {
    "aclnnAdd": (ops.add, torch.add, [MATRIX, (4,)], {"alpha": 3}),
    "aclnnAdds": (ops.add, torch.add, [MATRIX, 2.5], {"alpha": 3}),
    "aclnnSub": (ops.sub, torch.sub, [MATRIX, (4,)], {"alpha": 3}),
    "aclnnSubs": (ops.sub, torch.sub, [MATRIX, 2.5], {"alpha": 3}),
    "aclnnMul": (ops.mul, torch.mul, [MATRIX, (4,)], {}),
    "aclnnMuls": (ops.mul, torch.mul, [MATRIX, 2.5], {}),
    "aclnnDiv": (ops.div, torch.div, [MATRIX, (4,)], {}),
    "aclnnDivs": (ops.div, torch.div, [MATRIX, 2.5], {}),
    "aclnnCast": (ops.cast, cast, [MATRIX], {"dtype": torch.bfloat16}),
    "aclnnCat": (ops.cat, torch.cat, [[MATRIX, (4, 3)]], {"dim": -1}),
    "aclnnMatmul": (ops.matmul, torch.matmul, [BATCH, BATCH], {}),
    "aclnnAddmm": (ops.addmm, torch.addmm, [MATRIX] * 3, SCALES),
    "aclnnBaddbmm": (ops.gemm, gemm, [BATCH] * 3, SCALES),
    "aclnnRmsNorm": (ops.rms_norm, rms_norm, [MATRIX, (4,), 0.5], {}),
}


def made(value):
    if isinstance(value, list):
        return [made(item) for item in value]
    return torch.randn(value) if isinstance(value, tuple) else value


@pytest.mark.parametrize("name", CALLS)
def test_torch_npu_calls_the_operator_as_we_do(name):
    ours, theirs, arguments, keywords = CALLS[name]
    arguments = made(arguments)
    on_npu, before = moved(arguments), live_objects()
    with launches() as seen:
        results = theirs(*on_npu, **keywords), ours(*on_npu, **keywords, **pinned(0))
    assert [launched for launched, _ in seen] == [name, name]
    assert live_objects() == before
    for result in results:
        torch.testing.assert_close(result.cpu(), theirs(*arguments, **keywords))


def test_an_executor_that_cannot_be_repeated_is_not_destroyed():
    x = torch.ones(4).npu()
    with unrepeatable_executors():
        assert ops.add(x, x, **pinned(0)).tolist() == [2] * 4


def test_every_operator_that_the_library_names_is_compared():
    source = (Path(__file__).parents[2] / "csrc/operators.cc").read_text()
    named = set(re.findall(r'"(aclnn\w+)"', source))
    assert named == {name.removesuffix("s") for name in CALLS}


@pytest.fixture
def hf32():
    torch.npu.matmul.allow_hf32 = True
    yield
    torch.npu.matmul.allow_hf32 = False


@pytest.mark.parametrize("name", ["mm", "addmm"])
def test_fp32_products_keep_every_bit(name, hf32):
    a, identity = torch.randn(8, 8), torch.eye(8)
    arguments = moved([torch.zeros(8), a, identity][name == "mm" :])
    assert torch.equal(getattr(ops, name)(*arguments, **pinned(0)).cpu(), a)
    assert not torch.equal(torch.matmul(*arguments[-2:]).cpu(), a)


def test_numbers_are_not_rounded_to_16_bits():
    x = torch.tensor([1e-3, -2e-2], dtype=torch.float16)
    for name, arguments in (("mul", [1e5]), ("div", [5e-6]), ("add", [x, 1e5])):
        out = getattr(ops, name)(*moved([x, *arguments]), **pinned(0))
        wide = [value.float() if torch.is_tensor(value) else value for value in (x, *arguments)]
        assert torch.equal(out.cpu(), getattr(ops, name)(*wide).half())
    assert torch.mul(x.npu(), 1e5).cpu().isinf().all()


def test_a_beta_of_zero_reads_neither_c_nor_the_output():
    a, nan = torch.randn(4, 4), torch.full((4, 4), torch.nan)
    for c in (nan, None):
        out = ops.gemm(*moved([a, a, c]), alpha=2, beta=0, y=nan.npu(), **pinned(0))
        torch.testing.assert_close(out.cpu(), 2 * a @ a)


def test_a_scale_that_aclnn_would_take_for_zero_raises():
    a = torch.randn(4, 4).npu()
    with pytest.raises(ValueError, match="for zero"):
        ops.gemm(a, a, alpha=1e-8, **pinned(0))


def test_a_private_format_goes_to_slot_8_under_the_same_plan():
    a, weight = torch.randn(4, 32).half(), torch.randn(32, 48).half()
    torch.npu.config.allow_internal_format = True
    try:
        nz = torch_npu.empty_with_format(weight.shape, dtype=a.dtype, device="npu", acl_format=29)
    finally:
        torch.npu.config.allow_internal_format = False
    strips = weight.unflatten(1, (-1, TILE)).transpose(0, 1)
    memory_of(nz)[: weight.numel()] = strips.flatten()
    assert nz.stride() == weight.stride()

    expected = (a.float() @ weight.float()).half()
    for given, names in (
        (weight.npu(), ["aclnnMatmul"]),
        (nz, []),
        (weight.npu(), ["aclnnMatmul"]),
    ):
        with launches() as seen:
            out = ops.mm(a.npu(), given, **pinned(0))
        assert [name for name, _ in seen] == names
        torch.testing.assert_close(out.cpu(), expected)


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("add", [torch.ones(2, dtype=torch.int32)] * 2, "float32, float16 and bfloat16"),
        ("add", [torch.ones(2), torch.ones(2).half()], "one dtype"),
        ("mul", [torch.ones([1] * 9), 2], "8 dimensions"),
        ("div", [torch.ones(2), 2, "floor"], "rounding_mode"),
        ("cat", [[torch.ones(1)] * 33], "32 tensors"),
        ("matmul", [torch.ones([2] * 7)] * 2, "6 dimensions"),
        ("gemm", [torch.ones(2, 0), torch.ones(0, 2)], "zero terms"),
        ("rms_norm", [torch.ones(2, 2), torch.ones(2).half()], "`weight`"),
    ],
)
def test_calls_past_a_limit_are_declined(name, arguments, reason):
    with pytest.raises(NotImplementedError, match=reason):
        getattr(ops, name)(*moved(arguments), **pinned(0))


@pytest.mark.parametrize("operator", [ops.mm, ops.rms_norm])
def test_a_strided_output_is_declined(operator):
    x, out = moved([torch.ones(2, 2)] * 2)
    with pytest.raises(NotImplementedError, match="contiguous"):
        operator(x, x if operator is ops.mm else x[0], out=out.T, **pinned(0))


def test_deterministic_mode_is_declined():
    x = torch.ones(2).npu()
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(NotImplementedError, match="deterministic"):
            ops.mul(x, x, out=x, **pinned(0))
    finally:
        torch.use_deterministic_algorithms(False)
