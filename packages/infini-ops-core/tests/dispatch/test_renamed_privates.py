"""A torch that has renamed the private names that we read."""

import pytest

from support import run_python

# torch's own Python has followed the renaming, so the names are hidden from us alone.
PROGRAM = """
import sys, types, torch

def hide(owner, names):
    class Renamed(types.ModuleType):
        def __getattribute__(self, name):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if name in names and caller.startswith("infini."):
                raise AttributeError(name)
            return super().__getattribute__(name)
    owner.__class__ = Renamed

hide(torch._C, sys.argv[1:])
hide(torch, sys.argv[1:])
import infini.ops as ops
from infini.ops import _native
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

seen = []

class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {})

class Dispatches(TorchDispatchMode):
    __torch_dispatch__ = Functions.__torch_function__

x = torch.arange(4.0)
for symbols in (True, False):
    _native.use_routes(symbols, symbols)
    for slot in (0, 8):
        out = torch.empty(4)
        assert ops.add(x, x, out=out, implementation_index=slot).tolist() == [0, 2, 4, 6]
        assert out._version > 0
    torch.testing.assert_close(ops.rms_norm(x, x, eps=0), x * x / 3.5**0.5)
    for mode in (Functions, Dispatches):
        seen.clear()
        with mode():
            ops.add(x, x)
        assert "infini.add.default" in seen, (mode, seen)
    with torch.device("meta"):
        assert ops.add(x, 1).tolist() == [1, 2, 3, 4]
    assert torch.func.functionalize(lambda x: ops.add(x, x))(x).tolist() == [0, 2, 4, 6]
    with torch.autocast("cpu"):
        assert ops.mm(x[None], x[:, None]).dtype is torch.bfloat16
    assert ops.mm(x[None], x[:, None]).dtype is torch.float32
    leaf = x.clone().requires_grad_()
    assert torch.autograd.grad(ops.mul(leaf, x).sum(), leaf)[0].equal(x)
"""
# With these the call is diverted, which would hide a fault in the stand-ins of the rest.
DIVERTING = (
    "_len_torch_dispatch_stack",
    "_are_functorch_transforms_active",
    "_len_torch_function_stack",
)
OTHERS = (
    *("_is_tracing", "_profiler", "_pop_torch_function_stack", "_get_deterministic_algorithms"),
    *("_DisableAutocast", "_increment_version", "_get_privateuse1_backend_name", "_dynamo"),
    *("_dispatch_tls_is_dispatch_key_excluded", "_get_fp32_precision_getter"),
    *("_get_cublas_allow_tf32", "_is_functional_tensor", "_storage_Use_Count"),
)


@pytest.mark.parametrize(
    "names", [OTHERS, (*DIVERTING, "_dispatch_key_parse")], ids=["direct", "diverted"]
)
def test_calls_are_still_right(names):
    run_python(PROGRAM, *names)


@pytest.mark.exhaustive
def test_without_torchs_modes_a_compiled_call_still_writes_its_view():
    code = """
    import torch, torch.utils._device as device, torch._subclasses.functional_tensor as functional
    kept = device.DeviceContext, functional.FunctionalTensorMode
    del device.DeviceContext, functional.FunctionalTensorMode
    import infini.ops as ops
    device.DeviceContext, functional.FunctionalTensorMode = kept
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(backend=backend)
    def double_the_end(x):
        ops.add(x[2:], x[2:], out=x[2:])
        return ops.add(x, 1)

    assert double_the_end(torch.arange(4.0)).tolist() == [1, 2, 5, 7]
    assert torch.compile(lambda x: ops.add(x, 1), backend=backend)(torch.ones(1)).item() == 2
    assert "infini.add" in "".join(graphs) and "infini.add.out" not in "".join(graphs), graphs
    """
    run_python(code)


def test_a_python_that_is_told_to_do_without_the_gil_is_refused():
    code = """
    import sys, types, torch
    flags = {name: getattr(sys.flags, name) for name in dir(sys.flags) if name[0] != "_"}
    sys.flags = types.SimpleNamespace(**flags | {"gil": 0})
    import infini.ops
    """
    assert "needs the GIL" in run_python(code, check=False).stderr
