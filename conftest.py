"""Set-up that the tests of every package share."""

import os

import pytest
import torch

import infini.ops as ops
from infini.ops import _native
from infini.ops._dispatch import selection

pytest_plugins = ["support.fixtures"]


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU; see `ci/gpu`"))


@pytest.fixture(autouse=True)
def tuning_path(tmp_path, monkeypatch):
    """Each test starts with no plans, no settings and a tuning file of its own."""
    for name in [name for name in os.environ if name.startswith("INFINI_OPS_")]:
        monkeypatch.delenv(name)
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("INFINI_OPS_TUNING_PATH", str(path))
    _native.drop_all_plans()
    selection._warned_pins.clear()
    torch.manual_seed(0)
    yield path
    ops.tuning.flush()
