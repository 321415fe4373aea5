"""The dtypes that slot 8 covers."""

import pytest
import torch

import infini.ops as ops
from support import DEVICES

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int64, torch.float64, torch.complex64], ids=str
)
def test_arithmetic_is_torchs(device, dtype):
    a, b = torch.randint(1, 99, (2, 5, 6), device=device).to(dtype)
    for name in ("add", "sub", "mul", "div"):
        for other in (b, 3, 2.5):
            torch.testing.assert_close(getattr(ops, name)(a, other), getattr(torch, name)(a, other))
    torch.testing.assert_close(ops.add(a, b, 2), torch.add(a, b, alpha=2))


def test_booleans(device):
    a, b = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]], device=device).bool()
    assert ops.add(a, b).tolist() == [False, True, True, True]
    assert ops.mul(a, b).tolist() == [False, False, False, True]
    assert ops.fill(a, True).all()


@pytest.mark.skipif(not hasattr(torch, "uint16"), reason="this torch has no wide unsigned types")
@pytest.mark.parametrize("bits", [16, 32, 64])
def test_wide_unsigned_types_wrap(device, bits):
    dtype, top = getattr(torch, f"uint{bits}"), 2**bits - 1
    a = torch.tensor([top, 5, 0], dtype=dtype).to(device)
    b = torch.tensor([2, 7, 1], dtype=dtype).to(device)
    assert ops.add(a, b).tolist() == [1, 12, 1]
    assert ops.add(a, b, 3).tolist() == [5, 26, 3]
    assert ops.add(b, top).tolist() == [1, 6, 0]
    assert ops.sub(a, b).tolist() == [top - 2, top - 1, top]
    assert ops.mul(a, b).tolist() == [top - 1, 35, 0]
    assert ops.cat([a, b]).tolist() == [top, 5, 0, 2, 7, 1]
    assert ops.copy(a).tolist() == [top, 5, 0]
    assert ops.fill(a, top).tolist() == [top] * 3
    assert ops.fill(a, 2.9).tolist() == [2] * 3
    assert ops.cast(a, dtype=torch.float64).tolist() == [float(top), 5, 0]
    assert ops.cast(torch.tensor([3.7], device=device), dtype=dtype).tolist() == [3]
    with pytest.raises(ValueError, match="overflow"):
        ops.fill(a, top + 1)


def test_integer_division(device):
    a, b = torch.tensor([[7, -7], [2, 2]], device=device)
    assert ops.div(a, b, torch.empty_like(a)).tolist() == [3, -3]
    assert ops.div(a, b, "floor").tolist() == [3, -4]
    assert ops.div(a, b).tolist() == [3.5, -3.5]
    assert ops.div(a, b, torch.empty(2, device=device)).tolist() == [3.5, -3.5]


def test_promotion_follows_the_default_dtype(device):
    a = torch.tensor([1, 2], device=device)
    assert ops.mul(a, 0.5).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert ops.mul(a, 0.5).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert ops.mul(a, 2).dtype is torch.int64


def test_fill_converts_a_float_for_integers(device):
    x = torch.zeros(3, dtype=torch.int32, device=device)
    assert ops.fill(x, 2.7).tolist() == [2] * 3
    assert ops.fill(x, torch.tensor(-3.5)).tolist() == [-3] * 3


def test_double_and_complex_products(device):
    for dtype in (torch.float64, torch.complex128):
        a, b, c = torch.randn(3, 6, 6, dtype=dtype, device=device)
        torch.testing.assert_close(ops.gemm(a, b, c, 2, 3, True), 2 * a.T @ b + 3 * c)


def test_host_scalars_and_copies_across_devices(device):
    x = torch.arange(4.0, device=device)
    assert ops.add(x, torch.tensor(2.0)).tolist() == [2, 3, 4, 5]
    assert ops.sub(torch.tensor(2.0), x).tolist() == [2, 1, 0, -1]
    assert ops.copy(x, out=torch.empty(4)).tolist() == [0, 1, 2, 3]
    assert ops.copy(torch.ones(4), out=x).tolist() == [1] * 4
