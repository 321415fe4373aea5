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
    SETTING = "a real number"  # Unlike a `NUMBER`, it is part of the plan.
    INTEGER = "an integer"
    COUNT = "a whole number"  # Unlike an `INTEGER`, it is not.
    PAIR = "a pair of integers"
    FLAG = "a bool"
    TEXT = "a string"
    DTYPE = "a `torch.dtype`"
    OUTPUT = "a tensor to write to"


class Residence(enum.Enum):
    """Where a tensor may live, beside the call's device."""

    DEVICE = enum.auto()
    HOST_IF_SCALAR = enum.auto()
    HOST_TOO = enum.auto()
    ANYWHERE = enum.auto()


class Accuracy(enum.Enum):
    """Selects the tolerances in `accuracy.py`."""

    EXACT = enum.auto()
    POINTWISE = enum.auto()
    PRODUCT = enum.auto()
    ATTENTION = enum.auto()


class _Settled:
    """Fills its cached properties at once: Dynamo fails on one that is first read in a trace."""

    def __post_init__(self) -> None:
        for name, member in vars(type(self)).items():
            if isinstance(member, cached_property):
                getattr(self, name)


@dataclass(frozen=True, eq=False)
class Parameter(_Settled):
    name: str
    kind: Kind = Kind.TENSOR
    default: Any = REQUIRED
    none_is_default: bool = False
    none_means: Any = None  # What implementations get in place of `None`.
    nullable: bool = False  # Required, but it may be `None`.
    nullable_since: int = 1  # The schema version whose implementations know that.
    keyword_only: bool = False
    mutated: bool = False  # Changed in place.
    # The parameter that must be set for this output to exist, or for this tensor to be changed.
    only_with: str | None = None
    in_place: bool = False  # An output may be exactly this tensor.
    is_paged: bool = False  # Another such cache may be this one, shifted by whole pages.
    residence: Residence = Residence.DEVICE
    is_weight: bool = False  # A model reads it once per step, so it is never in cache.
    # A plan serves every value of a number, so candidates are checked with each of these, and
    # timed with the first.
    trials: tuple[float, ...] = ()

    @cached_property
    def is_required(self) -> bool:
        """Traced code must not compare `default`: a float there may turn symbolic."""
        return self.default is REQUIRED

    @cached_property
    def is_output(self) -> bool:
        return self.kind is Kind.OUTPUT

    @cached_property
    def is_keyed(self) -> bool:
        """Whether another value needs another plan."""
        return self.kind in _KEYED_KINDS


_KEYED_KINDS = (Kind.SETTING, Kind.INTEGER, Kind.PAIR, Kind.FLAG, Kind.TEXT, Kind.DTYPE)


def output(name: str = "out", only_with: str | None = None) -> Parameter:
    return Parameter(name, Kind.OUTPUT, None, only_with=only_with)


