"""Where a kernel's Triton code comes from."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

from infini.ops._errors import ArgumentTypeError


class KernelSource(Protocol):
    """A kernel that need not import Triton until it is compiled."""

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
