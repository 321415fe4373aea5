"""The one description of an operator, which every other layer reads."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from infini.ops.declare._dtypes import COMMON_DTYPES
from infini.ops.declare._sizes import coarse_shape

if TYPE_CHECKING:
    from infini.ops.declare._call import Call
    from infini.ops.declare._terms import Terms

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
    INTEGERS = "a list of integers"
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
    """How much rounding a result may have: none, that of a few steps, or that of long sums."""

    EXACT = enum.auto()
    POINTWISE = enum.auto()
    PRODUCT = enum.auto()
    ATTENTION = enum.auto()

    @property
    def is_product(self) -> bool:
        return self in (Accuracy.PRODUCT, Accuracy.ATTENTION)


class Values(enum.Enum):
    """What the tuner fills the stand-in of a tensor with."""

    RANDOM = enum.auto()  # Never zero. Integers wider than a byte are small.
    POSITIVE = enum.auto()  # For scales.
    BITS = enum.auto()  # Integers from their whole range, for packed weights.
    GIVEN = enum.auto()  # A copy of the caller's, where no others are known to be valid.
    LIKE_SAMPLES = enum.auto()  # The one of those that the operator's samples suggest.


@cache
def _cached_properties(kind: type) -> list[tuple[str, Callable[[Any], Any]]]:
    return [(n, member.func) for n, member in vars(kind).items() if type(member) is cached_property]


class _Settled:
    """Fills its cached properties at once: Dynamo fails on one that is first read in a trace."""

    def __post_init__(self) -> None:
        for name, compute in _cached_properties(type(self)):  # type: ignore[arg-type]
            vars(self)[name] = compute(self)


@dataclass(frozen=True, eq=False)
class Parameter(_Settled):
    """One of an operator's. The comments in its source explain each field."""

    name: str
    kind: Kind = Kind.TENSOR
    default: Any = REQUIRED
    none_is_default: bool = False
    none_means: Any = None  # What implementations get in place of `None`.
    nullable: bool = False  # Required, but it may be `None`.
    nullable_since: int = 1  # The schema version whose implementations know that.
    # The schema version that added it. An implementation for an earlier one does not get it, and
    # is passed over unless it has its default.
    since: int = 1
    keyword_only: bool = False
    mutated: bool = False  # Changed in place.
    # The parameter that must be set for this output to exist, or for this tensor to be changed.
    only_with: str | None = None
    in_place: bool = False  # An output may be exactly this tensor.
    is_paged: bool = False  # Another such cache may be this one, shifted by whole pages.
    residence: Residence = Residence.DEVICE
    is_weight: bool = False  # A model reads it once per step, so it is never in cache.
    # A plan serves every value of a number, so candidates are checked with each of these, and
    # timed with the first. `None` is the caller's own.
    trials: tuple[float | None, ...] = ()
    values: Values = Values.RANDOM
    any_tie: bool = False  # Indices in this output may choose any of the elements that tie.
    # Judges what is written to it, in place of a tolerance. It takes the finished call, this
    # tensor and the reference's, and returns what is wrong or `None`.
    judge: Callable[[Call, torch.Tensor, torch.Tensor], str | None] | None = None
    picks_weights: bool = False  # It says which weights are read, so timings vary it.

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

    def has_default(self, value: Any) -> bool:
        """Whether that value is it."""
        if self.default is None or isinstance(value, torch.Tensor):
            return value is None
        return bool((tuple(value) if isinstance(value, list) else value) == self.default)


_KEYED_KINDS = (
    *(Kind.SETTING, Kind.INTEGER, Kind.PAIR, Kind.INTEGERS),
    *(Kind.FLAG, Kind.TEXT, Kind.DTYPE),
)


