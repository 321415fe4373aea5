"""Slot 0: what the conformance suite cannot see."""

import ctypes
import gc
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_mlu

import infini.ops as ops
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Backend, Implementation, Library, hookimpl, register
from infini_ops_cambricon._system import LIBRARY_PATH

CNNL = ctypes.CDLL("libcnnl.so")
CNNL.stand_in_last_queue.restype = ctypes.c_void_p
PINNED = ops.Config(implementation_index=0, strict=True)


def counter(name):
    return ctypes.c_int.in_dll(CNNL, f"stand_in_{name}")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).to("mlu")


@pytest.mark.parametrize(
    ("operator", "arguments", "reason"),
    [
        (ops.add, lambda: (randn(4).long(), randn(4).long()), "float32, float16 and bfloat16"),
        (ops.add, lambda: (randn(4), randn(4).half()), "one dtype"),
        (ops.mul, lambda: (randn(4), torch.tensor(2.0)), "not on the device"),
        (ops.mul, lambda: (randn(*[2] * 9), 3), "at most 8 dimensions"),
        (ops.cast, lambda: (randn(4).half(), randn(4).bfloat16()), "to and from float32"),
        (ops.cat, lambda: ([randn(4), randn(4).half()],), "one dtype"),
        (ops.mm, lambda: (randn(3, 0), randn(0, 2)), "zero terms"),
    ],
)
def test_slot_8_takes_calls_past_the_limits(operator, arguments, reason):
    arguments = arguments()
    expected = operator(*arguments, implementation_index=8).cpu()
    with pytest.warns(RuntimeWarning, match=f"{reason}.*slot 8 takes it"):
        actual = operator(*arguments, implementation_index=0)
    assert torch.equal(actual.cpu(), expected)


def test_a_tensor_that_spans_past_int32_is_declined():
    # Its pages are never touched.
    spread = torch.empty_strided((2,), (2**31,), dtype=torch.float16, device="mlu")
    with pytest.raises(ops.InfiniOpsError, match=r"fewer than 2\*\*31"):
        ops.add(spread, 1, config=PINNED)


def test_launches_follow_the_queue_of_each_call():
    a, side = randn(4), torch_mlu.mlu.Stream()
    for stream, queue in ((side, side.mlu_stream), (0x77, 0x77), (None, None)):
        ops.add(a, a, config=PINNED, stream=stream)
        assert CNNL.stand_in_last_queue() == (queue or torch.mlu.default_stream().mlu_stream)
    with torch.mlu.stream(side):
        ops.add(a, a, config=PINNED)
    assert CNNL.stand_in_last_queue() == side.mlu_stream


def test_the_device_of_the_call_is_current_only_during_it():
    a, out = randn(4), randn(4)
    with torch.mlu.device(1):
        ops.add(a, a, out=out, config=PINNED)
        assert torch.mlu.current_device() == 1
    assert torch.equal(out.cpu(), 2 * a.cpu())


def test_threads_never_share_a_handle():
    library = Library(str(LIBRARY_PATH))
    # `synchronizes` releases the GIL, so the threads really are inside together.
    unlocked = Implementation(
        "add", 20, prepare=lambda call, _: library.prepare(call, 0, ""), synchronizes=True
    )
    module = types.SimpleNamespace(
        infini_ops_backend=hookimpl(lambda: Backend("unlocked", "1", "mlu")),
        infini_ops_implementations=hookimpl(lambda: [unlocked]),
    )
    config = ops.Config(implementation_index=20, strict=True)

    def work(number):
        a, out = randn(64, 64).T, randn(64, 64)
        for _ in range(100):
            ops.add(a, a, out=out, config=config, stream=number)
            assert CNNL.stand_in_last_queue() == number
        return torch.equal(out.cpu(), 2 * a.cpu())

    register(module)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(1, 5)))
    finally:
        REGISTRY.unregister(module)
    assert 1 < counter("handles").value <= 4


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("in_place", [False, True])
def test_beta_of_zero_reads_neither_c_nor_the_output(batch, in_place):
    a, b, c = randn(*batch, 5, 7), randn(*batch, 7, 4), randn(*batch, 5, 4)
    y = c if in_place else torch.empty_like(c)
    for beta in (0.5, 0.0, 2.0):  # One plan serves them all.
        c.fill_(1 if beta else torch.nan)
        if not in_place:
            y.fill_(torch.nan)
        ops.gemm(a, b, c, beta=beta, y=y, config=PINNED)
        torch.testing.assert_close(y.cpu(), a.cpu() @ b.cpu() + beta)


@pytest.fixture(params=["ieee", "tf32"])
def cuda_precision(request):
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, request.param
    yield
    matmul.fp32_precision = previous


@pytest.mark.usefixtures("cuda_precision")
def test_products_never_use_tf32():
    a = torch.full((2, 2), 1 + 2**-20)
    assert torch.equal(ops.mm(a.to("mlu"), torch.eye(2).to("mlu"), config=PINNED).cpu(), a)


def test_a_product_with_a_number_keeps_the_sign_of_zero():
    result = ops.mul(torch.tensor([0.0, -0.0]).to("mlu"), -2, config=PINNED)
    assert result.cpu().signbit().tolist() == [True, False]


def test_a_failure_in_cnnl_raises():
    a = randn(4)
    counter("is_broken").value = 1
    try:
        with pytest.raises(RuntimeError, match=r"cnnlOpTensor failed: .*is_broken"):
            ops.add(a, a, config=PINNED)
    finally:
        counter("is_broken").value = 0


def test_plans_free_their_descriptors():
    def objects():
        ops.Gemm.clear_cache()
        gc.collect()
        return counter("objects").value

    before = objects()
    ops.gemm(randn(3, 8)[:, ::2], randn(4, 2), c=randn(2), config=PINNED)
    assert counter("objects").value > before
    with pytest.raises(ops.InfiniOpsError, match="at most 8"):
        ops.gemm(randn(*[2] * 9), randn(*[2] * 9), config=PINNED)
    assert objects() == before
