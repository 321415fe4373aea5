"""What is particular to this wheel. The core's tests run its kernels."""

import contextlib
import ctypes
import itertools
import json
import re
import subprocess
from importlib.util import find_spec

import pytest
import torch

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation, Library
from infini.ops.tuning._queries import describe_call
from infini_ops_nvidia import _attention
from infini_ops_nvidia._builds import LIBRARY_PATH
from support import float_samples, nvidia_versions, pinned, run_cli, run_python
from support.backends import compile_c
from support.oracles import map_tensors


def nvidia_status(**environment):
    listed = json.loads(run_cli("list-backends", "--json", **environment).stdout)
    return next(backend for backend in listed if backend["name"] == "nvidia")


def test_the_library_needs_no_python_torch_or_cuda_library():
    assert isinstance(Library(str(LIBRARY_PATH)), Library)
    needed = subprocess.check_output(["readelf", "--dynamic", LIBRARY_PATH], text=True)
    assert not re.search(r"NEEDED.*(python|torch|c10|cuda|cublas)", needed)


def test_what_torchs_attention_returns_is_not_copied(install):
    name, addresses = "scaled_dot_product_attention", []

    def on_the_cpu(q, k, v, mask, is_causal, scale):
        result = (q @ k.mT * scale).softmax(-1) @ v
        addresses.append(result.data_ptr())
        return result

    install("acme", Implementation(name, 21, prepare=_attention._dense(lambda *_: on_the_cpu)))
    q, out = torch.randn(2, 1, 2, 5, 8)
    given = {"query": q, "key": q, "value": q, "scale": -0.5, "config": pinned(21)}
    assert ops.scaled_dot_product_attention(**given).data_ptr() == addresses[-1]
    ops.scaled_dot_product_attention(**given, out=out)
    torch.testing.assert_close(out, ops.scaled_dot_product_attention(q, q, q, scale=-0.5))


def test_without_a_gpu_it_says_why():
    status = nvidia_status(CUDA_VISIBLE_DEVICES="")
    assert status["available"] is False
    assert re.search("no NVIDIA driver|sees no NVIDIA GPU|not built for NVIDIA", status["reason"])


@pytest.mark.skipif(torch.version.cuda is not None, reason="torch itself would use the stand-in")
def test_with_a_stand_in_driver(tmp_path):
    source = tmp_path / "driver.c"
    source.write_text("int cuDriverGetVersion(int* v) { *v = 99000; return 0; }")
    compile_c(source, tmp_path / "libcuda.so.1")
    status = nvidia_status(LD_LIBRARY_PATH=str(tmp_path))
    assert (status["available"], "not built for NVIDIA GPUs" in status["reason"]) == (False, True)


@pytest.mark.gpu
def test_with_a_gpu_it_lists_its_slots():
    status = nvidia_status()
    counts = {index: len(names) for index, names in status["slots"].items()}
    assert (status["available"], counts) == (
        True,
        {"0": len(nvidia_versions()) - 1, "1": 6, "2": 3, "3": 2},
    )


@pytest.mark.gpu
def test_importing_and_listing_create_no_context():
    code = """
    import ctypes, torch, infini.ops as ops
    assert not torch.cuda.is_initialized()
    print(ops.Add.active_implementation_indices("nvidia"))
    flags, active = ctypes.c_uint(), ctypes.c_int(-1)
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
    print(active.value)
    """
    slots = [0, 8, *[9] * bool(find_spec("ninetoothed")), *[10] * bool(find_spec("triton"))]
    assert run_python(code).stdout == f"{slots}\n0\n"


@pytest.mark.gpu
@pytest.mark.kernels
def test_a_thread_with_no_current_context_keeps_none():
    x, out = torch.ones(2, 8, device="cuda")
    ops.add(x, x, out, config=pinned(0), stream=0)
    driver, context, seen = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p(1)
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    try:
        ops.add(x, x, 3, out, config=pinned(0))
        driver.cuCtxGetCurrent(ctypes.byref(seen))
    finally:
        driver.cuCtxPushCurrent_v2(context)
    assert (seen.value, out.tolist()) == (None, [4] * 8)


@pytest.mark.gpu
def test_an_algorithm_is_not_stretched_to_other_sizes():
    weight = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    calls = [describe_call(ops.linear, (weight[:m], weight), {})[0] for m in (40, 64)]
    slot = REGISTRY.platform(weight.device).slot("linear", 1)
    reasons = {slot.prepare(calls[1], variant) for variant in slot.variants(calls[0])}
    assert reasons == {"the variant is for other sizes"}


@pytest.mark.gpu
def test_declines_go_to_slot_8():
    half, out = torch.full((4,), 60000.0, device="cuda").half(), torch.empty(4, device="cuda")
    for arguments, reason in [
        ((half.int(), 1), "float32, float16 and bfloat16 only"),
        ((half, torch.tensor(1.0)), "not on the device"),
        ((half, half, out), "16-bit result"),
    ]:
        choice = ops.explain(ops.add, *arguments)
        assert (choice.implementation_index, reason in choice.declined[0]) == (8, True)


def resized_calls(name, device):
    """Each sample, with one of its sizes made 0 or 1 in every tensor, where that is valid."""
    for keywords in float_samples(
        DECLARATIONS[name], lambda *s: torch.ones(s, device=device).half()
    ):
        shapes = []
        map_tensors(lambda tensor, shapes=shapes: shapes.append(tensor.shape), keywords)
        for old, new in itertools.product({size for shape in shapes for size in shape}, (0, 1)):

            def resize(tensor, old=old, new=new):
                shape = [new if size == old else size for size in tensor.shape]
                return tensor.new_zeros(shape, device=device)

            with contextlib.suppress(ops.InfiniOpsError):
                yield describe_call(getattr(ops, name), (), map_tensors(resize, keywords))[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted({*DECLARATIONS} - {"awq_marlin_repack"}))  # It has none.
def test_a_size_of_0_or_1_is_prepared_or_declined(name):
    calls = list(resized_calls(name, "cuda"))
    assert calls
    for call in calls:
        for slot in REGISTRY.platform(call.device).slots[name].values():
            if not slot.compiles:
                prepared = slot.prepare(call)
                assert not (isinstance(prepared, str) and prepared.startswith("raised")), prepared
