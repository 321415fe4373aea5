"""The fused loss, held to torch's autograd in fp64."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._catalog.training import chunks_of_logits
from support import DEVICES
from support.gradients import assert_near, exact

pytestmark = pytest.mark.usefixtures("untuned")
each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("name", ["cross_entropy_rows"])
def test_rows_in_place_with_impossible_classes_and_padding_of_nan(target, name):
    logits, grad = 30 * target.randn(3, 5000), target.randn(3)
    logits[0, :4500], logits[1] = -torch.inf, torch.nan
    classes = torch.tensor([4999, -100, 0], device=target.device)
    (wide,) = exact(logits[::2])
    wanted = functional.cross_entropy(wide, classes[::2].cpu(), reduction="none")
    losses, _ = target.call(name, logits, classes, grad, logits_grad=logits)
    assert_near(losses[::2], wanted.detach())
    assert_near(logits[::2], *torch.autograd.grad(wanted, wide, grad[::2].cpu().double()))
    assert losses[1] == 0
    assert not logits[1].any()


def plain_loss(x, matrix, target, linear_bias, softcap=0, **options):
    logits = functional.linear(x, matrix, linear_bias)
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    return functional.cross_entropy(logits, target, **options)


def in_chunks(monkeypatch, size):
    for name in ("_CHUNK_BYTES", "_HOST_CHUNK_BYTES"):
        monkeypatch.setattr(chunks_of_logits, name, size)


@each_device
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("is_plain", [True, False])
def test_the_loss_is_torchs_and_its_backward_pass_can_run_again(
    monkeypatch, device, reduction, is_plain
):
    in_chunks(monkeypatch, 3 * 11 * 4)
    shapes = (7, 5), (11, 5), (11,)
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    target, weight = torch.tensor([3, 10, 0, 4, 4, 1, 9]), torch.rand(11)
    options = {"reduction": reduction, "ignore_index": 4}
    options |= {} if is_plain else {"label_smoothing": 0.2, "softcap": 2.0}
    weights = (None, None) if is_plain else (weight.to(device), weight.double())
    x, matrix, bias = tensors
    ours = ops.linear_cross_entropy(
        x, matrix, target.to(device), linear_bias=bias, weight=weights[0], **options
    )
    wide = exact(*tensors)
    theirs = plain_loss(*wide[:2], target, wide[2], weight=weights[1], **options)
    assert_near(ours.detach(), theirs.detach())
    grad = torch.arange(7.0) if reduction == "none" else torch.tensor(0.3)
    wanted = torch.autograd.grad(theirs, wide, grad.double())
    for _ in range(2):
        found = torch.autograd.grad(ours, tensors, grad.to(device), retain_graph=True)
        for pair in zip(found, wanted, strict=True):
            assert_near(*pair)


@each_device
def test_many_chunks_are_summed_in_fp32(monkeypatch, device):
    in_chunks(monkeypatch, 4)
    kind = {"device": device, "dtype": torch.bfloat16}
    matrix, x = torch.zeros(2, 1, **kind, requires_grad=True), torch.full((1024, 1), 2, **kind)
    target = torch.zeros(1024, dtype=torch.int64, device=device)
    ops.linear_cross_entropy(x, matrix, target, reduction="sum").backward()
    assert matrix.grad.flatten().tolist() == [-1024, 1024]


@each_device
def test_a_loss_scale_comes_before_fp16_rounds(device):
    """Unscaled, the gradient of each logit but the target's is 2 ** -27."""
    kind = {"device": device, "dtype": torch.float16}
    x, matrix = torch.ones(4096, 1, **kind), torch.zeros(32768, 1, **kind, requires_grad=True)
    target = torch.arange(4096, device=device)
    (ops.linear_cross_entropy(x, matrix, target) * 65536).backward()
    assert (matrix.grad[4096:] == 4096 * 2**-11).all()


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_no_row_that_counts(rows, reduction):
    x, matrix = torch.randn(rows, 4), torch.randn(5, 4, requires_grad=True)
    target = torch.full((rows,), -100)
    ours = ops.linear_cross_entropy(x, matrix, target, reduction=reduction)
    assert_close(ours, plain_loss(x, matrix, target, None, reduction=reduction), equal_nan=True)
    ours.sum().backward()
    assert not matrix.grad.any()


def test_autocast_lowers_the_products():
    x, matrix = torch.randn(2, 3, 8), torch.randn(5, 8, requires_grad=True)
    target = torch.randint(5, (2, 3))
    with torch.autocast("cpu", torch.bfloat16):
        ours = ops.linear_cross_entropy(x, matrix, target)
        assert_close(ours, plain_loss(x.flatten(0, 1), matrix, target.flatten(), None))
    ours.backward()
    assert matrix.grad.dtype is torch.float32


def test_a_target_that_is_no_class_is_named():
    with pytest.raises(IndexError, match="`target` must be under 5"):
        ops.linear_cross_entropy(torch.ones(1, 4), torch.ones(5, 4), torch.tensor([5]))


@each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("chunks", [1, 4, 9])
def test_16_bit_chunks(monkeypatch, device, dtype, chunks):
    in_chunks(monkeypatch, 2 * 520 * 72 // chunks)
    x, matrix = (torch.randn(rows, 64).div(3).to(device, dtype) for rows in (72, 520))
    target, wide = torch.randint(520, (72,)), exact(x, matrix)
    wanted = torch.autograd.grad(64 * plain_loss(*wide, target, None), wide)
    with ops.profile() as profile:
        loss = ops.linear_cross_entropy(
            x.requires_grad_(), matrix.requires_grad_(), target.to(device)
        )
    assert profile.counts["infini::cross_entropy_rows"] == chunks
    for found, expected in zip(torch.autograd.grad(64 * loss, (x, matrix)), wanted, strict=True):
        assert (found.cpu() - expected).norm() < torch.finfo(dtype).eps * expected.norm()


def test_gradcheck():
    tensors = exact(torch.randn(5, 3), torch.randn(4, 3), torch.randn(4))
    target, options = torch.tensor([3, 0, -100, 1, 1]), {"softcap": 1.5, "label_smoothing": 0.1}
    assert torch.autograd.gradcheck(
        lambda x, w, b: ops.linear_cross_entropy(x, w, target, linear_bias=b, **options), tensors
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_it_compiles_whole(reduction):
    tensors, target = exact(torch.randn(2, 3, 8), torch.randn(5, 8)), torch.randint(5, (2, 3))

    def loss(x, matrix):
        return ops.linear_cross_entropy(x, matrix, target, reduction=reduction).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(*(torch.autograd.grad(side(*tensors), tensors) for side in (compiled, loss)))
