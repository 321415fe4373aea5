"""A stand-in for CANN, under the real torch_npu. `compile` makes its libraries."""

import contextlib
import ctypes

import torch


def _library():
    library = ctypes.CDLL("libopapi.so")
    library.TakeLaunchLog.restype = ctypes.c_char_p
    return library


@contextlib.contextmanager
def launches():
    """Yields a list that gets the name and stream of each aclnn launch."""
    torch.npu.synchronize()
    _library().TakeLaunchLog()
    found = []
    yield found
    torch.npu.synchronize()
    lines = _library().TakeLaunchLog().decode().splitlines()
    found += [(name, int(stream)) for name, stream in map(str.split, lines)]


@contextlib.contextmanager
def slow_task_queue(milliseconds=100):
    """Each launch from torch_npu's host thread is late, so one that does not wait overtakes it."""
    one = torch.ones(1).to("npu")
    torch.add(one, one, out=one)  # torch_npu waits for the first task that a queue gets.
    torch.npu.synchronize()
    _library().SetLaunchDelay(milliseconds)
    try:
        yield
    finally:
        _library().SetLaunchDelay(0)
        torch.npu.synchronize()


def live_objects():
    """How many tensors, scalars, lists and executors have been made and not destroyed."""
    torch.npu.synchronize()
    return _library().LiveObjects()


@contextlib.contextmanager
def unrepeatable_executors():
    _library().RefuseRepeats(True)
    try:
        yield
    finally:
        _library().RefuseRepeats(False)
