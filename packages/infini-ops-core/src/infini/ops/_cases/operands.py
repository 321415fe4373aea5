"""Generated stand-ins for a call's tensors. The caller's own may hold zeros or NaN."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from infini.ops._cases.values import kind_of_values, random_values
from infini.ops._native import ALIGNMENT, misalignment
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Kind, Parameter, Values
from infini.ops.declare._sizes import span_bytes

# Larger tensors repeat this many random values. A prime, so that no row repeats another soon.
_PICKS = 8
_PERIOD = 65537
_WORD = 8
_LINE_BYTES = 128
# A stand-in keeps its strides if it spans no more than this, or this many times its elements.
_SMALL_SPAN_BYTES = 1 << 20
_MAX_SPREAD = 8


def _closed_up(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> list[int]:
    """Each gap as small as it can be while it stays one, and as aligned."""
    closed, covered, reach = list(strides), 1, 1
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        size, stride = shape[dim], strides[dim]
        if size == 1 or stride == 0:
            continue
        if stride < reach:  # Its dimensions are tangled.
            return list(strides)
        unit = max((_LINE_BYTES if covered * itemsize >= _LINE_BYTES else ALIGNMENT) // itemsize, 1)
        gap = (stride - covered - 1) % unit + 1 if stride > covered else 0
        closed[dim] = covered + gap
        covered, reach = covered + (size - 1) * closed[dim], reach + (size - 1) * stride
    return closed


def compact_strides(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Sequence[int]:
    """For a stand-in, which need not span the matrix that a column was cut from."""
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if span * itemsize <= _SMALL_SPAN_BYTES or span <= _MAX_SPREAD * math.prod(shape):
        return strides
    return _closed_up(shape, strides, itemsize)


def compacted(tensor: torch.Tensor) -> torch.Tensor:
    strides = compact_strides(tensor.shape, tensor.stride(), tensor.element_size())
    return tensor if strides == tensor.stride() else tensor.as_strided(tensor.shape, strides)


def distinct_elements(target: torch.Tensor, values: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A view of `target` that can be written though it is expanded, and what to write to it."""
    first = tuple(slice(None if stride else 1) for stride in target.stride())
    values = values if torch.is_tensor(values) else torch.as_tensor(values, device="cpu")
    part = values.expand(target.shape)[first]
    return target[first], part.to(target.device, target.dtype)


def _as_number(valid: Any, model: Any) -> Any:
    """Keeps the argument's type, which the candidates are prepared for."""
    return type(model)(valid.flatten()[0].item() if isinstance(valid, torch.Tensor) else valid)


def as_type(kind: type, number: float) -> Any:
    """A fraction does not become 0, which a kernel that misreads it would see too."""
    return math.ceil(number) if kind is int else kind(number)


def retyped(call: Call) -> Iterator[tuple[Any, ...]]:
    """Its arguments with an integer for a real number, or the reverse. Not all may be valid."""
    for position, parameter in enumerate(call.declaration.canonical):
        if parameter.trials and type(number := call.arguments[position]) in (int, float):
            largest = max(filter(None, parameter.trials), key=abs, default=1)
            other = as_type(float if type(number) is int else int, largest)
            yield (*call.arguments[:position], other, *call.arguments[position + 1 :])


def copies_values(call: Call, parameter: Parameter, tensor: torch.Tensor) -> bool:
    """Whether its stand-in holds the caller's values, which are valid for these shapes alone."""
    if parameter.is_output:
        return False
    return kind_of_values(call.declaration, parameter, tensor.dtype) is Values.GIVEN


def _is_latent(call: Call, position: int) -> bool:
    """Whether that cache is only read, and is the first part of each row of the one before."""
    keys, values = call.arguments[position - 1], call.arguments[position]
    if not (torch.is_tensor(keys) and torch.is_tensor(values)):
        return False
    is_view = (keys.data_ptr(), keys.stride()) == (values.data_ptr(), values.stride())
    is_narrower = keys.shape[:-1] == values.shape[:-1] and values.shape[-1] < keys.shape[-1]
    return is_view and is_narrower and not call._writes(call.declaration.canonical[position])


class _Input(NamedTuple):
    buffer: torch.Tensor
    block: torch.Tensor  # Repeated, it fills the buffer.
    is_written: bool


