"""One call, on the host for the reference and on the device for a slot."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from infini.ops._cases.judging import Judge, poison
from infini.ops._config import Config
from infini.ops._dispatch import operator_for
from infini.ops._registry.runtime import device_module
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Declaration, Kind
from infini.ops.testing._guarded import Guarded, Layout
from infini.ops.testing._samples import Values
from infini.ops.testing._subjects import Subject

_DELAY_CYCLES = 20_000_000


class Sample:
    """A call on the host, with poisoned outputs, and what it should write."""

    def __init__(self, declaration: Declaration, values: Values) -> None:
        self.call = call = Call(declaration, values, Config())
        self._judges = {call._rounding: Judge(call)}
        for position, result in zip(call.written, self.judge(call._rounding).expected, strict=True):
            if position in call._returned:
                poison(call.arguments[position], result.values)

    def judge(self, rounding: str) -> Judge:
        if rounding not in self._judges:
            self._judges[rounding] = Judge(self.call, rounding)
        return self._judges[rounding]

    def in_place_pairs(self) -> Iterator[tuple[int, int]]:
        """Each input that an output may be, and that output."""
        arguments = self.call.arguments
        for source, parameter in enumerate(self.call.declaration.canonical):
            for target in self.call._returned:
                given, out = arguments[source], arguments[target]
                is_alike = torch.is_tensor(given) and (given.shape, given.dtype) == (
                    out.shape,
                    out.dtype,
                )
                if parameter.in_place and is_alike:
                    yield source, target


class Trial:
    """A sample, laid out on the device."""

    def __init__(
        self, subject: Subject, sample: Sample, layout: Layout, pair: tuple[int, int] | None = None
    ) -> None:
        self._subject, self._sample = subject, sample
        declaration = sample.call.declaration
        self._guarded: dict[int, list[Guarded]] = {}
        arguments = list(sample.call.arguments)
        for position, parameter in enumerate(declaration.canonical):
            value = arguments[position]
            is_list = parameter.kind is Kind.TENSORS and value is not None
            if pair and position == pair[1]:
                self._guarded[position] = self._guarded.pop(pair[0])
                arguments[position] = arguments[pair[0]]
            elif is_list or torch.is_tensor(value):
                placed = [
                    Guarded(t, layout, subject.device) for t in (value if is_list else [value])
                ]
                tensors = [guarded.tensor for guarded in placed]
                self._guarded[position] = placed
                arguments[position] = tensors if is_list else tensors[0]
        extra = [None] * (len(declaration.parameters) - len(arguments))
        self.call = Call(declaration, [*arguments, *extra], Config())

    def run(self, stream: Any = None) -> None:
        keywords = dict(zip(self.call.declaration.positions, self.call.arguments, strict=True))
        config = Config(implementation_index=self._subject.index, strict=True)
        operator_for(self.call.declaration)(**keywords, config=config, stream=stream)

    def run_on_another_stream(self) -> None:
        """The tensors get their values on that stream, behind a delay, so an early launch fails."""
        module, device = device_module(self._subject.device), self._subject.device
        buffers = [guarded.buffer for placed in self._guarded.values() for guarded in placed]
        saved, stream = [buffer.clone() for buffer in buffers], module.Stream()
        for buffer in buffers:
            buffer.zero_()
        ballast = torch.zeros(1 << 20).to(device)
        module.synchronize()
        with module.stream(stream):
            with contextlib.suppress(AttributeError, RuntimeError):  # Not every device can.
                module._sleep(_DELAY_CYCLES)
            ballast.copy_(ballast.clone())
            for buffer, values in zip(buffers, saved, strict=True):
                buffer.copy_(values)
        self.run(stream)
        module.synchronize()

    def fault(self) -> str | None:
        call, written = self.call, {}
        for position, placed in self._guarded.items():
            name = call.declaration.parameters[position].name
            for guarded in placed:
                values, is_intact = guarded.read(position in call.written)
                if not is_intact:
                    return f"it wrote {'outside' if position in call.written else 'to'} `{name}`"
                written[position] = values
        fault = self._sample.judge(call._rounding).fault([written[i] for i in call.written])
        return fault and f"`{fault[0]}` holds a {fault[1]}"
