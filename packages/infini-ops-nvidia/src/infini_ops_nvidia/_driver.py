"""The CUDA driver, from Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import torch

_RELAXED_CAPTURE = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def cuda_version() -> int:
    version = ctypes.c_int()
    _driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and wait without ending another thread's graph capture."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _keeps_freed_memory(device: torch.device) -> bool:
    """A replay uses the temporaries that the capture has given back."""

    def allocations() -> object:
        return torch.cuda.memory_stats_as_nested_dict(device)["allocation"]["all"]["allocated"]

    if torch.cuda.get_allocator_backend() != "native":
        return False
    before = allocations()
    torch.empty(1, device=device)  # Torch counts it only while it caches.
    return allocations() != before


@contextlib.contextmanager
def captured(
    device: torch.device, warm_up: Callable[[], object], work: Callable[[], object]
) -> Iterator[Callable[[], object] | None]:
    """Unlike torch's capture, it leaves no memory pool behind and touches no generator."""
    driver, current, side = _driver(), torch.cuda.current_stream(device), _capture_stream(device)
    graph, loaded, handle = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(side.cuda_stream)
    with contextlib.ExitStack() as stack:
        with torch.cuda.stream(side):
            if _keeps_freed_memory(device) and not torch.cuda.is_current_stream_capturing():
                current.synchronize()
                try:
                    warm_up()
                finally:
                    side.synchronize()
                if driver.cuStreamBeginCapture_v2(handle, _RELAXED_CAPTURE) == 0:
                    try:
                        work()
                    finally:
                        if driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0:
                            stack.callback(driver.cuGraphDestroy, graph)
        flags = ctypes.c_uint64(0)
        if not graph or driver.cuGraphInstantiateWithFlags(ctypes.byref(loaded), graph, flags):
            yield None
            return
        stack.callback(driver.cuGraphExecDestroy, loaded)
        stack.callback(current.synchronize)

        def replay() -> None:
            if status := driver.cuGraphLaunch(loaded, ctypes.c_void_p(current.cuda_stream)):
                raise RuntimeError(f"CUDA could not replay the graph: error {status}")

        yield replay
