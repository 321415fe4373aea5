"""Both slots pass the suite that `infini-ops check` runs."""

import pytest
from vendor_cases import documented_operators

from infini.ops import testing

SUBJECTS = testing.subjects("cambricon")


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_conformance(subject):
    testing.assert_conforms(subject)


@pytest.mark.parametrize("index", [0, 1])
def test_both_slots_are_filled_as_documented(index):
    filled = {subject.operator for subject in SUBJECTS if subject.index == index}
    assert filled == documented_operators("Cambricon", index) != set()
