"""Torch's schemas, read into plain records that Dynamo can trace through."""

from __future__ import annotations

import keyword
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

# The text tells dtypes and layouts from integers, which older releases' type objects do not.
_ARGUMENT = re.compile(r"(\w+)(?:\([^)]*\))?(\?)?(?:\[(\d*)\])?(\?)? (\w+)")
_SYNONYMS = {"SymInt": "int", "SymBool": "bool", "SymFloat": "float", "DeviceIndex": "int"}
_RANDOM = torch.Tag.nondeterministic_seeded
KINDS: dict[str, type] = {
    "Tensor": torch.Tensor,
    "Scalar": complex,
    "float": float,
    "int": int,
    "bool": bool,
    "str": str,
    "ScalarType": torch.dtype,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
    "Device": torch.device,
    "Generator": torch.Generator,
}


class Argument(NamedTuple):
    name: str
    keyword: str | None  # Its name in ATen, if it is passed by that.
    kind: str  # Of each item, in a list.
    size: int | None  # Of a list: how often a lone number is repeated, or 0.
    is_optional: bool
    has_optional_items: bool
    default: Any
    is_required: bool
    is_written: bool
    takes_number: bool  # In place of a tensor.


class Overload(NamedTuple):
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    writing: Any  # The `out=` overload.
    allocating: Any  # Its twin.
    twin_inputs: tuple[Argument, ...]
    is_factory: bool  # The twin takes a dtype and a device in place of `out`.
    is_pointwise: bool
    is_random: bool
    has_dynamic_shape: bool  # Its results' shapes depend on its tensors' contents.
    # The device types where its `out=` overload is sound, given contiguous outputs that fit.
    writes_on: tuple[str, ...]


def _arguments(operator: Any) -> tuple[Argument, ...] | None:
    """`None` if one has a type that we do not take."""
    schema = operator._schema
    text = str(schema).partition("(")[2].rpartition(") -> ")[0]
    names = [argument.name for argument in schema.arguments]
    takes_numbers = torch._C._should_allow_numbers_as_tensors(schema.name.removeprefix("aten::"))
    found = []
    for argument, match in zip(schema.arguments, _ARGUMENT.finditer(text), strict=False):
        kind, inner_mark, size, outer_mark, name = match.groups()
        if (kind := _SYNONYMS.get(kind, kind)) not in KINDS or name != argument.name:
            return None
        ours = "input" if name == "self" and "input" not in names else name
        found.append(
            Argument(
                ours + "_" * keyword.iskeyword(ours),
                name if argument.kwarg_only else None,
                kind,
                None if size is None else int(size or 0),
                bool(inner_mark if size is None else outer_mark),
                bool(inner_mark) and size is not None,
                argument.default_value,
                not argument.has_default_value(),
                bool(argument.alias_info and argument.alias_info.is_write),
                takes_numbers and name == "other",
            )
        )
    return tuple(found) if len(found) == len(names) else None


def _overloads(name: str) -> list[tuple[Any, tuple[Argument, ...]]]:
    if not torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
        return []
    packet = getattr(torch.ops.aten, name)
    operators = [getattr(packet, overload) for overload in packet.overloads()]
    return [
        (operator, arguments)
        for operator in operators
        # TorchScript has overloads of its own, for lists and numbers.
        if torch._C._dispatch_has_kernel(operator.name()) and (arguments := _arguments(operator))
    ]


def _is_output(argument: Argument) -> bool:
    return argument.is_written and argument.keyword is not None


def _is_twin(inputs: Sequence[Argument], others: Sequence[Argument]) -> bool:
    """It may take further options."""

    def essence(argument: Argument) -> tuple[object, ...]:
        return argument.name, argument.kind, argument.size is None, argument.is_written

    names = [argument.name for argument in inputs]
    rest = [a for a in others if a.name in names or not a.keyword or a.is_required]
    return list(map(essence, rest)) == list(map(essence, inputs))


def _traits(writing: Any, twin: Any, is_factory: bool) -> tuple[Any, ...]:
    tags, has_kernel = {*writing.tags, *twin.tags}, torch._C._dispatch_has_kernel_for_dispatch_key
    is_pointwise, is_random = torch.Tag.pointwise in twin.tags, _RANDOM in tags
    has_dynamic_shape = torch.Tag.dynamic_output_shape in tags
    # Those with a kernel of their own are what their twins call. A reduced loss resizes its
    # output, and cuDNN's batch norm leaves other tensors than the ones given.
    devices = tuple(key.lower() for key in ("CPU", "CUDA") if has_kernel(writing.name(), key))
    is_unsound = re.search("loss|entropy|cudnn_batch_norm", twin.name())
    if has_dynamic_shape or is_random or is_factory or is_unsound:
        devices = ()
    return is_factory, is_pointwise, is_random, has_dynamic_shape, devices


def read_overloads(name: str) -> list[Overload]:
    """One for each `out=` overload of `aten::name` that has an allocating twin."""
    own, found = _overloads(name), []
    twins = sorted(own + _overloads(f"{name}_functional"), key=lambda pair: len(pair[1]))
    for operator, arguments in own:
        inputs = tuple(argument for argument in arguments if not _is_output(argument))
        outputs = tuple(a._replace(is_required=False) for a in arguments if _is_output(a))
        names = [argument.name for argument in inputs]
        for twin, others in twins if outputs else ():
            if _is_twin(inputs, others) and len(twin._schema.returns) == len(outputs):
                shared = tuple(argument for argument in others if argument.name in names)
                options = [argument.name for argument in others if argument.name not in names]
                is_factory = "dtype" in options and "device" in options
                traits = _traits(operator, twin, is_factory)
                found.append(Overload(inputs, outputs, operator, twin, shared, *traits))
                break
    return found
