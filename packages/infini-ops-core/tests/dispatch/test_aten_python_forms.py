"""The forms of torch's Python functions, against those in fp64, on strided arguments."""

import pytest
import torch
from torch.nn import functional

import infini.ops as ops
from support import DEVICES
from support.layouts import LAYOUTS

pytestmark = pytest.mark.filterwarnings("ignore:size_average and reduce", "ignore:.*searchsorted")
each_device = pytest.mark.parametrize("device", DEVICES)
REDUCTIONS = [
    *((None, None, name) for name in ("none", "mean", "sum")),
    *((False, None, "mean"), (True, False, "sum"), (None, True, "none")),
]


def strided(value, device):
    return LAYOUTS["stepped"](value.to(device)).tensor if torch.is_tensor(value) else value


def wide(value):
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def losses(size_average, reduce, reduction):
    """Each one's parameters, in order."""
    x, y, chances, labels = torch.randn(4, 5), torch.randn(4, 5), torch.rand(3, 4, 5), [0, 4, 2, 2]
    labels, legacy = torch.tensor(labels), {"size_average": size_average, "reduce": reduce}
    how = legacy | {"reduction": reduction}
    for weight in (None, chances[2]):
        yield "mse_loss", {"input": x, "target": y, "weight": weight} | how
        rest = {"weight": weight, "reduction": reduction, "delta": 0.4}
        yield "huber_loss", {"input": x, "target": y} | rest
    for weight in (None, chances[2, :, :1]):
        rest = {"target": chances[1], "weight": weight}
        yield "binary_cross_entropy", {"input": chances[0]} | rest | how
    yield "soft_margin_loss", {"input": x, "target": y.sign()} | how
    sets = torch.tensor([[3, 0, -1, 1, 1]] * 4)
    yield "multilabel_margin_loss", {"input": x, "target": sets} | how
    for beta in (0.0, 0.6):
        yield "smooth_l1_loss", {"input": x, "target": y} | how | {"beta": beta}
    rest = {"weight": chances[2, 0], "size_average": size_average, "ignore_index": 2}
    yield "nll_loss", {"input": x, "target": labels} | rest | how
    yield (
        "nll_loss",
        {"input": torch.randn(2, 5, 1, 2), "target": labels.view(2, 1, 2)} | rest | how,
    )
    rest = {"weight": chances[2, 0], "p": 2, "margin": 0.7}
    yield "multi_margin_loss", {"input": x, "target": labels} | rest | how


@each_device
@pytest.mark.parametrize("how", REDUCTIONS, ids=str)
def test_losses(device, how):
    for name, keywords in losses(*how):
        wanted = getattr(functional, name)(**{key: wide(v) for key, v in keywords.items()}).float()
        given = {key: strided(value, device) for key, value in keywords.items()}
        out, operator = LAYOUTS["stepped"](torch.zeros_like(wanted).to(device)), getattr(ops, name)
        for _ in ("bound anew", "remembered"):
            assert operator(*given.values(), out.tensor) is out.tensor
            torch.testing.assert_close(out.tensor.cpu(), wanted, msg=name)
            torch.testing.assert_close(operator(**given).cpu(), wanted, msg=name)
        out.assert_guards_intact()


@each_device
@pytest.mark.parametrize(("reduction", "code"), [("mean", 1), ("sum", 2)])
def test_a_reduced_huber_loss_may_go_to_the_start_of_a_larger_out(device, reduction, code):
    x, y, weight = (strided(torch.rand(3, 4), device) for _ in range(3))
    for scale, rest in ((None, (code,)), (None, (None, reduction)), (weight, (weight, reduction))):
        wanted = functional.huber_loss(wide(x), wide(y), reduction, 0.3, wide(scale)).float()
        for out in (strided(torch.zeros(3, 4), device), torch.zeros(3, 4, device=device)) * 2:
            assert ops.huber_loss(x, y, *rest, 0.3, out.zero_()) is out
            torch.testing.assert_close(out[0, 0], wanted)
    with pytest.raises(ValueError, match="`out` has shape"):
        ops.huber_loss(x, y, code, 0.3, torch.zeros(12, device=device))