class Operands:
    """Tensors with the call's shapes, strides, dtypes and alignment, from our own generator."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._inputs: list[_Input] = []
        self._generator = torch.Generator().manual_seed(0)
        self._values: list[Any] = []
        self._valid: list[tuple[torch.Tensor, torch.Tensor]] = []
        declaration = call.declaration
        for parameter, value in zip(declaration.canonical, call.arguments, strict=True):
            if parameter.kind is Kind.TENSORS and value is not None:
                value = tuple(self._stand_in(tensor, parameter) for tensor in value)
            elif parameter.is_paged and _is_latent(call, len(self._values)):
                value = self._values[-1][..., : value.shape[-1]]
            elif isinstance(value, torch.Tensor):
                value = self._stand_in(value, parameter)
            self._values.append(value)
        for name, valid in declaration.valid_values(self._generator, *call.arguments).items():
            self._set(declaration.positions[name], valid)
        self.restore()
        self._checksums = self._checksum()

    def _stand_in(self, model: torch.Tensor, parameter: Parameter) -> torch.Tensor:
        size = model.element_size()
        offset = misalignment(model) // size
        count = -(-(offset + max(span_bytes(model) // size, 1)) // _WORD) * _WORD
        buffer = torch.empty(count, dtype=model.dtype, device=model.device)
        tensor = buffer.as_strided(model.shape, model.stride(), offset)
        if not parameter.is_output:
            kind = kind_of_values(self._call.declaration, parameter, model.dtype)
            block = random_values(min(count, _PERIOD), model.dtype, self._generator, kind)
            as_bytes = (t.view(torch.uint8) if size == 1 else t for t in (buffer, block))
            buffer, block = as_bytes
            self._inputs.append(
                _Input(buffer, block.to(model.device), self._call._writes(parameter))
            )
            if kind is Values.GIVEN:
                self._valid.append(distinct_elements(tensor, model))
        return tensor

    def _set(self, position: int, valid: Any) -> None:
        target = self._values[position]
        if isinstance(target, torch.Tensor):
            self._valid.append(distinct_elements(target, valid))
        elif target is not None:
            self._values[position] = _as_number(valid, target)

    def restore(self, written_only: bool = False) -> None:
        for buffer, block, is_written in self._inputs:
            if is_written or not written_only:
                whole = len(buffer) // len(block) * len(block)
                buffer[:whole].view(-1, len(block)).copy_(block)
                if whole < len(buffer):
                    buffer[whole:].copy_(block[: len(buffer) - whole])
        for target, values in () if written_only else self._valid:
            target.copy_(values)

    def make_typical(self) -> bool:
        """Gives them the values to time on. False if they had those already."""
        declaration = self._call.declaration
        typical = declaration.typical_values(self._generator, *self._call.arguments)
        for name, values in typical.items():
            self._set(declaration.positions[name], values)
        if typical:
            self.restore()
            self._checksums = self._checksum()
        return bool(typical)

    def _checksum(self) -> list[int]:
        return [int(i.buffer.view(torch.int64).sum()) for i in self._inputs if not i.is_written]

    def are_intact(self) -> bool:
        """Those that the call only reads."""
        return self._checksum() == self._checksums

    def trials(self) -> list[tuple[Any, ...]]:
        """The arguments once for each of the trial values of their numbers."""
        parameters = self._call.declaration.canonical
        varied = {
            position: parameter.trials
            for position, parameter in enumerate(parameters)
            if parameter.trials and isinstance(self._values[position], int | float | complex)
        }
        trials = []
        for trial in range(max(map(len, varied.values()), default=1)):
            arguments = list(self._values)
            for position, options in varied.items():
                if (number := options[trial % len(options)]) is not None:
                    arguments[position] = as_type(type(arguments[position]), number)
            trials.append(tuple(arguments))
        return trials


def with_valid_values(call: Call) -> Call:
    """Writes indices and lengths that suit its shapes to the call's own tensors."""
    declaration, arguments = call.declaration, list(call.arguments)
    generator = torch.Generator().manual_seed(0)
    valid_values = declaration.valid_values(generator, *arguments)
    for name, valid in {
        **valid_values,
        **declaration.typical_values(generator, *arguments),
    }.items():
        position = declaration.positions[name]
        if isinstance(target := arguments[position], torch.Tensor):
            torch.Tensor.copy_(*distinct_elements(target, valid))
        elif target is not None:
            arguments[position] = _as_number(valid, target)
    return call._with(arguments)


def with_cold_weights(call: Call, arguments: Sequence[Any], copies: int) -> list[tuple[Any, ...]]:
    """`arguments`, then sets that differ from it in where their weights lie."""
    sets = [tuple(arguments)]
    for _ in range(copies - 1):
        moved = list(arguments)
        for position, parameter in enumerate(call.declaration.canonical):
            if parameter.is_weight and arguments[position] is not None:
                weight = arguments[position]
                count = weight.storage_offset() + span_bytes(weight) // weight.element_size()
                buffer = weight.as_strided((count,), (1,), 0).clone()
                moved[position] = buffer.as_strided(
                    weight.shape, weight.stride(), weight.storage_offset()
                )
        sets.append(tuple(moved))
    return _with_other_picks(call, sets)


def _with_other_picks(call: Call, sets: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """One routing would find its few experts in the cache, and be only even or uneven."""
    declaration, generator = call.declaration, torch.Generator().manual_seed(1)
    picks = [(i, p.name) for i, p in enumerate(declaration.canonical) if p.picks_weights]
    if not picks:
        return sets
    varied = []
    for index in range(max(len(sets), _PICKS)):
        arguments = list(sets[index % len(sets)])
        valid = declaration.valid_values(generator, *arguments)
        for position, name in picks:
            given = arguments[position]
            arguments[position] = given.new_empty_strided(given.shape, given.stride())
            torch.Tensor.copy_(*distinct_elements(arguments[position], valid[name]))
        varied.append(tuple(arguments))
    return varied
