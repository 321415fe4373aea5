"""The parts of the vLLM plugin that need no vLLM. `ci/vllm` tests the rest."""

import csv
import importlib.metadata
import subprocess
import sys
import zipfile

import pytest
import torch
from typer.testing import CliRunner

import infini.ops as ops
from infini import _ops_vllm
from infini.ops import InfiniOpsError
from infini.ops._cli import app
from infini.ops._integrations.vllm import installing, releases, shards
from support.quantized import KINDS, random_weight


def test_the_entry_points_import_nothing_while_they_are_off():
    code = """
import importlib.metadata, sys
for group in ("vllm.platform_plugins", "vllm.general_plugins"):
    assert importlib.metadata.entry_points(group=group)["infini_ops"].load()() is None
assert not {"infini.ops", "torch", "vllm"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("word", "is_on"), [("1", True), (" True", True), ("0", False), ("", False)]
)
def test_the_switch(monkeypatch, word, is_on):
    monkeypatch.setenv("INFINI_OPS_VLLM", word)
    assert (_ops_vllm.platform() is not None) == is_on


def test_a_mistyped_switch_raises_where_vllm_shows_it(monkeypatch):
    monkeypatch.setenv("INFINI_OPS_VLLM", "yes please")
    assert _ops_vllm.platform()
    with pytest.raises(ValueError, match="`INFINI_OPS_VLLM` is 'yes please'"):
        _ops_vllm.register()


def test_an_untried_release_gets_a_warning_with_the_range():
    assert releases.warning("0.26.0") is releases.warning("0.32.0+cpu") is None
    for version in ("0.25.1", "0.30.0", "0.36.0", "dev"):
        assert f"vLLM {version}. It is written for 0.26.0 to 0.32.0" in releases.warning(version)
        assert ("model runner" in releases.warning(version)) == (version == "0.36.0")


def test_a_wheel_loses_its_kernels_and_its_torch(tmp_path):
    wheel, info = tmp_path / "vllm-0.26.0-cp38-abi3-linux_x86_64.whl", "vllm-0.26.0.dist-info"
    needs = ["torch==2.11.0", "fastapi[standard]<0.137.0", "pillow; extra == 'x'", "pyzmq>=25"]
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in (
            "vllm/a.py",
            "vllm/N=1,K=2.json",
            "vllm/_C.abi3.so",
            f"{info}/WHEEL",
            f"{info}/RECORD",
        ):
            archive.writestr(name, "")
        archive.writestr(f"{info}/METADATA", "".join(f"Requires-Dist: {need}\n" for need in needs))
    copy = installing.without_kernels(wheel, tmp_path)
    assert copy.name == "vllm-0.26.0-py3-none-any.whl"
    with zipfile.ZipFile(copy) as archive:
        names = archive.namelist()
        found = importlib.metadata.PathDistribution(zipfile.Path(archive, f"{info}/"))
        assert found.requires == ["fastapi<0.137.0", "pyzmq>=25"]
        listed = [row[0] for row in csv.reader(found.read_text("RECORD").splitlines())]
        assert listed == names
        assert [name for name in listed if info not in name] == ["vllm/a.py", "vllm/N=1,K=2.json"]


def test_installing_refuses_a_bad_release_and_spares_a_compiled_vllm(tmp_path, monkeypatch):
    monkeypatch.setattr(installing, "_pip", lambda *_: pytest.fail("pip was run"))
    result = CliRunner().invoke(app, ["install-vllm", "--release", "latest"])
    assert (result.exit_code, "not 'latest'" in result.output) == (2, True)
    (tmp_path / "vllm-0.26.0.dist-info").mkdir()
    (tmp_path / "vllm-0.26.0.dist-info/RECORD").write_text("_C.abi3.so,,\n")
    (tmp_path / "_C.abi3.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    result = CliRunner().invoke(app, ["install-vllm"])
    assert (result.exit_code, "its own kernels" in result.output) == (2, True)


@pytest.mark.parametrize("is_stack", [False, True])
def test_parts_in_blocks_of_different_heights_are_joined(is_stack):
    weight = ops.quantize(torch.randn(256, 128), "fp8_block")
    parts = [shards.rows(weight, start, 128) for start in (0, 64)]
    assert [part.block_rows for part in parts] == [128, 64]
    expected = (torch.stack if is_stack else torch.cat)([part.dequantize() for part in parts])
    assert torch.equal(shards.together(parts, is_stack).dequantize(), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ranks", [2, 3])
def test_shares_of_a_weight_hold_its_values(kind, ranks):
    """Their ends fall within blocks and groups."""
    weight = random_weight(kind, 300, 192)
    whole, height, width = weight.dequantize(), 300 // ranks, 192 // ranks
    pieces = [shards.rows(weight, rank * height, height) for rank in range(ranks)]
    assert shards.are_alike(pieces)
    assert torch.equal(shards.together(pieces).dequantize(), whole)
    if weight.order is not None:
        with pytest.raises(InfiniOpsError, match="`down` is in activation order"):
            shards.columns(weight, 0, width, "down")
        return
    pieces = [shards.columns(weight, rank * width, width, "down") for rank in range(ranks)]
    assert torch.equal(torch.cat([piece.dequantize() for piece in pieces], 1), whole)