def output(name: str = "out", **fields: Any) -> Parameter:
    """A tensor that the call writes, and allocates if it is omitted."""
    return Parameter(name, Kind.OUTPUT, None, **fields)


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
    """Another library's positional form, as the canonical parameters that it lists."""

    names: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)  # Parameter: the one it repeats.
    # Parameter: the flag among `names`, and its value that asks for a transposed view.
    transposes: Mapping[str, tuple[str, bool]] = field(default_factory=dict)
    # If set, keywords may follow a prefix of at least that many. The last of those is not `None`.
    least: int | None = None


class Result(NamedTuple):
    """An output, before it exists."""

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
    # Its place in the result, where one run of `formula` gives those of several inputs.
    part: int | None = None


class Autocast(NamedTuple):
    """What `torch.autocast` does to the floating-point inputs, other than fp64 ones."""

    lowers: bool = False  # They take its dtype.
    widens_like: str | None = None  # They become fp32 where it does that to this ATen operator's.
    promotes: tuple[str, ...] = ()  # Failing that, these take their common dtype.


class Work(NamedTuple):
    """The least that a call must compute and move."""

    flops: int
    bytes: int


class Case(NamedTuple):
    """A call for `infini-ops bench`."""

    operator: str
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]  # Of random tensors.
    options: Mapping[str, Any] = {}
    role: str = ""  # A word for its label.
    arrange: Callable[..., tuple[Any, ...]] | None = None  # Those tensors as leading arguments.


Make = Callable[..., torch.Tensor]
Run = Callable[..., Any]  # Takes the canonical arguments.


def _coarse_shapes(*arguments: Any) -> dict[str, object]:
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    return {"shapes": ",".join(map(coarse_shape, tensors))}


