"""Both slots against the conformance suite."""

import pytest
from ascend_stand_in import fused_operators

from infini.ops import testing

SUBJECTS = testing.subjects("ascend")


def test_both_slots_are_filled():
    assert [sum(subject.index == index for subject in SUBJECTS) for index in (0, 1)] == [13, 18]


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_conforms(subject):
    with fused_operators.calls() as calls:
        testing.assert_conforms(subject)
    # Else slot 8 may have taken every call as it ran. `npu_rms_norm` has no stand-in body.
    assert calls or subject.index == 0 or subject.operator == "rms_norm"
