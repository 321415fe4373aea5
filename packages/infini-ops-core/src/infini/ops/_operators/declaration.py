"""The one description of an operator, which every other layer reads."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

REQUIRED: Any = object()


class Kind(enum.Enum):
    """A parameter's type. The values word error messages."""

    TENSOR = "a tensor"
    TENSORS = "a list of tensors"
    OPERAND = "a tensor or a number"
    NUMBER = "a number"
    INTEGER = "an integer"
    FLAG = "a bool"
    TEXT = "a string"
    DTYPE = "a `torch.dtype`"
    OUTPUT = "a tensor to write to"


class Residence(enum.Enum):
    """Where a tensor may live, beside the call's device."""

    DEVICE = enum.auto()
    HOST_IF_SCALAR = enum.auto()
    ANYWHERE = enum.auto()


class Accuracy(enum.Enum):
    """Selects the tolerances in `accuracy.py`."""

    EXACT = enum.auto()
    POINTWISE = enum.auto()
    PRODUCT = enum.auto()


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind = Kind.TENSOR
    default: Any = REQUIRED
    none_is_default: bool = False
    in_place: bool = False  # An output may be exactly this tensor.
    residence: Residence = Residence.DEVICE
    is_weight: bool = False  # A model reads it once per step, so it is never in cache.
    # A plan serves every value of a number, so candidates are checked with each of these, and
    # timed with the first.
    trials: tuple[float, ...] = ()

    @cached_property
    def is_output(self) -> bool:
        return self.kind is Kind.OUTPUT

    @cached_property
    def is_keyed(self) -> bool:
        """Whether another value needs another plan."""
        return self.kind in (Kind.INTEGER, Kind.FLAG, Kind.TEXT, Kind.DTYPE)


def output(name: str = "out") -> Parameter:
    return Parameter(name, Kind.OUTPUT, None)


@dataclass(frozen=True)
class ShortForm:
    """A positional form of the C++ library, as the canonical parameters it lists."""

    names: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)  # Parameter: the one it repeats.
    # Parameter: the flag among `names`, and its value that asks for a transposed view.
    transposes: Mapping[str, tuple[str, bool]] = field(default_factory=dict)


class Result(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    layout_of: torch.Tensor | None = None  # Allocated in its dimension order, if shaped alike.
    convertible: bool = False  # A given output may have any dtype that this casts to.


Make = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Declaration:
    """`infer` takes every parameter; the other functions take the canonical ones, in order."""

    name: str
    summary: str
    parameters: tuple[Parameter, ...]
    # Checks the arguments and describes the outputs. Shapes may be symbolic.
    infer: Callable[..., tuple[Result, ...]]
    # Plain PyTorch, in at least fp32. Returns the outputs and writes nothing.
    reference: Callable[..., tuple[torch.Tensor, ...]]
    # The coarse sizes that a tuning result holds for.
    sizes: Callable[..., Mapping[str, object]]
    flops: Callable[..., int]
    accuracy: Accuracy
    # Keywords of valid calls, from `make(*shape)`, which gives a random tensor.
    samples: Callable[[Make], Iterator[dict[str, Any]]]
    short_forms: tuple[ShortForm, ...] = ()
    schema_version: int = 1

    @cached_property
    def canonical(self) -> tuple[Parameter, ...]:
        """What implementations get. A last `dtype` is keyword-only, and only allocates."""
        last = self.parameters[-1]
        return self.parameters[:-1] if last.kind is Kind.DTYPE else self.parameters

    @cached_property
    def output_positions(self) -> tuple[int, ...]:
        return tuple(i for i, parameter in enumerate(self.parameters) if parameter.is_output)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {parameter.name: i for i, parameter in enumerate(self.canonical)}

    @property
    def class_name(self) -> str:
        return "".join(word.capitalize() for word in self.name.split("_"))

    @property
    def usage(self) -> str:
        words = [
            p.name if p.default is REQUIRED else f"{p.name}={p.default!r}" for p in self.parameters
        ]
        if len(self.canonical) < len(words):
            words.insert(-1, "*")
        return f"{self.name}({', '.join(words)})"

    def tensors(self, arguments: Sequence[Any]) -> list[tuple[Parameter, torch.Tensor]]:
        found = []
        for parameter, value in zip(self.parameters, arguments, strict=False):
            if isinstance(value, torch.Tensor):
                found.append((parameter, value))
            elif isinstance(value, (list, tuple)):
                found += [(parameter, item) for item in value]
        return found

    def bytes_moved(self, arguments: Sequence[Any]) -> int:
        """Each tensor once."""
        return sum(t.numel() * t.element_size() for _, t in self.tensors(arguments))
