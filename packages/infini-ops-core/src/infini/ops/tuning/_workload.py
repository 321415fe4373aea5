"""Records the calls of a real run, so that `infini-ops tune` can replay them elsewhere.

The file has one JSON object a line. It holds layouts and attributes, never a tensor's contents.
"""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from infini.ops._native import misalignment
from infini.ops._text import printable
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Kind
from infini.ops.tuning._signature import dtype_name

VERSION = 1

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
    for parameter, value in zip(call.declaration.canonical, call.arguments, strict=True):
        if parameter.kind is Kind.TENSORS and value is not None:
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
    if call._on_cpu and call._rounding:
        line["rounding"] = call._rounding
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        with open(os.open(path, flags, 0o666), "wb", buffering=0) as file:
            file.write(json.dumps(line).encode() + b"\n")
    except OSError as error:
        _unwritable.add(path)
        text = printable(f"infini-ops cannot record the workload: {error}")
        warnings.warn(text, RuntimeWarning, stacklevel=2)
