"""`torch.mlu`. Work runs at once, so a stream is only a name."""

import contextlib
import ctypes
import itertools
import threading
import time
import types

import torch

_CNRT = ctypes.CDLL("libcnrt.so")
_PROPERTIES = types.SimpleNamespace(name="Stand-in MLU", major=5, minor=0, multi_processor_count=4)
_QUEUES = itertools.count(0x1000, 0x10)
_PRIVATE_USE = int(torch._C._autograd.DeviceType.PrivateUse1)
_local = threading.local()


class Stream(torch.Stream):
    def __new__(cls, stream_id=None, device_index=0, device_type=_PRIVATE_USE):
        queue = stream_id or next(_QUEUES)
        return super().__new__(
            cls, stream_id=queue, device_index=device_index, device_type=device_type
        )

    @property
    def mlu_stream(self):
        return self.stream_id


class ExternalStream(Stream):
    def __new__(cls, stream_ptr, device=None):
        return super().__new__(cls, stream_ptr)


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed):
            raise RuntimeError("both events need `enable_timing`")
        return (end._seconds - self._seconds) * 1e3


def default_stream(device=None):
    return Stream(0xDEF0)


def current_stream(device=None):
    return getattr(_local, "stream", None) or default_stream()


@contextlib.contextmanager
def stream(stream):
    previous, _local.stream = current_stream(), stream
    try:
        yield
    finally:
        _local.stream = previous


def current_device():
    index = ctypes.c_int()
    _CNRT.cnrtGetDevice(ctypes.byref(index))
    return index.value


@contextlib.contextmanager
def device(index):
    previous = current_device()
    _CNRT.cnrtSetDevice(index)
    try:
        yield
    finally:
        _CNRT.cnrtSetDevice(previous)


def set_device(device):
    _CNRT.cnrtSetDevice(device.index)


def memory_allocated(device=None):
    """It is the host's, and nothing counts it."""
    return 0


def get_device_properties(device):
    return _PROPERTIES


def get_device_capability(device=None):
    return _PROPERTIES.major, _PROPERTIES.minor


def device_count():
    return 1


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def synchronize(device=None):
    pass


def manual_seed_all(seed):
    """Random numbers come from the CPU's generator, which torch seeds itself."""
