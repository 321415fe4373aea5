"""Calls under a context other than the primary one. Each test has a process of its own."""

import pytest
import torch

from support import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.triton]

CALLS = """
import ctypes, torch, infini.ops as ops
from support import pinned

SAMPLE = "top_k_top_p_sampling_from_logits"
x = torch.zeros(4, 131072, dtype=torch.bfloat16, device="cuda")
values, weight = torch.randn_like(x), torch.randn(512, 131072, dtype=x.dtype, device="cuda")
heads = x.view(1, 4, 1024, 128)
calls = [
    *[("add", slot, x, x) for slot in (0, 10)],
    *[("softmax", slot, x) for slot in (0, 10)],
    *[("linear", slot, x, weight) for slot in (0, 1, 10)],
    ("argmax", 0, x, -1),
    (SAMPLE, 0, x, 50, 0.9, None, "joint", True, False, 7),
    ("scaled_dot_product_attention", 0, heads, heads, heads),
    ("scaled_dot_product_attention", 0, heads[:, :, :1], heads, heads),
]

def run(name, slot, *arguments):
    return getattr(ops, name)(*arguments, config=pinned(slot))

def check(wanted):
    for call, result in zip(calls, wanted):
        x.zero_()
        torch.cuda._sleep(20_000_000)
        x.copy_(values)
        torch.testing.assert_close(run(*call), result, msg=lambda text: f"{call[:2]}: {text}")

x.copy_(values)
wanted = [run(*call) for call in calls]
torch.cuda.synchronize()
driver = ctypes.CDLL("libcuda.so.1")
"""


@pytest.mark.skipif(not hasattr(torch.cuda, "GreenContext"), reason="needs green contexts")
def test_a_green_context_orders_the_calls():
    code = """
context = torch.cuda.GreenContext.create(num_sms=8, device_id=0)
context.set_context()
check(wanted)
for operator in (ops.Add, ops.Softmax, ops.Linear, ops.Argmax):
    operator.clear_cache()
check(wanted)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, stream=context.Stream()):
    results = [run(*call) for call in calls]
graph.replay()
torch.cuda.synchronize()
torch.testing.assert_close(results, wanted)
context.pop_context()
check(wanted)
"""
    run_python(CALLS + code)


def test_clusters_give_way_in_a_partition_that_cannot_hold_them():
    code = """
def call(function, *arguments):
    assert getattr(driver, function)(*arguments) == 0, function

whole, part = (ctypes.create_string_buffer(4096) for _ in range(2))
count, description, green, context = ctypes.c_uint(1), *(ctypes.c_void_p() for _ in range(3))
SM, IGNORE_COSCHEDULING, DEFAULT_STREAM, address = 1, 1, 1, ctypes.byref
call("cuDeviceGetDevResource", 0, whole, SM)
call("cuDevSmResourceSplitByCount", part, address(count), whole, None, IGNORE_COSCHEDULING, 2)
call("cuDevResourceGenerateDesc", address(description), part, 1)
call("cuGreenCtxCreate", address(green), description, 0, DEFAULT_STREAM)
call("cuCtxFromGreenCtx", address(context), green)
call("cuCtxSetCurrent", context)
calls, wanted = zip(*[pair for pair in zip(calls, wanted) if pair[0][1] != 1])
check(wanted)
"""
    run_python(CALLS + code)


def test_a_context_that_another_library_made_is_used():
    code = """
context = ctypes.c_void_p()
assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
ones = torch.ones(1 << 24, device="cuda")  # A new allocation, so it is that context's.
for slot in (0, 10):
    torch.cuda._sleep(20_000_000)
    ones.fill_(slot + 1)
    assert ops.add(ones, ones, config=pinned(slot)).min() == 2 * slot + 2
"""
    run_python(CALLS + code)
