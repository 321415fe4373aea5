"""Compiled kernels on disk, in a form that loads without Triton.

Triton's own cache needs it imported and its compiler library hashed, in each process. A file here
is a SHA-256 of the rest, a line of JSON, and the code. One that fails the check is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from infini.ops import _settings
from infini.ops.plugin.triton._installation import cache_folder

_FORMAT = 1
_CHECKSUM_BYTES = 32


class Compiled(NamedTuple):
    code: bytes
    metadata: dict[str, Any]
    order: list[str]  # The names of the source's parameters.


def path_of(*key: object) -> Path:
    text = repr((_FORMAT, key, _settings.triton_compiler_settings()))
    return cache_folder() / f"{hashlib.sha256(text.encode()).hexdigest()[:40]}.kernel"


def _checksum(path: Path, body: bytes) -> bytes:
    """With the name, so that one kernel's file never passes for another's."""
    return hashlib.sha256(path.name.encode() + body).digest()


def read(path: Path) -> Compiled | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    body = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != _checksum(path, body):
        return None
    header, _, code = body.partition(b"\n")
    return Compiled(code, *json.loads(header))


def write(path: Path, compiled: Compiled) -> None:
    """Racing writers each put a whole file in place. If that fails, Triton's own cache serves."""
    body = json.dumps(compiled[1:]).encode() + b"\n" + compiled.code
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(path, body) + body)
        os.replace(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
