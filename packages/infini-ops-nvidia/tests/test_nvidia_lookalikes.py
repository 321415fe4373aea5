"""Other vendors' devices that torch calls `cuda`."""

import pytest
import torch

import infini_ops_nvidia
from infini.ops._registry.plugin import Plugin
from infini_ops_nvidia import _driver


@pytest.fixture
def plugin(monkeypatch):
    """On a machine where all that CUDA itself can tell is in order."""
    monkeypatch.setattr(_driver, "cuda_version", lambda: 99000)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return Plugin("nvidia", "", lambda: infini_ops_nvidia)


def test_it_claims_nvidias(plugin):
    assert plugin.serves(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("vendor", "name", "value"),
    [
        ("Iluvatar", "torch.corex", True),
        ("Iluvatar", "torch.__version__", "2.7.1+corex.4.4.0"),
        ("Hygon", "torch.__hcu_version__", "2.9.0"),
        ("Hygon", "torch.__version__", "2.9.0+das.opt1.dtk2604"),
        ("MetaX", "torch.version.maca", "3.8"),
        ("MetaX", "torch.__version__", "2.10.0+metax3.8.0.7"),
        ("AMD", "torch.version.hip", "6.3"),
    ],
)
def test_it_leaves_the_others_alone(plugin, monkeypatch, vendor, name, value):
    monkeypatch.setattr(name, value, raising=False)
    assert not plugin.serves(torch.device("cuda", 0))
    assert (plugin.failure, f"for {vendor}'s" in plugin.unavailable) == (None, True)
