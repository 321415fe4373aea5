"""`triton.jit` and `tl.constexpr`, put off until a kernel is compiled.

Importing Triton would outlast a first call whose kernel is cached. So a module here imports `tl`
only for type checkers, and is given it then.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import importlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

_lock = threading.RLock()


@functools.cache
def _folder_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _Deferred:
    """A `KernelSource`. A constexpr's name is in capitals."""

    implied = ()
    is_constexpr = staticmethod(str.isupper)

    def __init__(self, name: str, make: Callable[[Any], Any]) -> None:
        self._name, self._make = name, functools.cache(make)

    @property
    def function(self) -> Any:
        triton = importlib.import_module("triton")
        with _lock:
            return self._make(triton)

    @property
    def digest(self) -> str:
        return self._name + _folder_digest()


def jit(function: Callable[..., Any]) -> Any:
    def make(triton: Any) -> Any:
        scope = function.__globals__
        scope["tl"] = triton.language
        for step in dis.get_instructions(function):
            if step.opname == "LOAD_GLOBAL" and isinstance(scope.get(step.argval), _Deferred):
                scope[step.argval] = scope[step.argval].function
        return triton.jit(function)

    return _Deferred(function.__name__, make)


def constexpr(value: object) -> Any:
    return _Deferred("", lambda triton: triton.language.constexpr(value))


# The interpreter holds bfloat16 as integers, truncates to it, and does not fuse `fma`.
INTERPRETED: Any = _Deferred(
    "", lambda triton: triton.language.constexpr(triton.knobs.runtime.interpret)
)
