"""What a launch is compiled for, and what it only passes."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import infini.ops as ops
from infini.ops._native import Lowered
from infini.ops.plugin.triton import Specialized
from infini.ops.tuning._queries import describe_call

SOURCE = SimpleNamespace(is_constexpr=str.isupper, implied=())
VECTOR = torch.ones(9)


def lower(input=VECTOR, other=2, **arguments):
    call, _ = describe_call(ops.div, (input, other), {"rounding_mode": "floor"})
    return Lowered(call, SOURCE, arguments)


def test_launches_that_need_other_code_never_share_a_specialization():
    values = [None, True, 5, 5.0, [], [5], [5, 5], "input", "rounding_mode"]
    values += [Specialized(0), Specialized(1), Specialized(32), Specialized(32, 8)]
    constants = [None, "None", True, 1, 1.0, "1", 0.0, -0.0, 1 << 70, 1 << 71, (1, 2), "1,\nY=2"]
    launches = [
        *(lower(x=value) for value in values),
        *(lower(X=value) for value in constants),
        *(lower(tensor, x="input") for tensor in (VECTOR[1:], VECTOR.half(), VECTOR.int())),
        lower(y=5),
        lower(X=1, Y=2),
    ]
    for a, b in itertools.combinations(launches, 2):
        assert a.specialization() != b.specialization(), (a.leaves(), b.leaves())


def test_lengths_and_numbers_are_only_passed():
    first = lower(VECTOR, 2, x="input", y="other", n=1, step=Specialized(32), z=[3, 0.5])
    second = lower(VECTOR[4:], 0.5, x="input", y="other", n=64, step=Specialized(48), z=(0, 2.0))
    assert first.specialization() == second.specialization()
    assert second.leaves() == {
        "x": ("*fp32", 16, None, 0),
        "y": ("fp32", 1, None, 1),
        "n": ("i64", 1, 64, -1),
        "step": ("i64", 16, 48, -1),
        "z": [("i64", 1, 0, -1), ("fp32", 1, 2.0, -1)],
    }


@pytest.mark.parametrize(
    ("input", "value", "reason"),
    [
        (VECTOR.cfloat(), "input", "torch.complex64, which Triton lacks"),
        (VECTOR, [[1]], "not list"),
        (VECTOR, Specialized(8, 0), "`multiple` must be positive"),
    ],
)
def test_what_triton_cannot_take_is_refused(input, value, reason):
    with pytest.raises(ops.InfiniOpsError, match=reason):
        lower(input, x=value)
