"""Reads the calls that `INFINI_OPS_RECORD_WORKLOAD` recorded."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from infini.ops._bench.files.fields import Field
from infini.ops._bench.files.keywords import read_attribute
from infini.ops._cases.operands import compact_strides
from infini.ops._config import SLOTS
from infini.ops._errors import ArgumentValueError
from infini.ops._native import ALIGNMENT
from infini.ops._registry.registry import REGISTRY
from infini.ops._text import count_values, read_text
from infini.ops.declare._declaration import Declaration, Kind, Parameter
from infini.ops.tuning._workload import VERSION

_MAX_BYTES = 256 << 20
_MAX_LINES = 1_000_000
_MAX_DISTINCT_LINES = 100_000
_MAX_LINE_VALUES = 200_000
_MAX_THREADS = 1024
_MAX_ELEMENTS = 1 << 40
_PRECISIONS = {"": "highest", "tf32": "high", "bf16": "medium"}
_NUMBER_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}


@dataclass(frozen=True)
class TensorLayout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    on_host: bool

    @property
    def elements(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum(max(size - 1, 0) * stride for size, stride in steps)

    def allocate(self, device: torch.device) -> torch.Tensor:
        buffer = torch.empty(
            self.elements, dtype=self.dtype, device="cpu" if self.on_host else device
        )
        if self.dtype in (torch.int16, torch.int32, torch.int64, torch.int8, torch.uint8):
            buffer.zero_()  # Tuning may copy indices that it cannot generate.
        return buffer.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class RecordedCall:
    label: str
    declaration: Declaration
    device_type: str
    threads: int
    rounding: str  # What the factors of fp32 products may be rounded to.
    extension: Any
    slot: int | None
    arguments: dict[str, Any]

    def allocate(self, device: torch.device) -> dict[str, Any]:
        """Keywords for the call. Floats are left uninitialised: tuning does not read them."""

        def build(value: Any) -> Any:
            if isinstance(value, list):
                return [build(item) for item in value]
            return value.allocate(device) if isinstance(value, TensorLayout) else value

        return {name: build(value) for name, value in self.arguments.items()}

    @contextlib.contextmanager
    def switches(self) -> Iterator[None]:
        """Sets those that the call's signature holds."""
        threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
        try:
            if self.device_type == "cpu":
                torch.set_num_threads(self.threads)
            torch.set_float32_matmul_precision(_PRECISIONS[self.rounding])
            yield
        finally:
            torch.set_num_threads(threads)
            torch.set_float32_matmul_precision(precision)


def _dtype(name: object) -> torch.dtype:
    dtype = vars(torch).get(str(name).strip().lower().removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype {name!r:.60}")
    return dtype


def _counts(record: dict[str, Any], name: str) -> tuple[int, ...]:
    try:
        return Field(record[name], name).sizes()
    except ArgumentValueError as error:
        raise ValueError(f"`{name}` must hold whole numbers: {error}") from None


def _layout(record: dict[str, Any], name: str) -> TensorLayout:
    shape, strides = _counts(record, "shape"), _counts(record, "strides")
    if len(shape) != len(strides):
        raise ValueError("`shape` and `strides` differ in length")
    dtype, offset = _dtype(record["dtype"]), Field(record.get("offset", 0), "offset").integer(0)
    on_host = Field(record.get("on_host", False), "on_host").flag()
    strides = tuple(compact_strides(shape, strides, dtype.itemsize))
    layout = TensorLayout(shape, strides, dtype, offset % ALIGNMENT, on_host)
    if max(layout.elements, math.prod(size or 1 for size in shape)) > _MAX_ELEMENTS:
        raise ValueError(f"`{name}` is over the limit of 2**40 elements, too many for any memory")
    return layout


def _argument(field: Field, parameter: Parameter | None, is_ours: bool = True) -> Any:
    value = field.value
    if parameter is not None and parameter.kind is Kind.TENSORS and value is not None:
        return [_argument(item, None) for item in field.items()]
    if not isinstance(value, dict):
        is_attribute = parameter is not None and parameter.is_keyed
        return read_attribute(field, parameter, is_ours) if parameter and is_attribute else value
    if "number" in value:
        return _NUMBER_TYPES[value["number"]](1)
    return _dtype(value["dtype"]) if len(value) == 1 else _layout(value, field.path)


def _parse_line(line: str, label: str) -> RecordedCall:
    if count_values(line) > _MAX_LINE_VALUES:
        raise ValueError(f"it is over the limit of {_MAX_LINE_VALUES:,} values")
    record = json.loads(line)
    version = record.get("version") if isinstance(record, dict) else None
    if version is None or Field(version, "version").integer() != VERSION:
        raise ValueError(f"it is not a recorded call of version {VERSION}")

    def field(name: str) -> Field:
        return Field(record[name], name)

    if (declaration := REGISTRY.declaration(field("operator").text())) is None:
        raise ValueError(f"there is no operator {record['operator']!r:.60}")
    parameters = {parameter.name: parameter for parameter in declaration.parameters}
    rounding = "tf32" if field("tf32").flag() else ""
    return RecordedCall(
        label,
        declaration,
        field("device").text(),
        max(1, field("threads").integer(0, _MAX_THREADS)),
        field("rounding").choice(("tf32", "bf16")) if record.get("rounding") else rounding,
        record.get("extension"),
        None if record.get("slot") is None else field("slot").integer(0, SLOTS[-1]),
        {
            n: _argument(given, parameters.get(n), "::" not in declaration.name)
            for n, given in field("arguments").members()
        },
    )


def _distinct_lines(path: Path) -> dict[str, int]:
    """With the number of each. Every process that shares the file records a call again."""
    text = read_text(path, _MAX_BYTES, errors="replace")  # One line may have been cut short.
    if max(text.count("\n"), text.count("\r")) > _MAX_LINES:
        raise ArgumentValueError(f"it is over the limit of {_MAX_LINES:,} lines")
    lines: dict[str, int] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line := line.strip():
            lines.setdefault(line, number)
        if len(lines) > _MAX_DISTINCT_LINES:
            raise ArgumentValueError(f"it is over the limit of {_MAX_DISTINCT_LINES:,} calls")
    return lines


def read_workload(path: Path) -> tuple[list[RecordedCall], list[str]]:
    """The calls, and what is wrong with each other line: a killed run may have cut one short."""
    try:
        lines = _distinct_lines(path)
    except ArgumentValueError as error:
        raise ArgumentValueError(f"cannot read {path}: {error}") from None
    calls, problems = [], []
    for line, number in lines.items():
        label = f"{path}, line {number}"
        try:
            calls.append(_parse_line(line, label))
        except KeyError as error:
            problems.append(f"{label}: {error} is missing or unknown")
        except (ValueError, TypeError, RecursionError) as error:
            problems.append(f"{label}: {error}")
    if not calls:
        detail = f" ({problems[0]})" if problems else ""
        raise ArgumentValueError(f"{path} holds no recorded call{detail}")
    return calls, problems
