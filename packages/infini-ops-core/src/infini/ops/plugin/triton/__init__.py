"""Makes an implementation of a `@triton.jit` kernel."""

from infini.ops._settings import triton_interprets as interprets
from infini.ops._triton_options import Options
from infini.ops.plugin.triton._implementation import backend, implementation
from infini.ops.plugin.triton._launch import Launch, Launches, Specialized
from infini.ops.plugin.triton._source import KernelSource

__all__ = [
    "KernelSource",
    "Launch",
    "Launches",
    "Options",
    "Specialized",
    "backend",
    "implementation",
    "interprets",
]