@dataclass(frozen=True, eq=False, repr=False)
class Declaration(_Settled):
    """All that there is to know of an operator. The comments in its source explain each field.

    Unless they say otherwise, its functions take the arguments in order, outputs included.
    """

    name: str
    summary: str
    parameters: tuple[Parameter, ...]
    # Checks the arguments and describes the outputs that exist. Shapes may be symbolic.
    infer: Callable[..., tuple[Result, ...]]
    # Plain PyTorch, in at least fp32. Returns the new value of each tensor that the call writes,
    # and itself writes nothing.
    reference: Callable[..., tuple[torch.Tensor, ...]]
    # Keywords of valid calls. `make(*shape)` gives a random tensor in each of `dtypes` in turn,
    # and `make(*shape, dtype=...)` in that one.
    samples: Callable[[Make], Iterable[dict[str, Any]]]
    dtypes: tuple[torch.dtype, ...] = COMMON_DTYPES
    details: str = ""  # What its documentation says after `summary`.
    family: str = ""  # A name that it shares with its like, for the command line.
    short_forms: tuple[ShortForm, ...] = ()
    accuracy: Accuracy = Accuracy.PRODUCT
    # The reference keeps 16-bit tensors as they are, so a result from wider ones is right too.
    rounds_midway: bool = False
    # The coarse sizes that a tuning result holds for.
    sizes: Callable[..., Mapping[str, object]] = _coarse_shapes
    # Slot 8 for a call. With none, or `None` from it, the reference runs.
    direct: Callable[[Call], Run | None] | None = None
    as_product: Callable[..., Terms] | None = None  # Takes no output.
    flops: Callable[..., int] = lambda *arguments: 0  # Reads no tensor's contents.
    # For the benchmark: the work, where it is not `flops` and each tensor once; what a torch user
    # would write; and the cases for a device.
    work: Callable[[Call], Work] | None = None
    eager: Callable[[Call], Run | None] | None = None
    cases: Callable[[torch.device], Iterable[Case]] | None = None
    # What to tune on in place of the arguments, by name: views of less of a cache, or a seed.
    # `None` if no result of the call could be checked.
    substitutes: Callable[..., Mapping[str, Any] | None] = lambda *arguments: {}
    # Values for the generated arguments that are not valid at random, such as indices, by name.
    # Takes a generator on the host first.
    valid_values: Callable[..., Mapping[str, Any]] = lambda generator, *arguments: {}
    # Likewise for tensors on which random values check well, but time unlike real ones.
    typical_values: Callable[..., Mapping[str, torch.Tensor]] = lambda generator, *arguments: {}
    # The pages of its `is_paged` caches that a call uses.
    pages: Callable[..., torch.Tensor] | None = None
    # The rest is for calls that give no output. With none of the first three, it has no gradient.
    gradients: Mapping[str, Gradient] = field(default_factory=dict)
    # Runs in place of any slot when a gradient is needed, for autograd to record.
    recorded: Callable[..., torch.Tensor | None] | None = None
    # Its reference is differentiable, and is run again in the backward pass of another slot.
    differentiates_reference: bool = False
    # A call that gives one of these, which default to `None`, has no gradient.
    gradient_excludes: tuple[str, ...] = ()
    # The flag for further outputs that `gradients` read. Those of unused outputs are then `None`.
    gradient_flag: str | None = None
    autocast: Autocast | None = None
    # By schema version: what of a call was refused before it, such as a dtype, or `None`.
    allowances: Mapping[int, Callable[..., str | None]] = field(default_factory=dict)
    # Takes a call's `args` and `kwargs`. If their types make it another operator's, it returns
    # that one's name, `args` and `kwargs`.
    forwards: Callable[..., tuple[str, Sequence[Any], Mapping[str, Any]] | None] | None = None

    def __repr__(self) -> str:
        return f"<declaration {self.usage}>"

    @cached_property
    def schema_version(self) -> int:
        return max(*(max(p.since, p.nullable_since) for p in self.parameters), 1, *self.allowances)

    @cached_property
    def torch_name(self) -> str:
        """In `torch.ops.infini`."""
        return self.name.replace("::", "__")

    @cached_property
    def positional(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.parameters if not p.keyword_only)

    @cached_property
    def canonical(self) -> tuple[Parameter, ...]:
        """What implementations get. A `dtype` that follows an output only allocates that."""
        *others, last = self.parameters
        allocates = last.kind is Kind.DTYPE and last.since == 1 and any(p.is_output for p in others)
        return tuple(others) if allocates else self.parameters

    @cached_property
    def masks(self) -> tuple[int, int]:
        """A bit for each pair, and one for each list of integers."""
        pairs, lists = (
            sum(1 << i for i, p in enumerate(self.parameters) if p.kind is kind)
            for kind in (Kind.PAIR, Kind.INTEGERS)
        )
        return pairs, lists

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
        kinds = (Kind.TENSORS, Kind.PAIR, Kind.INTEGERS)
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
        for version, addition in self._additions(arguments):
            if addition and version > schema_version:
                written = f"it was written for schema version {schema_version}"
                return f"{written}, and {addition} came with {version}"
        return None

    def _additions(self, arguments: Sequence[Any]) -> Iterator[tuple[int, str | None]]:
        for parameter, value in zip(self.canonical, arguments, strict=True):
            if parameter.since > 1 and not parameter.has_default(value):
                yield parameter.since, f"`{parameter.name}`"
            if parameter.nullable_since > 1 and value is None:
                yield parameter.nullable_since, f"`{parameter.name}=None`"
        for version, allowance in self.allowances.items():
            yield version, allowance(*arguments)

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
        ordered = sorted(self.parameters, key=lambda p: p.keyword_only)
        words = [p.name if p.is_required else f"{p.name}={p.default!r}" for p in ordered]
        if len(self.positional) < len(words):
            words.insert(len(self.positional), "*")
        return f"{self.name}({', '.join(words)})"

    def tensors(self, arguments: Sequence[Any]) -> list[tuple[Parameter, torch.Tensor]]:
        found = []
        for parameter, value in zip(self.parameters, arguments, strict=False):
            if isinstance(value, torch.Tensor):
                found.append((parameter, value))
            elif parameter.kind is Kind.TENSORS and value is not None:
                found += [(parameter, item) for item in value]
        return found

    def bytes_moved(self, arguments: Sequence[Any]) -> int:
        """Each tensor once."""
        return sum(t.numel() * t.element_size() for _, t in self.tensors(arguments))
