"""Backends made up for tests."""

import subprocess
import time
import types
from pathlib import Path

import torch

from infini.ops.plugin import Backend, get_include, hookimpl

NATIVE_SLOT = 20
WAIT_ALPHA = 1000
BAD_ALPHA = 1001


def make_backend(name, *implementations, version="1.0", device_type="cpu", **fields):
    module = types.ModuleType(name)
    module.infini_ops_backend = hookimpl(lambda: Backend(name, version, device_type, **fields))
    module.infini_ops_implementations = hookimpl(lambda: implementations)
    return module


def plain_add(input, other, alpha, out):
    torch.add(input, other, alpha=alpha, out=out)


def slowed(run, seconds=0.002):
    def slow_run(*arguments):
        time.sleep(seconds)
        run(*arguments)

    return slow_run


def compile_c(source, target, *flags):
    subprocess.check_call(
        ["cc", "-shared", "-fPIC", f"-I{get_include()}", *flags, source, "-o", target]
    )
    return target


def compile_native_backend(target, *flags):
    return compile_c(Path(__file__).with_name("native_backend.c"), target, *flags)


def compile_recorder(target):
    return compile_c(Path(__file__).with_name("program_recorder.c"), target)


def install_distribution(folder, name, source):
    """Lays out what `pip install` would, for a one-file backend."""
    info = folder / f"{name}-1.2.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[infini_ops.backends]\n{name} = {name}\n")
    (folder / f"{name}.py").write_text(source)
