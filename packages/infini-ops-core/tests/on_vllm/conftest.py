"""These tests run apart from the rest, in vLLM's own environment. See `ci/vllm`."""

import os

import pytest

_ENVIRONMENT = {
    "INFINI_OPS_VLLM": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",
    "OMP_NUM_THREADS": "1",
}


def _is_apart(config):
    return os.path.realpath(config.getoption("confcutdir") or "") == os.path.dirname(
        os.path.realpath(__file__)
    )


def pytest_configure(config):
    if _is_apart(config):
        os.environ.update(_ENVIRONMENT)


def pytest_ignore_collect(config):
    return None if _is_apart(config) else True


@pytest.fixture(scope="session", autouse=True)
def _own_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    os.environ.setdefault("INFINI_OPS_TUNING_PATH", str(folder / "tuning.json"))
    os.environ.setdefault("VLLM_CACHE_ROOT", str(folder))
