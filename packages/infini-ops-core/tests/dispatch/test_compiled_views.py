"""A compiled call writes to the view that it was given, wherever that lies."""

import importlib

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from support import DEVICES

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="tracing needs torch 2.6")


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setenv("INFINI_OPS_TUNING", "off")
    torch.compiler.reset()
    # A cached graph would pass whatever the tracing now does.
    with importlib.import_module("torch._inductor.config").patch(fx_graph_cache=False):
        yield


def into_an_intermediate(x, pool):
    doubled = (pool.mT * 2).mT
    ops.add(x, x, out=doubled[1])
    return doubled


def chained(x, pool):
    ops.add(x, x, out=pool[1])
    ops.mul(pool[1], x, out=pool[1])
    return ops.sub(pool[1], x, out=pool[-1])


WRITES = {
    "slice": lambda x, pool: ops.add(x[None], x, out=pool[1:2]),
    "columns": lambda x, pool: ops.add(x[:, 1:], 1, out=pool[:, :, 1:][2]),
    "two of one base": lambda x, pool: ops.fused_add_rms_norm(pool[1], pool[2], None, 1e-6),
    "one output of two": lambda x, pool: ops.add_rms_norm(x, x, x[0], residual_out=pool[2]),
    "another dtype": lambda x, pool: ops.copy(x.view(torch.int32), out=pool.view(torch.int32)[1]),
    "an intermediate": into_an_intermediate,
    "chained": chained,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [True, None])
def test_a_symbolic_offset_is_kept(device, dynamic):
    compiled = torch.compile(lambda x, pool: ops.add(x, x, out=pool[1]), dynamic=dynamic)
    for rows in (8, 5):
        pool = torch.zeros(3, rows, 16, device=device)
        compiled(torch.ones(rows, 16, device=device), pool)
        assert [part.unique().tolist() for part in pool] == [[0], [2], [0]]
    assert torch._inductor.config.enable_auto_functionalized_v2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("write", WRITES)
def test_any_view_of_a_base_that_moves(device, write):
    compiled = torch.compile(WRITES[write], dynamic=True, fullgraph=True)
    for rows, first in [(8, 1), (5, 2)]:
        x, buffer = torch.randn(rows, 16, device=device), torch.randn(6, rows, 16, device=device)
        twin, place = buffer.clone(), slice(first, first + 3)
        assert_close(compiled(x, buffer[place]), WRITES[write](x, twin[place]))
        assert_close(buffer, twin)


def append(q, new, pool, lengths):
    return ops.flash_attn_with_kvcache(q, pool[1, 0], pool[1, 1], new, -new, cache_seqlens=lengths)


def write_pages(q, new, pool, lengths):
    rows = new[:, 0]
    ops.reshape_and_cache_flash(rows, -rows, lengths, None, None, "auto", pool[1, 0], pool[1, 1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("step", [append, write_pages])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_is_written_in_its_own_layer_and_never_copied(device, step, grad_mode):
    compiled = torch.compile(step, dynamic=True, fullgraph=True)
    with grad_mode():
        q, new = torch.randn(2, 3, 1, 4, 64, device=device).half()
        pool = torch.zeros(2, 2, 3, 40, 4, 64, device=device).half()
        twin, lengths = pool.clone(), torch.tensor([5, 0, 9], device=device)
        assert_close(compiled(q, new, pool, lengths), step(q, new, twin, lengths))
        assert torch.equal(pool, twin)
        assert (pool[0].count_nonzero(), pool[1].count_nonzero()) == (0, 2 * new.count_nonzero())

        seen, run = [], ops._native.call_below_torch
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                ops._native, "call_below_torch", lambda *call: (seen.extend(call[1]), run(*call))[1]
            )
            compiled(q, new, pool, lengths)
        addresses = {tensor.data_ptr() for tensor in seen if torch.is_tensor(tensor)}
        assert {pool[1, 0].data_ptr(), pool[1, 1].data_ptr()} <= addresses
