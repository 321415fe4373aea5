"""Compiles CPU calls for sm_90, with a library that records launches in place of a GPU."""

import ctypes

import torch

from infini.ops._backends.cpu import _CpuRuntime
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Library
from infini.ops.plugin.triton import _compiler
from infini_ops_nvidia._triton import CudaTriton


class Offline(CudaTriton):
    def __init__(self, path, patch):
        """`patch` is `setattr`, or a function like it."""
        super().__init__(Library(str(path)))
        self.recorder = ctypes.CDLL(str(path))
        self.compiled, self.loaded = [], []
        compile_with_triton = _compiler.compile_with_triton

        def compile_and_keep(*arguments):
            self.compiled.append(compile_with_triton(*arguments))
            return self.compiled[-1]

        patch(_compiler, "compile_with_triton", compile_and_keep)
        patch(_CpuRuntime, "triton", lambda *_: self)
        REGISTRY.forget_platforms()

    def target(self, device):
        return "cuda", 90, 32

    def load(self, device, binary):
        self.loaded.append(binary)
        return super().load(torch.device("cuda", 0), binary)

    def last_launch(self):
        count = ctypes.c_int32.in_dll(self.recorder, "last_count").value
        return (
            list((ctypes.c_uint32 * 3).in_dll(self.recorder, "last_grid")),
            list((ctypes.c_uint64 * count).in_dll(self.recorder, "last_parameters")),
        )
