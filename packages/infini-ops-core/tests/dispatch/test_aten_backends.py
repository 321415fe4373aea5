"""A backend's implementations of ATen's operators."""

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops import testing
from infini.ops.plugin import Implementation
from support import DEVICES, pinned
from support.backends import slowed

SLOT = pinned(21)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def serve(install, calls):
    def register(name, function, **fields):
        def run(*arguments):
            calls.append(name)
            return function(*arguments)

        install("acme", Implementation(name, 21, run), **fields)

    return register


def topk(input, k, dim, largest, sorted, values, indices):
    torch.topk(input, k, dim, largest, sorted, out=(values, indices))


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_pinned_tuned_and_checked(serve, calls, device):
    x = torch.randn(4, 8, device=device)
    assert_close(ops.topk(x, 2)[0], x.topk(2).values)  # This route must not outlast the backend.
    serve("topk", topk, device_type=device)
    assert ops.Topk.active_implementation_indices(device) == [8, 21]
    assert_close(ops.topk(x, 3, 0, config=SLOT), tuple(x.topk(3, 0)))
    values = x.new_empty(4, 2)
    assert ops.topk(x, 2, values=values, config=SLOT)[0] is values
    assert calls == ["topk"] * 2
    choice = ops.explain(ops.topk, x, 2)
    assert (choice.source, [*choice.timings]) == ("tuned", [8, 21])
    ops.tuning.record(ops.topk, x, 2, implementation_index=21)
    assert ops.tuning.lookup(ops.topk, x, 2) == 21
    calls.clear()
    assert_close(ops.topk(x, 2), tuple(x.topk(2)))
    assert calls == ["topk"]
    with pytest.raises(ValueError, match="22 is not a registered slot"):
        ops.topk(x, 2, implementation_index=22)
    testing.assert_conforms(*testing.subjects("acme"))


def test_a_wrong_or_slow_one_is_passed_over(install):
    wrong, slow = lambda x: x.exp() * 1.01, slowed(lambda x, out: torch.exp(x, out=out))
    install("acme", Implementation("exp", 21, wrong), Implementation("exp", 22, slow))
    x = torch.randn(8)
    assert ops.exp(x).equal(x.exp())
    choice = ops.explain(ops.exp, x)
    assert (choice.implementation_index, [*choice.timings]) == (8, [8, 22])
    with pytest.raises(AssertionError, match=r"wrong result.*\(dense: input=float32\[4, 6\]"):
        testing.assert_conforms(testing.subjects("acme")[0])


@pytest.mark.parametrize(
    ("name", "function", "arguments"),
    [
        ("sum.dim_IntList", lambda x, dim, keep, dtype, _: x.sum(dim, keep, dtype=dtype), (0,)),
        ("gather", lambda x, index, dim, *_: x.gather(dim, index), (1, torch.tensor([[2, 0]]))),
        ("clamp", lambda x, least, most, _: x.clamp(least, most), (None, 0.5)),
        ("cumsum", lambda x, dim, dtype, out: x.cumsum(dim, dtype=out.dtype), (1,)),
        ("flip", lambda x, dims, _: x.flip(dims), ([0, 1],)),
        ("sort", lambda x, dim, descending, *_: x.sort(dim, descending), ()),
        ("pow.Tensor_Scalar", lambda x, exponent, _: x**exponent, (2,)),
        ("nonzero", lambda x: x.nonzero(), ()),
        ("masked_select", lambda x, mask: x.masked_select(mask), (torch.tensor(True),)),
        ("unbind_copy", lambda x, dim: [t.clone() for t in x.unbind(dim)], (1,)),
    ],
)
def test_all_kinds_of_overload(serve, calls, name, function, arguments):
    serve(name, function)
    x, plain = torch.randn(3, 4), name.partition(".")[0]
    made, wanted = (
        getattr(ops, plain)(x, *arguments, config=SLOT),
        getattr(torch, plain)(x, *arguments),
    )
    assert_close(made, wanted if torch.is_tensor(wanted) else tuple(wanted))
    assert calls == [name]
    testing.assert_conforms(*testing.subjects("acme"))


def test_one_without_plans_serves_unpinned_only_if_it_is_tested(install, calls):
    def nonzero(x):
        calls.append(x)
        return x.nonzero()[:0]

    install("acme", Implementation("nonzero", 21, nonzero))
    assert (len(ops.nonzero(torch.ones(2))), calls) == (2, [])
    with pytest.raises(AssertionError, match="other shapes"):
        testing.assert_conforms(*testing.subjects("acme"))
    install(
        "tested", Implementation("nonzero", 22, lambda x: x.nonzero() + 7), hardware_tested=True
    )
    assert ops.nonzero(torch.ones(1), torch.zeros(1, 1, dtype=torch.int64)).item() == 7
    assert ops.explain(ops.nonzero, torch.ones(1)).backend == "tested"


def test_torch_takes_what_a_slot_cannot(serve, calls):
    serve("mv", lambda matrix, vector, out: matrix @ vector)
    matrix, x = torch.randn(4, 4), torch.randn(4)
    ops.tuning.record(ops.mv, matrix, x, implementation_index=21)
    leaf, wanted = x.clone().requires_grad_(), matrix @ x
    ops.mv(matrix, leaf).sum().backward()
    assert_close(leaf.grad, matrix.sum(0))
    assert_close(ops.mv(matrix, x, x), wanted)
    with torch.autocast("cpu"):
        assert ops.mv(matrix, x).dtype is torch.mv(matrix, x).dtype
    assert ops.mv(matrix.to("meta"), x.to("meta")).shape == (4,)
    assert calls == []
    with pytest.raises(NotImplementedError, match="slot 21 declines the call: only slot 8 takes"):
        ops.mv(matrix, leaf, config=SLOT)


def test_a_sound_call_does_not_vouch_for_another():
    """From its second time, torch writes the output itself."""
    x, out = torch.randn(3, 4), torch.zeros(4)
    for _ in range(3):
        assert_close(ops.sum(x, 0, out=out), x.sum(0))
        assert_close(ops.neg(x[0], out), -x[0])
    y = torch.ones(4)
    assert [ops.neg(y, y)[0].item() for _ in range(3)] == [-1, 1, -1]
    for call in (lambda: ops.sum(x, 1, out=out), lambda: ops.neg(x[0, :3], out)):
        with pytest.raises(ValueError, match="`out` has shape"):
            call()
    assert out.shape == (4,)
    with pytest.raises(NotImplementedError, match="not differentiable"):
        ops.neg(x[0].clone().requires_grad_(), out)
    buffer = torch.zeros(5)
    with pytest.raises(ValueError, match="overlaps"):
        ops.neg(buffer[1:], buffer[:4])
