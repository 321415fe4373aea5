"""Alignment, views of one buffer, empty tensors and huge ones."""

import pytest
import torch

from support import FLOATS, UNSANITIZED_TARGETS, Target
from support.oracles import assert_right, expected


@pytest.mark.parametrize("misaligned", range(3), ids=["input", "weight", "out"])
def test_a_misaligned_call_right_after_an_aligned_one(target, route, misaligned):
    buffers = [target.randn(4104, dtype=torch.float16) for _ in range(3)]
    for shift in (0, 1, 0, 2, 4):
        x, weight, out = (
            buffer[start : start + 4096]
            for buffer, start in zip(
                buffers, [shift * (i == misaligned) for i in range(3)], strict=True
            )
        )
        x, out = x.view(1, 4096), out.view(1, 4096)
        assert_right(
            "add", target.call("add", x, weight, out), expected("add", input=x, other=weight)
        )
        wanted = expected("rms_norm", input=x, weight=weight)
        assert_right("rms_norm", target.call("rms_norm", x, weight, out), wanted)
        a, b, y = x.view(64, 64), weight.view(64, 64), out.view(64, 64)
        for bias in (None, weight[:64]):
            wanted = expected("linear", input=a, weight=b, bias=bias)
            assert_right("linear", target.call("linear", a, b, bias, y), wanted)


def test_slices_of_a_fused_qkv(target):
    qkv = target.randn(7, 6144, dtype=torch.bfloat16)
    before, weight = qkv.clone(), target.randn(128, dtype=torch.bfloat16)
    q, k, v = qkv[:, :4096].view(7, 32, 128), qkv[:, 4096:5120], qkv[:, 5120:]
    wanted = target.call("rms_norm", q.contiguous(), weight)
    assert torch.equal(target.call("rms_norm", q, weight, q), wanted)
    assert torch.equal(qkv[:, 4096:], before[:, 4096:])
    assert torch.equal(target.call("mul", k, 2, v), before[:, 4096:5120] * 2)
    assert torch.equal(k, before[:, 4096:5120])


def test_interleaved_views_are_disjoint(target):
    x = target.randn(64)
    wanted = x[::2] + 1
    assert torch.equal(target.call("add", x[::2], 1, x[1::2]), wanted)


def test_a_transposed_input(target):
    x = target.randn(128, 64).T
    assert torch.equal(target.call("add", x, x, x.new_empty(64, 128)), x + x)
    assert_right("mm", target.call("mm", x, x.T), expected("mm", input=x, mat2=x.T))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exactly_in_place(target, dtype):
    x, y = target.randn(2, 96, 96, dtype=dtype)
    for name, keywords in [
        ("add", {"input": x, "other": y.T}),
        ("sub", {"input": y, "other": x, "alpha": 2}),
        ("mul", {"input": x, "other": x}),
        ("rms_norm", {"input": x, "weight": y[0]}),
        ("addmm", {"input": x, "mat1": y, "mat2": y, "beta": 0.5}),
        ("copy", {"src": x}),
        ("fill", {"input": x, "value": 3}),
    ]:
        wanted = expected(name, **keywords)
        assert_right(name, target.call(name, **keywords, out=x), wanted)


def test_in_place_through_another_view_of_the_same_elements(target):
    x = target.randn(1, 8)
    wanted = x * 2
    assert torch.equal(target.call("add", x[0], x.as_strided((1, 8), (3, 1)), x), wanted)


def test_empty_tensors(target):
    x, weight = target.randn(3, 0, 2520), target.randn(2520)
    for name, arguments, shape in [
        ("add", (x, weight), (3, 0, 2520)),
        ("fill", (x, 1), (3, 0, 2520)),
        ("cat", ([x, x], 2), (3, 0, 5040)),
        ("rms_norm", (x, weight), (3, 0, 2520)),
        ("rms_norm", (x.mT, weight[:0]), (3, 2520, 0)),
        ("silu_and_mul", (x,), (3, 0, 1260)),
        ("linear", (x, target.randn(4, 2520)), (3, 0, 4)),
    ]:
        assert target.call(name, *arguments).shape == shape
    assert weight.isfinite().all()  # A bad launch would surface here.


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_product_of_no_terms_is_beta_c(target, batch):
    a, b, c = target.randn(*batch, 5, 0), target.randn(*batch, 0, 8), target.randn(*batch, 5, 8)
    assert torch.equal(target.call("gemm", a, b, c, 1, 2), 2 * c)
    assert not target.call("gemm", a, b, torch.full_like(c, torch.nan)).any()
    assert not target.call("gemm", a, b, 1, 0, 0, 0, torch.full_like(c, torch.nan)).any()


@pytest.mark.parametrize("shape", [(2, 60000), (3, 64)], ids=["wide", "narrow"])
def test_fp16_rms_norm_sums_in_fp32(target, shape):
    for value in (2.0, 60000.0):
        x = torch.full(shape, value, dtype=torch.float16, device=target.device)
        assert (target.call("rms_norm", x, torch.ones_like(x[0])) == 1).all()


HUGE = (2**23 + 16, 256)


@pytest.mark.parametrize("target", UNSANITIZED_TARGETS)
@pytest.mark.whole_gpu
def test_more_than_2_to_the_31_elements(target):
    x = torch.randn(HUGE, dtype=torch.bfloat16, device="cuda")
    out, weight = torch.empty_like(x), x[5].clone()
    square = target.randn(256, 256, dtype=torch.bfloat16)

    def check(name, result, **tail):
        assert_right(name, result[-32:], expected(name, **tail))
        out.zero_()

    for name in ("add", "sub", "mul", "div"):
        check(name, target.call(name, x, weight, out=out), input=x[-32:], other=weight)
    check("add", target.call("add", x, x, out), input=x[-32:], other=x[-32:])
    check("fill", target.call("fill", x, 3, out), input=x[-32:], value=3)
    check("cast", target.call("cast", x, out.view(torch.float16)), input=x[-32:])
    check("cat", target.call("cat", [x[:, :128], x[:, 128:]], 1, out), tensors=[x[-32:]])
    check("rms_norm", target.call("rms_norm", x, weight, out), input=x[-32:], weight=weight)
    check("silu_and_mul", target.call("silu_and_mul", x, out[:, 128:]), input=x[-32:])
    check("linear", target.call("linear", x, square, out=out), input=x[-32:], weight=square)
    check("copy", target.call("copy", x, out=out.view(256, -1).T), src=x[-32:])
    assert torch.equal(target.call("copy", x.view(-1)[1:], out=out.view(-1)[:-1])[-9:], x[-1, -9:])


@pytest.mark.exhaustive
def test_more_than_2_to_the_31_elements_on_the_cpu():
    row = torch.randn(256).bfloat16()
    assert torch.equal(Target("cpu").call("copy", row, out=row.new_empty(HUGE))[-1], row)
