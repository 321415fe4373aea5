"""A case's tensors and attributes, as the keywords of a call."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from infini.ops._bench.files.fields import Field, plain
from infini.ops._bench.job import Tensors
from infini.ops._cases.operands import distinct_elements
from infini.ops._cases.values import sampled_calls
from infini.ops._errors import ArgumentValueError
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._binding import bind
from infini.ops.declare._checking import check
from infini.ops.declare._declaration import Declaration, Kind, Parameter
from infini.ops.declare._dtypes import is_integral

_MAX_ELEMENTS = 1 << 56
_TENSOR_KINDS = (Kind.TENSOR, Kind.OPERAND)


@dataclass(frozen=True)
class TensorSpec:
    path: str  # Of its field.
    name: str = ""
    shape: tuple[int, ...] | None = None  # For an output, both default to the result's.
    dtype: torch.dtype | None = None
    strides: tuple[int, ...] | None = None
    is_transposed: bool = False  # The call gets the view with the last two dimensions swapped.

    def make(self, tensors: Tensors) -> torch.Tensor:
        assert self.shape is not None
        steps = zip(self.shape, self.strides or (), strict=False)
        reach = max(math.prod(n or 1 for n in self.shape), sum(n * step for n, step in steps))
        if reach > _MAX_ELEMENTS:
            raise ArgumentValueError(f"`{self.path}` is too large for any memory; make it smaller")
        tensor = tensors.random(self.shape, self.dtype or torch.float32, self.strides)
        return tensor.mT if self.is_transposed and tensor.dim() > 1 else tensor


@dataclass(frozen=True)
class Generated:
    """A number that the operator's declaration chooses, to suit the tensors."""

    placeholder: int | float


@dataclass(frozen=True)
class SameAs:
    name: str


@dataclass
class Draft:
    declaration: Declaration
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    attributes: dict[str, Field]  # By `plain` name; those not yet taken.
    keywords: dict[str, Any] = field(default_factory=dict)
    is_from_file: bool = True  # Otherwise its arguments mean what they do in Python.
    dtype: torch.dtype = field(init=False)  # Of inputs that name none.

    def __post_init__(self) -> None:
        named = [spec.dtype for spec in self.inputs if spec.dtype]
        floats = [dtype for dtype in named if dtype.is_floating_point]
        takes_indices = bool(_index_dtypes(self.declaration))
        self.dtype = [*(floats if takes_indices else named), torch.float32][0]

    def take(self, *names: str) -> Field:
        """The attribute under one of these names."""
        for name in names:
            if plain(name) in self.attributes:
                return self.attributes.pop(plain(name))
        return Field(None, f"config.attributes.{names[0]}")

    def flag(self, name: str) -> bool:
        given = self.take(name)
        return bool(given) and given.flag()

    def typed(self, spec: TensorSpec, name: str = "") -> TensorSpec:
        dtype = spec.dtype or _index_dtypes(self.declaration).get(name, self.dtype)
        return dataclasses.replace(spec, dtype=dtype)

    def place_inputs(self) -> None:
        """Each under the parameter that it names, or else the first that is free."""
        takers = [p for p in self.declaration.parameters if p.kind in _TENSOR_KINDS]
        for name, spec in self._placed(self.inputs, takers).items():
            self.keywords[name] = self.typed(spec, name)

    def place_outputs(self) -> None:
        takers = [p for p in self.declaration.parameters if p.is_output]
        # An operator that works in place has its outputs among its inputs.
        if takers:
            self.keywords |= self._placed(self.outputs, takers)

    def _placed(self, specs: list[TensorSpec], takers: list[Parameter]) -> dict[str, TensorSpec]:
        free = {plain(p.name): p.name for p in takers if plain(p.name) not in self.attributes}
        placed, unnamed = {}, []
        for spec in specs:
            if plain(spec.name) in free:
                placed[free.pop(plain(spec.name))] = spec
            else:
                unnamed.append(spec)
        if len(unnamed) > len(free):
            raise ArgumentValueError(
                f"`{unnamed[len(free)].path}` is a tensor too many for `{self.declaration.usage}`"
            )
        return placed | dict(zip(free.values(), unnamed, strict=False))

    def place_attributes(self) -> None:
        for parameter in self.declaration.parameters:
            if plain(parameter.name) in self.attributes:
                given, is_ours = self.take(parameter.name), "::" not in self.declaration.name
                self.keywords[parameter.name] = read_attribute(given, parameter, is_ours)

    def finish(self) -> dict[str, Any]:
        usage = self.declaration.usage
        for given in self.attributes.values():
            raise ArgumentValueError(f"`{given.path}` is not a parameter of `{usage}`; remove it")
        for p in self.declaration.parameters:
            if p.is_required and p.name not in self.keywords:
                if not p.nullable:
                    where = "inputs" if p.kind in _TENSOR_KINDS else "attributes"
                    giver = f"`config.{where}`" if self.is_from_file else "the call"
                    raise ArgumentValueError(f"{giver} lacks `{p.name}`, of `{usage}`")
                self.keywords[p.name] = None
        return self.keywords


