"""What `new-backend --toolchain` writes, short of building it; see `ci/toolchains`."""

import importlib.metadata
import runpy
import sys
import types

import pytest
import torch
from typer.testing import CliRunner

from infini.ops._cli import app
from infini.ops.plugin import TritonRuntime

MUSA = types.SimpleNamespace(is_available=lambda: True)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.1.0")

    def write(toolchain):
        result = CliRunner().invoke(app, ["new-backend", "acme", "--toolchain", toolchain])
        assert result.exit_code == 0
        return tmp_path / "infini-ops-acme"

    return write


@pytest.mark.parametrize(
    ("toolchain", "mark", "value", "device_type"),
    [
        ("corex", "corex", True, "cuda"),
        ("corex", "__version__", "2.7.1+corex.4.4.0", "cuda"),
        ("musa", "musa", MUSA, "musa"),
        ("hip", "__hcu_version__", "2.9.0", "cuda"),
        ("hip", "__version__", "2.9.0+das.opt1.dtk2604", "cuda"),
    ],
)
def test_it_claims_only_its_vendors_torch(write, monkeypatch, toolchain, mark, value, device_type):
    module = runpy.run_path(write(toolchain) / "src/infini_ops_acme/__init__.py")
    backend = module["infini_ops_backend"]()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "6.3")  # As AMD's has it.
    assert f"torch {torch.__version__} is not" in backend.unavailable()

    monkeypatch.setattr(torch, mark, value, raising=False)
    assert (backend.unavailable(), backend.device_type) == (None, device_type)
    assert (backend.owns(None), backend.hardware_tested) == (True, False)
    assert isinstance(backend.runtime.triton(None), TritonRuntime)
    assert module["infini_ops_implementations"]() == []
    assert "No slot 0" in backend.notes()[0]

    monkeypatch.setattr(getattr(torch, device_type), "is_available", lambda: False)
    assert "sees no" in backend.unavailable()


@pytest.fixture
def toolchain_of(write, monkeypatch):
    pytest.importorskip("hatchling")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "library_hook", None)
    monkeypatch.delitem(sys.modules, "library_hook")

    def toolchain_of(name, **environment):
        for variable, value in environment.items():
            monkeypatch.setenv(variable, value)
        return runpy.run_path(write(name) / "hatch_build.py")["KernelHook"].toolchain(None)

    return toolchain_of


@pytest.mark.parametrize(
    ("name", "architectures", "expected", "warp_size"),
    [
        ("corex", "", "-x ivcore --cuda-path=/sdk --cuda-gpu-arch=ivcore20", 64),
        ("musa", "", "-x musa --offload-arch=mp_31", 32),
        ("musa", "mp_22", "-x musa --offload-arch=mp_22", 128),
        ("hip", "gfx928,gfx936", "-x hip --offload-arch=gfx928 --offload-arch=gfx936", 64),
    ],
)
def test_the_flags_follow_the_architecture(toolchain_of, name, architectures, expected, warp_size):
    sdks = dict.fromkeys(("COREX_HOME", "MUSA_ROOT", "DTK_ROOT"), "/sdk")
    flags = toolchain_of(name, KERNEL_COMPILER="true", KERNEL_ARCH=architectures, **sdks).flags(
        None
    )
    assert " ".join(flags).startswith(expected)
    assert f"-DINFINI_OPS_WARP_SIZE={warp_size}" in flags


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"MUSA_ROOT": "/absent"}, "/absent/bin/mcc is missing; set `MUSA_ROOT`"),
        ({"KERNEL_ARCH": "mp_22,mp_31"}, "of one warp size"),
        ({"KERNEL_ARCH": "mp_99"}, "add any other to `WARP_SIZES`"),
    ],
)
def test_a_build_that_cannot_be_right_is_refused(toolchain_of, environment, message):
    with pytest.raises(RuntimeError, match=message):
        toolchain_of("musa", **environment)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("acme", "give one of"),
        ("acme --toolchain hip --device-type cuda", "give one of"),
        ("acme --toolchain sycl", "one of corex, musa, hip"),
        ("../up --toolchain hip", "lower-case letters"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["new-backend", *arguments.split()])
    assert (result.exit_code, message in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
