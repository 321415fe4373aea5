"""A checked call, as implementations see it while a plan is built."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from infini.ops import _native, _torch_probes
from infini.ops._config import Config
from infini.ops._errors import ArgumentValueError
from infini.ops.declare._checking import allocate, check
from infini.ops.declare._declaration import Declaration, Parameter, Result

# A plan is rebuilt once the probe returns anything else.
Guard = tuple[Callable[[], object], object]

_CPU = torch.device("cpu")
_TF32_DTYPES = (torch.float32, torch.complex64)


class Call:
    """One call's arguments: `call["input"]`, or `call.arguments` in canonical order.

    A decision based on it is reused for every call with the same shapes, strides, dtypes,
    alignment and attributes. So it must not depend on the tensors' contents, on whether they
    alias, or on the values of numbers such as `alpha`.
    """

    operator: str
    declaration: Declaration
    arguments: tuple[Any, ...]  # Omitted outputs are allocated.
    written: list[int]  # The positions of the tensors that it writes.
    results: tuple[Result, ...]  # Its outputs as they are computed, before any conversion.
    device: torch.device
    allow_tf32: bool
    deterministic: bool
    extension: Mapping[str, Any] | None

    def __init__(self, declaration: Declaration, values: Sequence[Any], config: Config) -> None:
        self.declaration = declaration
        self.operator = declaration.name
        self.device, self.results = check(declaration, values)
        self.deterministic = _torch_probes.is_deterministic()
        self.extension = config.extension
        self._pin = config.implementation_index

        arguments = list(values[: len(declaration.canonical)])
        self.written = declaration.written(values)
        self._returned = [i for i in self.written if declaration.parameters[i].is_output]
        self._omitted: list[int] = []
        for position, result in zip(self._returned, self.results, strict=True):
            if arguments[position] is None:
                arguments[position] = allocate(result, self.device)
                self._omitted.append(position)
        self._omitted_by_caller = self._omitted
        self._is_empty = True
        for position in self.written:
            self._is_empty &= 0 in arguments[position].shape
            if position not in self._omitted and _native.overlaps_itself(arguments[position]):
                raise ArgumentValueError(
                    f"`{self.operator}`: `{declaration.parameters[position].name}` overlaps itself "
                    "in memory, as an expanded tensor does; pass a contiguous one"
                )
        self.arguments = tuple(arguments)
        self._on_cpu = self.device == _CPU

        self._guards: list[Guard] = []
        self.allow_tf32 = False
        self._rounding = ""  # What torch lets the factors of an fp32 product be rounded to.
        if self.results:
            self._guard_switches(self.results[0])

    def _guard_switches(self, result: Result) -> None:
        is_product = self.declaration.accuracy.is_product
        if result.dtype in _TF32_DTYPES and not self._on_cpu and is_product:
            self._guards.append((_torch_probes.tf32_setting, _torch_probes.tf32_setting()))
            self.allow_tf32 = _torch_probes.allows_tf32()
            self._rounding = "tf32" if self.allow_tf32 else ""
        elif result.dtype is torch.float32 and is_product:
            self._rounding = _torch_probes.cpu_precision()
            if self._rounding:  # A plan that was held to full precision stays right.
                self._guards.append((_torch_probes.cpu_precision, self._rounding))
        # Integers may have been promoted to the default dtype.
        if result.convertible and getattr(self.arguments[0], "dtype", result.dtype) != result.dtype:
            self._guards.append((torch.get_default_dtype, torch.get_default_dtype()))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[self.declaration.positions[name]]

    def _with(self, arguments: Sequence[Any]) -> Call:
        """The same call on stand-ins, with every output given."""
        twin = self._resized(tuple(arguments), self.results)
        twin._omitted, twin._guards = [], []
        return twin

    def _resized(self, arguments: tuple[Any, ...], results: tuple[Result, ...]) -> Call:
        """A checked call that differs from this one in sizes and strides alone."""
        twin = object.__new__(Call)
        twin.__dict__ = self.__dict__.copy()
        twin.arguments, twin.results = arguments, results
        return twin

    def _as_of(self, schema_version: int) -> Call:
        """Without the parameters that were added later."""
        count = sum(p.since <= schema_version for p in self.declaration.canonical)
        if count == len(self.arguments):
            return self
        return self._resized(self.arguments[:count], self.results)

    def _allocating(self) -> Call:
        """For timing stand-ins: its plans allocate what the caller's would."""
        twin = self._with(self.arguments)
        twin._omitted = self._omitted_by_caller
        return twin

    def _writes(self, parameter: Parameter) -> bool:
        return self.declaration.positions[parameter.name] in self.written

    @property
    def _written_tensors(self) -> list[torch.Tensor]:
        return [self.arguments[position] for position in self.written]

    @property
    def _work(self) -> int:
        """Bytes plus operations: a rough measure of how long it takes."""
        declaration = self.declaration
        return declaration.bytes_moved(self.arguments) + declaration.flops(*self.arguments)
