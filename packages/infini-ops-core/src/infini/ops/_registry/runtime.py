"""How the core talks to a device: its identity, streams, timer and memory."""

from __future__ import annotations

import contextlib
import functools
import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from infini.ops import _native, _torch_probes
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops._registry.triton_runtime import TritonRuntime

if TYPE_CHECKING:
    from infini.ops.declare._call import Call


def device_module(device: torch.device) -> Any:
    """`torch.cuda` or its like; `None` for the CPU and for a device without one."""
    return None if device.type == "cpu" else getattr(torch, device.type, None)


@functools.cache
def _cycles_per_second(device: torch.device) -> float:
    properties = getattr(device_module(device), "get_device_properties", lambda _: None)
    return 1e3 * float(getattr(properties(device.index), "clock_rate", 0) or 3e6)


class Runtime:
    """Works for any device whose torch module follows `torch.cuda`. Override what differs."""

    def identity(self, device: torch.device) -> Mapping[str, str]:
        """Whatever, when it changes, makes earlier timings worthless."""
        name = getattr(device_module(device), "get_device_name", None)
        return {"device": name(device.index) if name else device.type}

    def is_capturing(self, device: torch.device) -> bool:
        """Whether the current stream is being captured into a graph."""
        probe = getattr(device_module(device), "is_current_stream_capturing", None)
        return bool(probe and probe())

    def stream_handle(self, device: torch.device, stream: Any) -> int:
        """The raw handle of a torch stream."""
        attribute = f"{device.type}_stream"
        if not hasattr(stream, attribute):  # A plain `torch.Stream`.
            stream = device_module(device).Stream(
                stream_id=stream.stream_id,
                device_index=stream.device_index,
                device_type=stream.device_type,
            )
        return int(getattr(stream, attribute if hasattr(stream, attribute) else "native_handle"))

    @contextlib.contextmanager
    def use(self, device: torch.device, stream: int | None) -> Iterator[None]:
        """Makes the device current, and the stream with that raw handle if one is given."""
        module = device_module(device)
        with contextlib.ExitStack() as stack:
            if hasattr(module, "device"):
                stack.enter_context(module.device(device.index))
            if stream is not None and hasattr(module, "ExternalStream"):
                wrapped = (
                    module.ExternalStream(stream, device)
                    if stream
                    else module.default_stream(device)
                )
                stack.enter_context(module.stream(wrapped))
            elif stream is not None and hasattr(module, "default_stream"):
                if stream:
                    raise ArgumentValueError(
                        f"torch cannot switch to a raw {device.type} stream; make `stream` the "
                        "current stream instead"
                    )
                stack.enter_context(module.stream(module.default_stream(device)))
            yield

    def launcher(self, call: Call, kernel: _native.Kernel) -> Callable[..., None]:
        """A library's kernel as a `run`, for a backend that must see each call in Python first."""
        placement, count = _LaunchPlacement(self, call.device).native, len(call.arguments)
        plan = _native.Plan(kernel, count, [], [], placement, [], [], False, False, "", None, None)
        return lambda *arguments: plan.repeat([arguments], 1)

    def measuring(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Surrounds each tuning."""
        return contextlib.nullcontext()

    def time(self, device: torch.device, work: Callable[[], object]) -> float:
        """Seconds from the start of `work` on the current stream until it is done."""
        module = device_module(device)
        if hasattr(module, "Event"):
            start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
            # Left to find the stream, each `record` takes torch 20 microseconds.
            stream = [module.current_stream(device)] if hasattr(module, "current_stream") else []
            start.record(*stream)
            work()
            end.record(*stream)
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3
        synchronize = getattr(module, "synchronize", lambda: None)
        synchronize()
        started = time.perf_counter()
        work()
        synchronize()
        return time.perf_counter() - started

    def hold(self, device: torch.device, seconds: float) -> bool:
        """Keeps the current stream busy for at least that long, or returns false.

        Work that is issued meanwhile then runs at the device's own pace, as in a graph.
        """
        module = device_module(device)
        if not (hasattr(module, "_sleep") and hasattr(module, "Event")):
            return False
        module._sleep(1 + int(seconds * _cycles_per_second(device)))  # torch-npu refuses 0.
        return True

    def captured(
        self, device: torch.device, warm_up: Callable[[], object], work: Callable[[], object]
    ) -> contextlib.AbstractContextManager[Callable[[], object] | None]:
        """Gives what replays `work` as a graph on the current stream, or `None`.

        `warm_up` must first run on the stream that is captured. No other thread uses the device.
        """
        return contextlib.nullcontext()

    def has_memory(self, device: torch.device, size: int) -> bool:
        """Whether that many bytes can be allocated; true if there is no telling."""
        module = device_module(device)
        if not hasattr(module, "mem_get_info"):
            return True
        free = module.mem_get_info(device.index)[0]
        if free < size:
            free += module.memory_reserved(device.index) - module.memory_allocated(device.index)
        return bool(free >= size)

    def triton(self, device: torch.device) -> TritonRuntime | None:
        """Return one, and Triton kernels run on the device, those of slot 10 included."""
        return None

    def cache_bytes(self, device: torch.device) -> int:
        """The size of the last-level cache."""
        properties = getattr(device_module(device), "get_device_properties", lambda _: None)
        return int(getattr(properties(device.index), "L2_cache_size", 32 << 20))


class Placement:
    """A runtime bound to one device, with the quickest hooks that torch has for each call."""

    def __init__(self, runtime: Runtime, device: torch.device) -> None:
        self._runtime, self._device = runtime, device
        module, native = device_module(device), torch._C
        self.dlpack_type, self.index = _torch_probes.device_codes[device]
        self.use = functools.partial(runtime.use, device)
        self.is_capturing: Callable[[], bool] = functools.partial(runtime.is_capturing, device)
        if type(runtime).is_capturing is Runtime.is_capturing:
            probe = f"_{device.type}_isCurrentStreamCapturing"
            self.is_capturing = getattr(native, probe, self.is_capturing)
        self.current_stream = self.current_device = None
        if hasattr(module, "current_stream"):
            self.current_stream = getattr(
                native,
                f"_{device.type}_getCurrentRawStream",
                lambda index: runtime.stream_handle(device, module.current_stream(index)),
            )
        if hasattr(module, "device") and hasattr(module, "current_device"):
            self.current_device = getattr(
                native, f"_{device.type}_getDevice", module.current_device
            )
        # Inductor's allocator skips torch's dispatcher. It uses the current device.
        self.empty = _torch_probes.private(
            f"_dynamo.guards._empty_strided_{device.type}", self._empty
        )
        self.native = _native.Placement(self)

    def _empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
        if self._device.type in _torch_probes.DEVICES_WITHOUT_MEMORY:
            return torch.empty(shape, dtype=dtype, device=self._device)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def stream_handle(self, stream: Any) -> int:
        if isinstance(stream, numbers.Integral) and not isinstance(stream, bool):
            if not 0 <= int(stream) < 1 << 64:
                raise ArgumentValueError(f"`stream` is {stream}, which is no stream's handle")
            return int(stream)
        if self._device.type == "cpu" and isinstance(stream, getattr(torch.cpu, "Stream", ())):
            return 0
        if not isinstance(stream, torch.Stream):
            raise ArgumentTypeError(
                f"`stream` must be a torch stream or a raw handle, not {type(stream).__name__}"
            )
        if (stream.device.type, stream.device.index or 0) != (self._device.type, self.index):
            raise ArgumentValueError(
                f"`stream` is on {stream.device}, but the tensors are on {self._device}"
            )
        if self.current_stream is None:
            return 0
        return self._runtime.stream_handle(self._device, stream)

    def is_current(self) -> bool:
        return self.current_device is None or bool(self.current_device() == self.index)

    def on(self, stream: Any) -> contextlib.AbstractContextManager[None]:
        """`use`, for a call's `stream` keyword."""
        handle = None if stream is None else self.stream_handle(stream)
        if self.is_current() and (
            handle is None
            or self.current_stream is None
            or self.current_stream(self.index) == handle
        ):
            return contextlib.nullcontext()
        return self.use(handle)


class _LaunchPlacement(Placement):
    """Asks for the stream again once the workspace is allocated.

    Where torch launches from a host queue, asking empties that queue, which may hold the last
    user of the workspace's memory.
    """

    def _empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
        workspace = super()._empty(shape, strides, dtype)
        if self.current_stream is not None:
            self.current_stream(self.index)
        return workspace
