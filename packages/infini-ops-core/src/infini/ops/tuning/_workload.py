"""Records the calls of a real run, so that `infini-ops tune` can replay them elsewhere.

The file has one JSON object a line. It holds layouts and attributes, never a tensor's contents.
"""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from infini.ops._errors import ArgumentValueError
from infini.ops._native import ALIGNMENT, misalignment
from infini.ops._operators import DECLARATIONS
from infini.ops._operators.declaration import Declaration, Kind
from infini.ops.plugin._call import Call
from infini.ops.tuning._signature import dtype_name

VERSION = 1

_NUMBER_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}
_recorded: set[tuple[Path, str, str, str]] = set()
_unwritable: set[Path] = set()


def _describe(value: Any, call: Call) -> dict[str, Any]:
    if not isinstance(value, torch.Tensor):
        return {"number": type(value).__name__}
    return {
        "shape": list(value.shape),
        "strides": list(value.stride()),
        "dtype": dtype_name(value.dtype),
        "offset": misalignment(value) // value.element_size(),
    } | ({} if value.device == call.device else {"on_host": True})


def record_call(call: Call, signature: str, path: Path) -> None:
    """Appends the first call of each signature, in one write, so that processes can share it."""
    identity = (path, call.device.type, call.operator, signature)
    if identity in _recorded or path in _unwritable:
        return
    _recorded.add(identity)
    arguments = {}
    for parameter, value in zip(call._declaration.canonical, call.arguments, strict=True):
        if parameter.kind is Kind.TENSORS:
            value = [_describe(tensor, call) for tensor in value]
        elif isinstance(value, torch.dtype):
            value = {"dtype": dtype_name(value)}
        elif value is not None and not parameter.is_keyed:
            value = _describe(value, call)
        arguments[parameter.name] = value
    line = {
        "version": VERSION,
        "operator": call.operator,
        "device": call.device.type,
        "threads": torch.get_num_threads(),
        "tf32": call.allow_tf32,
        "extension": call.extension,
        "arguments": arguments,
    } | ({} if call._pin is None else {"slot": call._pin})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        with open(os.open(path, flags, 0o666), "wb", buffering=0) as file:
            file.write(json.dumps(line).encode() + b"\n")
    except OSError as error:
        _unwritable.add(path)
        warnings.warn(
            f"infini-ops cannot record the workload: {error}", RuntimeWarning, stacklevel=2
        )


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
        return buffer.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class RecordedCall:
    label: str
    declaration: Declaration
    device_type: str
    threads: int
    tf32: bool
    extension: Any
    slot: Any
    arguments: dict[str, Any]

    def allocate(self, device: torch.device) -> dict[str, Any]:
        """Keywords for the call. The tensors are left uninitialised: tuning does not read them."""

        def build(value: Any) -> Any:
            if isinstance(value, list):
                return [build(item) for item in value]
            return value.allocate(device) if isinstance(value, TensorLayout) else value

        return {name: build(value) for name, value in self.arguments.items()}


def _counts(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, list) or not all(type(n) is int and 0 <= n < 2**62 for n in values):
        raise ValueError(f"`{name}` must hold whole numbers that are not negative")
    return tuple(values)


def _parse_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "number" in value:
        return _NUMBER_TYPES[value["number"]](1)
    dtype = vars(torch).get(str(value["dtype"]).lower().removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype {value['dtype']!r}")
    if len(value) == 1:
        return dtype
    shape, strides = _counts("shape", value["shape"]), _counts("strides", value["strides"])
    if len(shape) != len(strides):
        raise ValueError("`shape` and `strides` differ in length")
    (offset,) = _counts("offset", [value.get("offset", 0)])
    return TensorLayout(shape, strides, dtype, offset % ALIGNMENT, value.get("on_host") is True)


def _parse_line(line: str, label: str) -> RecordedCall:
    record = json.loads(line)
    if not isinstance(record, dict) or record.get("version") != VERSION:
        raise ValueError(f"it is not a recorded call of version {VERSION}")
    if record["operator"] not in DECLARATIONS:
        raise ValueError(f"there is no operator {record['operator']!r}")
    if not isinstance(record["tf32"], bool):
        raise ValueError("`tf32` must be true or false")
    return RecordedCall(
        label,
        DECLARATIONS[record["operator"]],
        str(record["device"]),
        max(1, *_counts("threads", [record["threads"]])),
        record["tf32"],
        record.get("extension"),
        record.get("slot"),
        {name: _parse_value(value) for name, value in dict(record["arguments"]).items()},
    )


def read_workload(path: Path) -> tuple[list[RecordedCall], list[str]]:
    """The calls, and what is wrong with each other line: a killed run may have cut one short."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentValueError(f"cannot read {path}: {error.strerror}") from None
    calls, problems = [], []
    for number, line in enumerate(
        data.decode(json.detect_encoding(data), "replace").splitlines(), 1
    ):
        label = f"{path}, line {number}"
        try:
            if line.strip():
                calls.append(_parse_line(line, label))
        except KeyError as error:
            problems.append(f"{label}: {error} is missing or unknown")
        except (ValueError, TypeError, RecursionError) as error:
            problems.append(f"{label}: {error}")
    if not calls:
        detail = f" ({problems[0]})" if problems else ""
        raise ArgumentValueError(f"{path} holds no recorded call{detail}")
    return calls, problems
