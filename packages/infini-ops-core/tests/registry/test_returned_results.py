"""An implementation may return its results in place of writing its outputs."""

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops import testing
from infini.ops.plugin import Implementation
from support import DEVICES, pinned

SLOT = pinned(21)


def add_and_norm(input, residual, weight, eps):
    return ops.add_rms_norm(input, residual, weight, eps, implementation_index=8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("silu", lambda input, out: torch.nn.functional.silu(input)),
        ("silu", lambda input: torch.nn.functional.silu(input, inplace=False)),
        ("silu", lambda input: (torch.nn.functional.silu(input), "more")),
        ("add_rms_norm", add_and_norm),
        ("add_rms_norm", lambda *arguments: list(add_and_norm(*arguments[:4]))),
    ],
)
def test_it_conforms_and_is_timed(install, device, name, run):
    install("acme", Implementation(name, 21, run, schema_version=1), device_type=device)
    testing.assert_conforms(*testing.subjects("acme"))
    x = torch.randn(4, 8, device=device)
    arguments = (x,) if name == "silu" else (x, x, x[0])
    assert 21 in ops.explain(getattr(ops, name), *arguments).timings
    assert_close(*(getattr(ops, name)(*arguments, config=pinned(slot)) for slot in (8, 21)))


def test_a_new_result_is_handed_on_without_a_copy(install):
    addresses = []

    def relu(input):
        result = input.relu()
        addresses.append(result.data_ptr())
        return result

    install("acme", Implementation("relu", 21, relu))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert ops.relu(torch.ones(3), config=SLOT).data_ptr() == addresses[-1]


@pytest.mark.parametrize(
    "share", [lambda t: t, lambda t: t[:], torch.Tensor.detach, lambda t: (t,)]
)
def test_a_buffer_or_an_input_is_copied(install, share):
    buffer = torch.empty(3)
    install(
        "acme",
        Implementation("relu", 21, lambda input: share(buffer.copy_(input.relu()))),
        Implementation("cast", 21, lambda input, out: share(input)),
    )
    x = torch.ones(3)
    first, second = ops.relu(x, config=SLOT), ops.relu(2 * x, config=SLOT)
    assert (first.tolist(), second.tolist()) == ([1] * 3, [2] * 3)
    ops.cast(x, dtype=x.dtype, config=SLOT).zero_()
    assert x.tolist() == [1] * 3


@pytest.mark.parametrize(
    "junk", [lambda x, out: x, lambda x, out: torch.zeros(7), lambda x, out: out.view(-1), max]
)
def test_what_a_writer_returns_is_ignored(install, junk):
    def relu(input, out):
        out.copy_(input.relu())
        return junk if junk is max else junk(input, out)

    install("acme", Implementation("relu", 21, relu))
    x = torch.randn(2, 3)
    for _ in range(2):
        assert_close(ops.relu(x, config=SLOT), x.relu())


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda input: input[0], r"returned shape \[3\] for `out`, which has shape \[2, 3\]"),
        (lambda input: None, "must return its result"),
    ],
)
def test_a_result_that_does_not_fit_raises(install, run, message):
    install("acme", Implementation("relu", 21, run))
    with pytest.raises(ops.InfiniOpsError, match=f"`relu` failed in slot 21: .*{message}"):
        ops.relu(torch.ones(2, 3), config=SLOT)
