"""Where a kernel's Triton code comes from."""

from __future__ import annotations

import functools
import hashlib
import importlib
import inspect
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from infini.ops._errors import ArgumentTypeError


class Source(Protocol):
    @property
    def function(self) -> Any:
        """What `@triton.jit` returned."""

    @property
    def digest(self) -> str:
        """Covers everything that it calls."""

    @property
    def implied(self) -> Sequence[str]:
        """Parameters that take the operator's argument of the same name, unless given another."""

    def is_constexpr(self, name: str) -> bool: ...


class GivenSource:
    def __init__(self, function: Any) -> None:
        if not inspect.isfunction(getattr(function, "fn", None)):
            raise ArgumentTypeError(
                f"`kernel` must be a function under `@triton.jit` alone, not {function!r}"
            )
        self.function = function
        self._parameters = inspect.signature(function.fn).parameters
        self.implied = list(self._parameters)

    @property
    def digest(self) -> str:
        return str(self.function.cache_key)

    def is_constexpr(self, name: str) -> bool:
        if name not in self._parameters:
            raise ArgumentTypeError(f"the kernel has no parameter `{name}`")
        return "constexpr" in str(self._parameters[name].annotation)


class PackagedSource:
    """Imported only to be compiled. It calls nothing outside its folder and Triton."""

    implied = ()

    def __init__(self, package: str, name: str) -> None:
        """The function `name`, in the module `name`."""
        self._package, self._name = package, name

    @cached_property
    def function(self) -> Any:
        return getattr(importlib.import_module(f"{self._package}.{self._name}"), self._name)

    @property
    def digest(self) -> str:
        return self._name + _package_digest(self._package)

    is_constexpr = staticmethod(str.isupper)


@functools.cache
def _package_digest(package: str) -> str:
    files = sorted(Path(inspect.getfile(importlib.import_module(package))).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
