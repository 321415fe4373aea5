"""torch_npu and the NPUs of this machine."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from infini.ops import InfiniOpsError
from infini.ops.plugin import Runtime

GET_CANN = "install CANN from https://www.hiascend.com/cann and source its `set_env.sh`"
_OLDEST = "release 26.0: 2.7.1.post4, 2.8.0.post4, 2.9.0.post2, or 2.10.0 and later"

# torch_npu deals out the streams of each priority in turn, from a pool of at most this many.
_POOL_SIZE = 32
_PRIORITIES = (0, -1)


class ForeignStreamError(InfiniOpsError, ValueError):
    pass


@functools.cache
def torch_npu() -> Any:
    return importlib.import_module("torch_npu")


def why_unavailable() -> str | None:
    if importlib.util.find_spec("torch_npu") is None:
        return f"torch-npu is not installed; {GET_CANN}, then `pip install torch-npu`"
    try:
        npu = torch_npu().npu
    except (ImportError, OSError, RuntimeError) as error:
        return f"torch-npu cannot be imported ({error}); {GET_CANN}"
    if not npu.is_available():
        return "torch-npu sees no NPU; check `npu-smi info` and `ASCEND_RT_VISIBLE_DEVICES`"
    return None


def why_too_old() -> str | None:
    """For slot 1. Version numbers follow torch's, so a keyword that came with 26.0 tells better."""
    scatter = getattr(torch.ops.npu, "npu_scatter_pa_kv_cache", None)
    if scatter and any(each.name == "cache_mode" for each in scatter.default._schema.arguments):
        return None
    return f"torch-npu {torch_npu().__version__} is too old; it needs {_OLDEST}"


class NpuRuntime(Runtime):
    def __init__(self) -> None:
        self._streams: dict[int, Any] = {}  # By raw handle.

    def identity(self, device: torch.device) -> Mapping[str, str]:
        version_of = torch_npu().npu.utils.get_cann_version
        return {
            "device": torch_npu().npu.get_device_name(device.index),
            "cann": version_of("CANN"),
            "driver": version_of("DRIVER"),
            "torch_npu": torch_npu().__version__,
        }

    def stream_handle(self, device: torch.device, stream: Any) -> int:
        """Also waits until torch_npu's host thread has launched all that is queued for it.

        Reading `npu_stream` does that, and it is what keeps slot 0's launches in order.
        """
        if not hasattr(stream, "npu_stream"):  # A plain `torch.Stream`.
            stream = torch_npu().npu.Stream(
                stream_id=stream.stream_id,
                device_index=stream.device_index,
                device_type=stream.device_type,
            )
        handle = int(stream.npu_stream)
        self._streams[handle] = stream
        return handle

    @contextlib.contextmanager
    def use(self, device: torch.device, stream: int | None) -> Iterator[None]:
        npu = torch_npu().npu
        with npu.device(device.index):
            own = None if stream is None else self._stream_of(device, stream)
            with npu.stream(own):
                yield

    def _stream_of(self, device: torch.device, handle: int) -> Any:
        """torch_npu's own object: its task queue refuses an `ExternalStream`."""
        npu = torch_npu().npu
        default = npu.default_stream(device)
        if handle in (0, default.npu_stream):
            return default
        for priority in _PRIORITIES:
            if handle not in self._streams:
                for _ in range(_POOL_SIZE):
                    self.stream_handle(device, npu.Stream(device, priority))
        stream = self._streams.get(handle)
        if stream is None or stream.device != device:
            raise ForeignStreamError(
                f"`stream` {handle:#x} is not one of torch_npu's streams on {device}"
            )
        return stream


RUNTIME = NpuRuntime()
