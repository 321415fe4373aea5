import ctypes
import itertools

import pytest

import infini.ops as ops
from infini.ops import _native, plugin
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation, Library
from support import EMULATED_LIBRARY, TARGETS, nvidia_library
from support.backends import NATIVE_SLOT, compile_native_backend, compile_recorder, make_backend

_NUMBERS = itertools.count()


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def untuned(tuning_path, monkeypatch):
    """After `tuning_path`, which clears the settings."""
    monkeypatch.setenv("INFINI_OPS_TUNING", "off")


@pytest.fixture(params=["symbols", "dlpack", "attributes"])
def route(request):
    """Each way of reading a tensor and torch's state."""
    try:
        if not _native.use_routes(request.param == "symbols", request.param != "attributes"):
            pytest.skip(f"this torch lacks the {request.param} route")
        yield
    finally:
        _native.use_routes(True, True)


@pytest.fixture
def unreadable(monkeypatch, without_cpu_kernels):
    """The references treat the CPU as a device, whose indices and lengths they cannot read."""
    monkeypatch.setattr("infini.ops._catalog.common.indexing.is_readable", lambda tensor: False)


@pytest.fixture
def without_cpu_kernels(monkeypatch):
    """Leaves slot 8 as the one rival of a made-up backend, so that the winner is known."""
    owner = next(plugin for plugin in REGISTRY.plugins() if plugin.name == "cpu")
    monkeypatch.setattr(owner, "implementations", [])
    REGISTRY.forget_platforms()
    yield
    REGISTRY.forget_platforms()


@pytest.fixture
def emulated(unreadable):
    """NVIDIA's kernels take the CPU's slot 0. Gives what sets the GPU that they find."""
    from infini_ops_nvidia._sampling import with_conversions

    def pose(**facts):
        for name, value in facts.items():
            ctypes.c_int.in_dll(ctypes.CDLL(EMULATED_LIBRARY), f"emulated_{name}").value = value
        _native.drop_all_plans()

    owner = next(plugin for plugin in REGISTRY.plugins() if plugin.name == "cpu")
    owner.implementations = [*map(with_conversions, nvidia_library().implementations())]
    pose(multiprocessors=12, capability=90, trace=0)
    return pose


@pytest.fixture
def install():
    """Registers a made-up backend for one test."""
    modules = []

    def register(*args, **kwargs):
        modules.append(make_backend(*args, **kwargs))
        plugin.register(modules[-1])
        return modules[-1]

    yield register
    for module in modules:
        REGISTRY.unregister(module)


@pytest.fixture
def declare():
    """`ops.declare` under a new name, for one test."""
    before = dict(DECLARATIONS)
    yield lambda **fields: ops.declare(f"acme::op{next(_NUMBERS)}", **fields)
    DECLARATIONS.clear()
    DECLARATIONS.update(before)
    REGISTRY.forget_platforms()


@pytest.fixture(scope="session")
def native_path(tmp_path_factory):
    return compile_native_backend(tmp_path_factory.mktemp("native") / "libnative.so")


@pytest.fixture(scope="session")
def recorder_path(tmp_path_factory):
    pytest.importorskip("infini_ops_nvidia")
    return compile_recorder(tmp_path_factory.mktemp("recorder") / "librecorder.so")


@pytest.fixture
def offline(recorder_path, monkeypatch, tmp_path):
    """Gives the CPU a slot 10 that compiles for sm_90, from cold caches, and runs nothing."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    from support.offline import Offline

    yield Offline(recorder_path, monkeypatch.setattr)
    REGISTRY.forget_platforms()


@pytest.fixture
def native(install, native_path):
    """Puts the C backend in `NATIVE_SLOT`, and gives its test hooks."""
    install("native", Implementation("add", NATIVE_SLOT, library=Library(str(native_path))))
    return ctypes.CDLL(str(native_path))
