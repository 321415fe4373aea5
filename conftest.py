"""Set-up that the tests of every package share."""

import importlib
import importlib.util
import inspect
import os
import re
import zlib

import pytest
import torch

import infini.ops as ops
from infini.ops import _native
from infini.ops._dispatch import selection
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY

pytest_plugins = ["support.fixtures"]


HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
# Triton settles at import whether it interprets, so a process does one or the other.
INTERPRETS = not HAS_GPU and os.environ.pop("TRITON_INTERPRET", "") != "0"
SKIPS = {
    "gpu": not HAS_GPU and "needs an NVIDIA GPU; see `ci/gpu`",
    "triton": not HAS_TRITON and "needs Triton",
    "ninetoothed": not importlib.util.find_spec("ninetoothed") and "needs NineToothed",
    "interpreted": not INTERPRETS and "this process's Triton compiles, so it cannot interpret",
    "compiled": INTERPRETS and "this process's Triton interprets; set `TRITON_INTERPRET=0`",
}

if HAS_TRITON and INTERPRETS:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        importlib.import_module("triton")


def is_pointless(item):
    """Of an operator that the target lacks, or a slow repeat: the interpreter uses no route."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    target = parameters.get("target")
    return target is not None and (
        target.lacks(parameters.get("name"))
        or (target.is_interpreted and parameters.get("route", "dlpack") != "dlpack")
    )


def is_slow_repeat(item):
    """The interpreter is slow, so its quick run leaves out all but one dtype."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    target = parameters.get("target")
    if target is None or not target.is_interpreted:
        return False
    return parameters.get("dtype", torch.bfloat16) is not torch.bfloat16 or bool(
        item.get_closest_marker("exhaustive_if_interpreted")
    )


def concerns(item, operators):
    """Whether a test's parameters name one of them. Failing that, its code or a constant may."""
    words = set(re.findall(r"\w+", item.nodeid.partition("[")[2]))
    if not words & DECLARATIONS.keys():
        words |= set(re.findall(r"\w+", inspect.getsource(item.function)))
        words |= {v for name, v in vars(item.module).items() if name in words and type(v) is str}
    return bool(words & operators)


if importlib.util.find_spec("infini_ops_nvidia") is None:  # See `ci/test`.
    collect_ignore_glob = ["packages/infini-ops-nvidia/*", "*/test_triton_compiler.py"]


def pytest_addoption(parser):
    parser.addoption("--operator", action="append", help="Only this operator's or family's tests")
    parser.addoption("--shard", default="0/1", help="I/N: run only the Ith of N parts, from 0")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("shard").split("/"))
    if wanted := config.getoption("operator"):
        operators = {declaration.name for declaration in REGISTRY.declarations(wanted)}
        items[:] = [item for item in items if concerns(item, operators)]
    items[:] = [
        item
        for item in items
        if zlib.crc32(item.nodeid.encode()) % shards == shard and not is_pointless(item)
    ]
    for item in items:
        if is_slow_repeat(item):
            item.add_marker(pytest.mark.exhaustive)
        for marker, reason in SKIPS.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test of a slot fails if the slot declined all its calls, and torch's took them."""
    from support import SERVED

    SERVED.clear()
    result = yield
    if SERVED and not any(SERVED):
        pytest.fail("the slot declined every call, so this test showed nothing of it")
    return result


@pytest.fixture(scope="session", autouse=True)
def triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if "TRITON_CACHE_DIR" not in os.environ:
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture(autouse=True)
def interpreter(request, monkeypatch):
    """Gives the CPU a slot 10, or NVIDIA's slot 0, for the tests that ask for it."""
    if request.node.get_closest_marker("emulated"):
        request.getfixturevalue("emulated")
    if not request.node.get_closest_marker("interpreted"):
        yield
        return
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    REGISTRY.forget_platforms()
    yield
    REGISTRY.forget_platforms()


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
