"""A list of operator calls over buffers. Views are not calls, only ways to read a buffer."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Run = Callable[[], list[Tensor]]
_Memory = dict["Buffer", Tensor]


@dataclass(eq=False)
class Buffer:
    """A storage: one that exists apart from the program, or else one that a call makes."""

    device: torch.device
    storage: Callable[[], Any] | None = None
    is_constant: bool = False

    def hold(self, storage: Any, is_weak: bool = False) -> Buffer:
        self.storage = weakref.ref(storage) if is_weak else lambda: storage
        return self


class Value(NamedTuple):
    """A tensor."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, buffer: Buffer) -> Value:
        offset = int(tensor.storage_offset())
        return cls(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, self.reshaped(self.shape).strides, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    def reshaped(self, shape: Sequence[int]) -> Value:
        """Of one that is dense."""
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return self._replace(shape=tuple(shape), strides=strides)

    def over(self, storage: Any) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=self.buffer.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


def values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, list):
        yield from (item for item in argument if isinstance(item, Value))


@dataclass(eq=False)
class Node:
    """A call of one of ATen's overloads, or of one of our operators."""

    function: Any
    arguments: dict[str, Any]
    results: list[Value | None]  # `None` for one that is not new.
    writes: tuple[Buffer, ...] = ()

    @property
    def reads(self) -> list[Buffer]:
        buffers = []
        for given in self.arguments.values():  # Each rule asks each node, so this avoids calls.
            if type(given) is Value:
                buffers.append(given.buffer)
            elif type(given) is list:
                buffers += [value.buffer for value in values_in(given)]
        return buffers

    @property
    def makes(self) -> list[Buffer]:
        return [value.buffer for value in self.results if value]


@dataclass
class Program:
    nodes: list[Node]
    results: list[Value]

    def bound(self, before: Mapping[int, Callable[[], None]] = {}) -> Run:
        """What runs it. That holds the weights, which the program itself does not.

        `before` has what to call ahead of some nodes, by their places.
        """
        made = {value.buffer: value for node in self.nodes for value in node.results if value}
        last_use = {buffer: node for node in self.nodes for buffer in (*node.makes, *node.reads)}
        for value in self.results:
            last_use.pop(value.buffer, None)
        calls: list[tuple[Any, ...]] = []
        for index, node in enumerate(self.nodes):
            if index in before:
                calls.append((before[index], {}, [], [], set()))
            getters = {name: _getter(given, made) for name, given in node.arguments.items()}
            fixed, varying = {}, []
            for name, getter in getters.items():
                if any(value.buffer in made for value in values_in(node.arguments[name])):
                    varying.append((name, getter))
                else:
                    fixed[name] = getter({})
            targets = [value and value.buffer for value in node.results]
            done = {b for b in (*node.makes, *node.reads) if b in made and last_use.get(b) is node}
            calls.append((node.function, fixed, varying, targets, done))
        results = _getter([*self.results], made)

        def run() -> list[Tensor]:
            memory: _Memory = {}
            for function, fixed, varying, targets, done in calls:
                arguments = fixed.copy()
                for name, getter in varying:
                    arguments[name] = getter(memory)
                returned = function(**arguments)
                returned = returned if isinstance(returned, (tuple, list)) else (returned,)
                for target, tensor in zip(targets, returned):  # noqa: B905
                    if target:
                        memory[target] = tensor
                for buffer in done:
                    memory.pop(buffer, None)
            return results(memory)  # type: ignore[no-any-return]

        return run


def _getter(argument: Any, made: dict[Buffer, Value]) -> Callable[[_Memory], Any]:
    if isinstance(argument, list):
        getters = [_getter(item, made) for item in argument]
        return lambda memory: [getter(memory) for getter in getters]
    if not isinstance(argument, Value):
        return lambda memory: argument
    buffer, dtype, *layout = argument
    if buffer.storage is not None:
        tensor = argument.over(buffer.storage())
        return lambda memory: tensor
    if argument == made[buffer]:
        return lambda memory: memory[buffer]
    if dtype is made[buffer].dtype:
        return lambda memory: memory[buffer].as_strided(*layout)  # type: ignore[arg-type]
    return lambda memory: argument.over(memory[buffer].untyped_storage())
