"""Writes docs/slots.md from the backends, with no vendor's SDK. `--check` fails if it is stale."""

from __future__ import annotations

import importlib
import re
import sys
import types
from collections.abc import Iterable
from pathlib import Path

import infini_ops_ascend
import infini_ops_metax
from infini.ops._backends import BUILT_IN
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import Implementation, Library, get_include
from infini_ops_nvidia import _attention, _attention_backward

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/slots.md"
INTRODUCTION = """\
<!-- Written by `ci/slot_table.py`, from the backends. -->
# Slots by operator

Each cell has the [slots](backends.md#slots) that a backend fills. Its README says which calls they
decline. Slot 8 has every operator on every device. `--toolchain` stands for what
[`new-backend`](writing-a-backend.md#a-whole-backend) writes for Iluvatar, Moore Threads and Hygon.

The last column adds to NVIDIA, Cambricon, MetaX and `--toolchain`, given the vendor's own Triton.
Only the CPU's and NVIDIA's slots have [run on their hardware](backends.md#what-has-run-where).
"""
Slots = set[tuple[str, int]]


def listed(implementations: Iterable[Implementation]) -> Slots:
    return {(each.operator, each.index) for each in implementations}


def built(package: str) -> Slots:
    (folder,) = importlib.import_module(package).__path__
    return listed(Library(f"{folder}/lib{package}.so").implementations())


def in_sources(folder: Path) -> Slots:
    """Of a library that only its SDK can build. The tests that build one compare it with this."""
    names: list[str] = []
    for text in map(Path.read_text, folder.glob("*.c[cu]")):
        entries = "".join(re.findall(r"^const Serves [^;]+", text, re.MULTILINE))
        names += re.findall(r"op::(\w+)::kOperator", entries)
        if "{kOperator" in entries:
            names += re.findall(r"^using namespace op::(\w+);", text, re.MULTILINE)
    return {(name, 0) for name in names}


def columns() -> dict[str, Slots]:
    plugins = {name.rpartition(".")[2]: importlib.import_module(name) for name in BUILT_IN}
    core = {name: listed(plugin.infini_ops_implementations()) for name, plugin in plugins.items()}
    del core["pytorch"]
    sys.modules["torch_mlu_ops"] = types.ModuleType("torch_mlu_ops")  # Only its name is needed.
    fused = importlib.import_module("infini_ops_cambricon._fused").IMPLEMENTATIONS
    portable = in_sources(Path(get_include(), "infini_ops/gpu"))
    metax = (listed(part.IMPLEMENTATIONS) for part in infini_ops_metax._SLOT_1.values())
    torchs = *_attention.IMPLEMENTATIONS, *_attention_backward.IMPLEMENTATIONS
    return {
        "CPU": core.pop("cpu"),
        "NVIDIA": built("infini_ops_nvidia") | listed(torchs),
        "Ascend": built("infini_ops_ascend") | listed(infini_ops_ascend._SLOT_1),
        "Cambricon": in_sources(ROOT / "packages/infini-ops-cambricon/csrc") | listed(fused),
        "MetaX": portable.union(*metax),
        "`--toolchain`": portable,
        "With Triton": set().union(*core.values()),
    }


def page() -> str:
    table = columns()

    def cell(operator: str, slots: Slots) -> str:
        return ", ".join(str(index) for name, index in sorted(slots) if name == operator)

    rows = [["Operator", *table], ["---"] * (len(table) + 1)]
    rows += [[f"`{name}`", *(cell(name, s) for s in table.values())] for name in DECLARATIONS]
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    if "--check" not in sys.argv[1:]:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit(f"{PAGE.relative_to(ROOT)} is out of date; run `ci/slot_table.py`")
