"""`as_vendor.py NAME ARGUMENT...` runs `infini-ops` with backend NAME on an NVIDIA GPU."""

import importlib
import sys
import types

import torch

import infini.ops as ops
from infini.ops._registry.registry import REGISTRY


def pose_as(name):
    if name == "metax":
        torch.version.maca = "3.0"
    elif name == "corex":
        torch.corex = True
    else:  # No device can be named `musa` here, so this one is `cuda`.
        torch.musa = types.SimpleNamespace(is_available=lambda: False)
        importlib.import_module("infini_ops_" + name.replace("-", "_")).DEVICE_TYPE = "cuda"


def show_slots(name):
    """Prints the device's owner, its default slot, and whether slots 0 and 10 add."""
    pose_as(name)
    x = torch.randn(64, 64, device="cuda")
    default = ops.explain(ops.add, x, x, config=ops.Config(auto_select=False))
    sums = [ops.add(x, x, config=ops.Config(implementation_index=i, strict=True)) for i in (0, 10)]
    owner = REGISTRY.platform(x.device).owner.name
    print(owner, default.implementation_index, *(total.equal(x + x) for total in sums))


if __name__ == "__main__":
    pose_as(sys.argv.pop(1))
    importlib.import_module("infini.ops._cli").app()
