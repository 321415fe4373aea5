"""Makes an implementation of a `@triton.jit` kernel."""

from infini.ops.plugin.triton._implementation import implementation
from infini.ops.plugin.triton._launch import Launch, Specialized

__all__ = ["Launch", "Specialized", "implementation"]
