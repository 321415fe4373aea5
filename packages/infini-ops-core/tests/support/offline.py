"""Compiles CPU calls for sm_90, with a library that records launches in place of a GPU."""

import ctypes
import inspect

import pytest
import torch

from infini.ops._backends.cpu import _CpuRuntime
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Library
from infini.ops.plugin.triton import _compiler
from infini_ops_nvidia._triton import CudaTriton


def refuse_namesakes(patch):
    """Triton 3.6 gives one name, and so one body, to calls whose tuples differ only in length."""
    from triton.compiler import code_generator
    from triton.language import core

    generator, mangle = code_generator.CodeGenerator, code_generator.mangle_fn
    call_function, callers, lengths_by_name = generator.call_JitFunction, [], {}

    def lengths_of(values):
        return [lengths_of(v) if isinstance(v, core.tuple) else None for v in values]

    def call(self, function, args, kwargs, *rest, **more):
        given = inspect.getcallargs(function.fn, *args, **kwargs)
        callers.append((self.module, lengths_of(given[name] for name in function.arg_names)))
        return call_function(self, function, args, kwargs, *rest, **more)

    def name_of(*arguments):
        name, (module, lengths) = mangle(*arguments), callers[-1]
        if lengths_by_name.setdefault((module, name), lengths) != lengths:
            pytest.fail(f"two calls are `{name}`")  # A failed assertion would only decline.
        return name

    patch(generator, "call_JitFunction", call)
    patch(code_generator, "mangle_fn", name_of)


class Offline(CudaTriton):
    def __init__(self, path, patch):
        """`patch` is `setattr`, or a function like it."""
        super().__init__(Library(str(path)))
        self.recorder = ctypes.CDLL(str(path))
        self.compiled, self.loaded = [], []
        compile_with_triton = _compiler.compile_with_triton

        def compile_and_keep(*arguments):
            with pytest.MonkeyPatch.context() as meanwhile:
                refuse_namesakes(meanwhile.setattr)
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
