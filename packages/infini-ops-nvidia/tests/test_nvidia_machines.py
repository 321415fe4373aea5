"""What the backend makes of other drivers and GPUs, and of devices that only look like NVIDIA's."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch

import infini_ops_nvidia
from infini.ops._registry.plugin import Plugin
from infini.ops._registry.registry import Registry
from infini.ops.plugin import TritonBinary
from infini_ops_nvidia import _builds, _driver, _system
from infini_ops_nvidia._builds import LIBRARY_PATH, Build
from infini_ops_nvidia._triton import CudaTriton

GPU = torch.device("cuda", 0)
LOCAL = [Build(LIBRARY_PATH, 13020, ["80", "90", "ptx"])]
RELEASE = [
    Build(LIBRARY_PATH, 13000, ["80", "90", "100", "120", "ptx"]),
    Build(LIBRARY_PATH, 12080, ["80", "90", "100", "120"]),
]


@pytest.fixture
def plugin(monkeypatch):
    """On a machine where all that CUDA itself can tell is in order."""
    monkeypatch.setattr(_driver, "cuda_version", lambda: 99000)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(_builds, "installed", lambda: RELEASE)
    return Plugin("nvidia", "", lambda: infini_ops_nvidia)


def test_it_claims_nvidias(plugin):
    assert plugin.serves(GPU)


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
    assert not plugin.serves(GPU)
    assert (plugin.failure, f"for {vendor}'s" in plugin.unavailable) == (None, True)


def test_the_library_tells_what_it_was_compiled_to():
    build = next(_builds.installed())
    assert build.cuda >= 12000
    assert {"80", "90", "100", "110", "120", "ptx"} >= set(build.code) > set()


@pytest.mark.parametrize(
    ("builds", "driver", "capability", "cuda", "reason"),
    [
        (RELEASE, 13000, (9, 0), 13000, None),
        (RELEASE, 12020, (8, 9), 12080, None),
        (RELEASE, 12080, (12, 0), 12080, None),
        (RELEASE, 13000, (10, 3), 13000, None),
        (RELEASE, 13000, (14, 0), 13000, None),
        (RELEASE, 11080, (8, 0), 12080, "supports CUDA 11.8, but this wheel needs 12.0"),
        (LOCAL, 12080, (9, 0), 13020, "supports CUDA 12.8, but this wheel needs 13.0"),
        (LOCAL, 13000, (9, 0), 13020, None),
        (LOCAL, 13000, (12, 0), 13020, "its PTX needs CUDA 13.2"),
        (LOCAL, 13020, (12, 0), 13020, None),
        ([Build(LIBRARY_PATH, 13000, ["90", "ptx"])], 13000, (8, 6), 13000, "no code for .* 8.6"),
        ([Build(LIBRARY_PATH, 13000, ["80"])], 13000, (9, 0), 13000, "no code for .* 9.0"),
    ],
)
def test_where_its_kernels_cannot_run_it_warns_and_keeps_the_rest(
    plugin, monkeypatch, request, builds, driver, capability, cuda, reason
):
    monkeypatch.setattr(_builds, "installed", lambda: builds)
    monkeypatch.setattr(_driver, "cuda_version", lambda: driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    _system._triton_runtime.cache_clear()
    request.addfinalizer(_system._triton_runtime.cache_clear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [plugin.serves(GPU), plugin.serves(GPU)] == [True, True]
    assert _builds.for_driver(driver).cuda == cuda
    assert {each.index for each in plugin.implementations} == ({2, 3} if reason else {0, 1, 2, 3})
    for lines in ([str(warning.message) for warning in caught], plugin.notes()):
        assert [bool(re.search(reason or "$^", line)) for line in lines] == [True] * bool(reason)
    answer = plugin.backend.runtime.triton(GPU).load(GPU, TritonBinary(b"", {}, ()))
    assert ("driver is too old" in answer) == (driver // 1000 < cuda // 1000)


@pytest.mark.parametrize(
    ("is_installed", "advice"), [(True, "`nvidia`: the kernels need"), (False, "extra `nvidia`")]
)
def test_a_gpu_with_no_backend_is_warned_of_once(plugin, monkeypatch, is_installed, advice):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    registry = Registry()
    registry._plugins = [plugin] * is_installed
    with pytest.warns(RuntimeWarning, match="no backend for this `cuda` device") as caught:
        owners = [registry.platform(torch.device("cuda", index)).owner for index in (0, 1)]
    assert (owners, len(caught), advice in str(caught[0].message)) == ([None, None], 1, True)


def test_a_triton_kernel_must_fit_the_tensor_memory():
    runtime = CudaTriton(SimpleNamespace())
    assert "not known" in runtime.load(GPU, TritonBinary(b"", {"tmem_size": 512}, ()))
    with pytest.raises(RuntimeError, match="1024 columns of tensor memory"):
        runtime.load(GPU, TritonBinary(b"", {"tmem_size": 1024}, ()))