def others(device):
    x, y = (
        strided(torch.randint(3, (4, 40)).float(), device),
        strided(torch.randn(40, 4, 2), device),
    )
    line = strided(torch.tensor([5.0, 1, 3, 3]), device)
    order, cube = (
        strided(torch.tensor([1, 2, 3, 0]), device),
        strided(torch.randn(3, 40, 4), device),
    )
    yield "argsort", (x, 1, True, True), wide(x).argsort(dim=1, descending=True, stable=True)
    yield "argsort", (y, 0, False, False), wide(y).argsort(0)
    for a, dims in ((cube, 2), (x, 0), (x, ([0, 1], [1, 0]))):
        yield "tensordot", (a, y, dims), torch.tensordot(wide(a), wide(y), dims).float()
    yield "special_round", (y, 1), wide(y).round(decimals=1).float()
    for flags, place in (((False, False, None), 1), ((True, True, None), 3), ((0, 0, "right"), 3)):
        wanted = torch.tensor(place, dtype=torch.int32 if flags[0] else torch.int64)
        yield "searchsorted", (line, 3.0, order, *flags), wanted
    yield "searchsorted", (line[1:].contiguous(), 2, None, False, False, None), torch.tensor(1)


@each_device
def test_the_others(device):
    for name, arguments, wanted in others(device):
        out = strided(torch.zeros_like(wanted), device)
        assert getattr(ops, name)(*arguments, out) is out
        torch.testing.assert_close(out.cpu(), wanted.cpu(), msg=name)
        torch.testing.assert_close(getattr(ops, name)(*arguments).cpu(), wanted.cpu(), msg=name)


def test_a_call_that_fits_atens_form_keeps_its_meaning():
    x, y = torch.randn(2, 3, 4)
    for stable in (0, False):
        assert torch.equal(ops.argsort(x, stable), x.argsort(-1))
    assert torch.equal(ops.argsort(x, True, 0, True), x.argsort(0, descending=True))
    assert torch.equal(ops.argsort(x, dim=0), x.argsort(0))
    assert torch.equal(ops.mse_loss(x, y, 2), functional.mse_loss(x, y, reduction="sum"))
    assert torch.equal(ops.huber_loss(x, y, 0, 0.5), functional.huber_loss(x, y, "none", 0.5))
    assert torch.equal(ops.tensordot(x, y, [0], [0]), torch.tensordot(x, y, ([0], [0])))


def test_they_have_classes_gradients_and_graphs():
    x, (y, weight), out = torch.randn(6, requires_grad=True), torch.rand(2, 6), torch.zeros(())

    def loss(side):
        return side.mse_loss(x, y, weight=weight) + side.huber_loss(x, y, reduction="sum")

    wanted = torch.autograd.grad(loss(functional), x)
    for function in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(function(ops), x), wanted)
    arguments = (x.detach(), y, weight, None, None, "sum", out)
    made = ops.MseLoss(*arguments)
    assert (ops.explain(made, *arguments).implementation_index, out) == (8, 0)
    assert made(*arguments) is out


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.mse_loss(x, x, reduction="total"), ValueError, "`reduction` must be one of"),
        (lambda x: ops.mse_loss(x, x, x[:1], reduction="sum"), ValueError, "`weight` must have"),
        (lambda x: ops.mse_loss(x, x, x, None, None, "sum", x), ValueError, "`out` has shape"),
        (lambda x: ops.mse_loss(x, x, None, "sum"), TypeError, "no form takes.*size_average=None"),
        (lambda x: ops.argsort(x, dim="last"), TypeError, "no form takes"),
        (lambda x: ops.tensordot(x, x, 3), ValueError, "`dims` must be from 0 to 2"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=rf"^`\w+`: {message}") as caught:
        call(torch.ones(2, 2))
    assert isinstance(caught.value, ops.InfiniOpsError)