def read_attribute(given: Field, parameter: Parameter, is_ours: bool) -> Any:
    """Only our own operators are known to take lower-case words."""
    if not given or str(given.value).strip().lower() == "null" or given.value == "None":
        return None
    match parameter.kind:
        case Kind.FLAG:
            return given.flag()
        case Kind.INTEGER | Kind.COUNT:
            return given.integer()
        case Kind.PAIR | Kind.INTEGERS:
            return [item.integer() for item in given.items()]
        case Kind.TEXT:
            return given.text().lower() if is_ours else given.text()
        case Kind.DTYPE:
            return given.dtype()
        case Kind.NUMBER | Kind.SETTING | Kind.OPERAND:
            # JSON writers do not tell 1 from 1.0, and some parameters take only the first.
            number = given.number()
            return int(number) if abs(number) < 2**53 and number == int(number) else number
    raise ArgumentValueError(f"`{given.path}` is a tensor; list it with its shape instead")


@functools.cache
def _index_dtypes(declaration: Declaration) -> dict[str, torch.dtype]:
    """The parameters that hold integers in a call on floats."""
    return {
        parameter.name: tensor.dtype
        for values in sampled_calls(declaration, torch.float32)
        for parameter, tensor in declaration.tensors(values)
        if is_integral(tensor.dtype) and not parameter.mutated
    }


def build_values(operator: str, keywords: Mapping[str, Any], tensors: Tensors) -> list[Any]:
    """Every parameter's, with valid indices and lengths."""
    declaration = REGISTRY.declaration(operator)
    assert declaration is not None
    outputs = {p.name for p in declaration.parameters if p.is_output}

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(build, value))
        if isinstance(value, Generated):
            return value.placeholder
        return value.make(tensors) if isinstance(value, TensorSpec) else value

    given = {
        name: build(value)
        for name, value in keywords.items()
        if name not in outputs and not isinstance(value, SameAs)
    }
    values = bind(declaration, (), given)
    for position, result in zip(
        declaration.outputs(values), check(declaration, values)[1], strict=True
    ):
        spec = keywords.get(declaration.parameters[position].name) or TensorSpec("config.outputs")
        shape = tuple(result.shape) if spec.shape is None else spec.shape
        complete = dataclasses.replace(spec, shape=shape, dtype=spec.dtype or result.dtype)
        values[position] = complete.make(tensors)
    for name, value in keywords.items():
        if isinstance(value, SameAs):
            values[declaration.positions[name]] = values[declaration.positions[value.name]]
    check(declaration, values)
    if tensors.are_real:
        _make_valid(declaration, keywords, values, tensors.generator)
    return values


def _make_valid(
    declaration: Declaration,
    keywords: Mapping[str, Any],
    values: list[Any],
    generator: torch.Generator,
) -> None:
    canonical = values[: len(declaration.canonical)]
    for name, valid in declaration.valid_values(generator, *canonical).items():
        position = declaration.positions[name]
        if isinstance(target := values[position], torch.Tensor):
            view, filling = distinct_elements(target, valid)
            view.copy_(filling)
        elif isinstance(keywords.get(name), Generated):
            values[position] = valid.flatten()[0].item() if torch.is_tensor(valid) else valid