def class_name_of(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


class _Named:
    pass


def named(parameters: Sequence[Parameter], values: Sequence[Any]) -> Any:
    """The values as attributes, for operators with too many to list."""
    arguments = _Named()
    for index, parameter in enumerate(parameters):
        setattr(arguments, parameter.name, values[index])
    return arguments


@dataclass(frozen=True, eq=False)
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


class Gradient(NamedTuple):
    """One input's. Autograd then sums it over broadcast dimensions, and converts it."""

    # Takes the output's gradient (a tuple, if there are several), then the canonical arguments.
    formula: Callable[..., Any]
    # The tensors to keep for it. Any other comes with only `shape` and `dim()`.
    reads: tuple[str, ...] = ()


PASSED_ON = Gradient(lambda grad, *_: grad)


class Autocast(NamedTuple):
    """What `torch.autocast` does to the floating-point inputs, other than fp64 ones."""

    lowers: bool = False  # They take its dtype.
    widens_like: str | None = None  # They become fp32 where it does that to this ATen operator's.
    promotes: tuple[str, ...] = ()  # Failing that, these take their common dtype.


Make = Callable[..., torch.Tensor]


@dataclass(frozen=True, eq=False)
class Declaration(_Settled):
    """`infer` takes every parameter; the other functions take the canonical ones, in order."""

    name: str
    summary: str
    parameters: tuple[Parameter, ...]
    # Checks the arguments and describes the outputs that exist. Shapes may be symbolic.
    infer: Callable[..., tuple[Result, ...]]
    # Plain PyTorch, in at least fp32. Returns the new value of each tensor that the call writes,
    # and itself writes nothing.
    reference: Callable[..., tuple[torch.Tensor, ...]]
    # The coarse sizes that a tuning result holds for.
    sizes: Callable[..., Mapping[str, object]]
    flops: Callable[..., int]
    accuracy: Accuracy
    # Keywords of valid calls, from `make(*shape)`, which gives a random tensor.
    samples: Callable[[Make], Iterator[dict[str, Any]]]
    short_forms: tuple[ShortForm, ...] = ()
    schema_version: int = 1
    # What to tune on in place of the arguments, by name: views of less of a cache, or a seed.
    # `None` if no result of the call could be checked.
    substitutes: Callable[..., Mapping[str, Any] | None] = lambda *arguments: {}
    # Values for the generated arguments that are not valid at random, such as indices, by name.
    # Takes a generator on the host first.
    valid_values: Callable[..., Mapping[str, Any]] = lambda generator, *arguments: {}
    # The pages of its `is_paged` caches that a call uses.
    pages: Callable[..., torch.Tensor] | None = None
    # The rest is for calls that give no output. An operator with neither of the first two refuses
    # a gradient.
    gradients: Mapping[str, Gradient] = field(default_factory=dict)
    # Runs in place of any slot when a gradient is needed, for autograd to record.
    recorded: Callable[..., torch.Tensor] | None = None
    autocast: Autocast | None = None

    @cached_property
    def canonical(self) -> tuple[Parameter, ...]:
        """What implementations get. A last `dtype` is keyword-only, and only allocates."""
        last = self.parameters[-1]
        return self.parameters[:-1] if last.kind is Kind.DTYPE else self.parameters

    @cached_property
    def writable(self) -> tuple[tuple[int, bool, int], ...]:
        """Of each tensor that a call may write: its position, `is_output` and `only_with`'s."""
        return tuple(
            (i, p.is_output, self.positions[p.only_with] if p.only_with else -1)
            for i, p in enumerate(self.parameters)
            if p.is_output or p.mutated
        )

    @cached_property
    def keyed(self) -> tuple[int, ...]:
        return tuple(i for i, parameter in enumerate(self.canonical) if parameter.is_keyed)

    @cached_property
    def sequences(self) -> tuple[int, ...]:
        """The positions of the parameters that take a list or a tuple."""
        kinds = (Kind.TENSORS, Kind.PAIR)
        return tuple(i for i, parameter in enumerate(self.parameters) if parameter.kind in kinds)

    def written(self, values: Sequence[Any]) -> list[int]:
        """The positions of the tensors that this call changes, and of its outputs."""
        return [
            position
            for position, is_output, switch in self.writable
            if (is_output or values[position] is not None)
            and (switch < 0 or (values[switch] is not None and values[switch] is not False))
        ]

    def why_newer(self, arguments: Sequence[Any], schema_version: int) -> str | None:
        """What of the call an implementation for that version does not know."""
        for parameter, value in zip(self.canonical, arguments, strict=True):
            if value is None and parameter.nullable_since > schema_version:
                return (
                    f"it was written for schema version {schema_version}, and "
                    f"`{parameter.name}=None` came with {parameter.nullable_since}"
                )
        return None

    def outputs(self, values: Sequence[Any]) -> list[int]:
        return [i for i in self.written(values) if self.parameters[i].kind is Kind.OUTPUT]

    @cached_property
    def positions(self) -> dict[str, int]:
        return {parameter.name: i for i, parameter in enumerate(self.canonical)}

    @property
    def class_name(self) -> str:
        return class_name_of(self.name)

    @property
    def usage(self) -> str:
        words = [p.name if p.is_required else f"{p.name}={p.default!r}" for p in self.parameters]
        if self.parameters[-1].keyword_only:
            words.insert(-1, "*")
        return f"{self.name}({', '.join(words)})"

    def tensors(self, arguments: Sequence[Any]) -> list[tuple[Parameter, torch.Tensor]]:
        found = []
        for parameter, value in zip(self.parameters, arguments, strict=False):
            if isinstance(value, torch.Tensor):
                found.append((parameter, value))
            elif parameter.kind is Kind.TENSORS:
                found += [(parameter, item) for item in value]
        return found

    def bytes_moved(self, arguments: Sequence[Any]) -> int:
        """Each tensor once."""
        return sum(t.numel() * t.element_size() for _, t in self.tensors(arguments))
