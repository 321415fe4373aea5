"""Canonical forms, short forms, classes and `Config`."""

import copy
import inspect
import json
import pickle
from importlib.util import find_spec

import numpy
import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import Implementation
from support import pinned
from support.backends import plain_add


@pytest.fixture(params=["native", "traced"])
def call(request):
    """The native binder, and the Python one that `torch.compile` traces."""
    if request.param == "native":
        return lambda operator, *args, **kwargs: operator(*args, **kwargs)
    return lambda operator, *args, **kwargs: operator.__call__(*args, **kwargs)


def test_arithmetic_forms(call):
    a, b, out = torch.randn(3, 5, 4)
    for _ in range(2):
        assert call(ops.add, a, b, out) is out
        assert_close(out, a + b)
        assert_close(call(ops.add, a, b, 2, out), a + 2 * b)
        assert_close(call(ops.add, out=out, alpha=3, other=b, input=a), a + 3 * b)
        assert_close(call(ops.sub, a, 1.5, out), a - 1.5)
        assert_close(call(ops.mul, a, b, None), a * b)
        assert_close(call(ops.div, a, b, out), a / b)
        assert_close(call(ops.div, a, b, "floor", out), torch.div(a, b, rounding_mode="floor"))
        assert_close(call(ops.div, a, b, "trunc", out), torch.div(a, b, rounding_mode="trunc"))


def test_a_call_without_an_output_changes_no_input(call):
    x, y = torch.randn(2, 4)
    before = x.clone()
    assert_close(call(ops.sub, x, y, 2), before - 2 * y)
    assert torch.equal(x, before)


def test_gemm_forms(call):
    a, b, c = torch.randn(3, 4, 4)
    y = torch.full((4, 4), torch.nan)
    assert call(ops.gemm, a, b, y) is y
    assert_close(y, a @ b)
    assert_close(call(ops.gemm, a, b, c, alpha=2), 2 * a @ b + c)
    assert_close(call(ops.gemm, a, b, c, 2, 3), 2 * a @ b + 3 * c)
    assert_close(call(ops.gemm, a, b, c, None, None, None, None, y), a @ b + c)
    assert_close(call(ops.gemm, a, b, None, 1.0, 1.0, 0, 1, y), a @ b.T)
    assert_close(call(ops.gemm, a, b, 2.0, 3.0, 1, 0, y.copy_(c)), 2 * a.T @ b + 3 * c)
    assert_close(call(ops.gemm, a, b, None, None, None, None, y.copy_(c)), a @ b + c)


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_transposing_short_forms(call, trans_a, trans_b, batch):
    a, b, bias = torch.randn(*batch, 3, 4), torch.randn(*batch, 4, 5), torch.randn(5)
    given = (a.mT.contiguous() if trans_a else a, b.mT.contiguous() if trans_b else b)
    out = torch.empty(*batch, 3, 5)
    assert_close(call(ops.matmul, *given, out, trans_a, trans_b), a @ b)
    assert_close(call(ops.linear, *given, bias, trans_a, trans_b, out), a @ b + bias)
    assert_close(call(ops.linear, *given, None, trans_a, trans_b, out), a @ b)


def test_other_forms(call):
    x, weight, bias = torch.randn(3, 4), torch.randn(3, 4), torch.randn(3)
    assert_close(call(ops.linear, x, weight, bias), x @ weight.T + bias)
    assert call(ops.cast, x, dtype=torch.half).dtype is torch.half
    assert call(ops.cast, x, dtype=torch.double).dtype is torch.double
    assert_close(call(ops.cast, x, torch.empty(3, 4).half()), x.half())
    assert_close(call(ops.cat, (x, x), 1, torch.empty(3, 8)), torch.cat([x, x], 1))
    assert_close(call(ops.copy, x[0], False, torch.empty(3, 4)), x[0].expand(3, 4))
    out = torch.empty(3, 4)
    assert call(ops.rms_norm, x, weight[0], out) is out
    assert_close(out, call(ops.rms_norm, x, weight[0], 1e-6))


def test_numpy_numbers(call):
    x = torch.ones(2, 2)
    assert_close(call(ops.add, x, numpy.float32(1.5), numpy.int64(2)), x + 3)
    assert_close(call(ops.mul, x, numpy.float64(2), implementation_index=numpy.int8(8)), x * 2)
    assert call(ops.cat, [x, x], numpy.int32(1)).shape == (2, 4)
    assert_close(call(ops.gemm, x, x, trans_a=numpy.True_), x * 2)


def test_allocated_outputs_keep_the_inputs_dimension_order(call):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for _ in range(2):
        assert call(ops.add, x, x).stride() == x.stride()


def test_more_forms_than_the_binder_remembers():
    x = torch.ones(2)
    for i in range(200):
        number = type(f"Number{i}", (float,), {})
        assert ops.add(x, number(i)).tolist() == [1 + i] * 2


def test_classes():
    a, b, out = torch.ones(3, 4)
    add = ops.Add(a, b, out, implementation_index=8)
    assert out.tolist() == [1] * 4
    assert add(a, b, out).tolist() == [2] * 4
    with pytest.raises(ValueError, match="broadcast"):
        ops.Add(a, torch.ones(3), out)
    assert {"RmsNorm", "SiluAndMul", "Gemm", *DECLARATIONS} <= set(ops.__all__)


def test_active_implementation_indices(install):
    assert ops.Add.active_implementation_indices("cpu") == [0, 8]
    install("acme", Implementation("add", 21, plain_add), Implementation("add", 11, plain_add))
    assert ops.Add.active_implementation_indices(torch.device("cpu")) == [0, 8, 11, 21]
    assert ops.Mul.active_implementation_indices("CPU") == [0, 8]
    for unknown in ("nonsense", "nn", "", "cambricon", "cpu:7"):
        assert ops.Add.active_implementation_indices(unknown) == []
    on_gpu = [0, 8, *[9] * bool(find_spec("ninetoothed")), *[10] * bool(find_spec("triton"))]
    for name in ("cuda", "nvidia"):
        assert ops.Add.active_implementation_indices(name) == on_gpu * torch.cuda.is_available()


def test_operators_are_ordinary_objects():
    assert pickle.loads(pickle.dumps(ops.add)) is copy.deepcopy(ops.add) is ops.add
    assert list(inspect.signature(ops.add).parameters)[:4] == ["input", "other", "alpha", "out"]
    assert "rms_norm(input, weight, eps=1e-06, out=None, *" in ops.rms_norm.__doc__


def test_config_selects_and_the_keyword_wins(install):
    install("acme", Implementation("add", 21, lambda input, other, alpha, out: out.fill_(21)))
    x = torch.ones(1)
    for _ in range(2):
        assert ops.add(x, x, config=pinned(21)).item() == 21
        assert ops.add(x, x, config=pinned(21), implementation_index=8).item() == 2
        assert ops.add(x, x, implementation_index=21).item() == 21
        assert ops.add(x, x, config=ops.Config(auto_select=False)).item() == 2
    assert ops.tuning.lookup(ops.add, x, x) is None


def test_extension_reaches_the_implementation_and_keys_the_plan(install):
    def prepare(call, variant):
        value = call.extension["value"]
        return lambda input, other, alpha, out: out.fill_(value)

    install("acme", Implementation("add", 21, prepare=prepare))
    x, options = torch.ones(1), {}
    configs = []
    for value in range(3):
        options["value"] = value
        configs.append(ops.Config(implementation_index=21, strict=True, extension=options))
    assert [ops.add(x, x, config=config).item() for config in configs * 2] == [0, 1, 2] * 2


def test_a_declining_pin_warns_once_or_raises(install):
    install("acme", Implementation("add", 21, plain_add, declines=lambda call: "too small"))
    with pytest.warns(RuntimeWarning, match="slot 21.*too small") as caught:
        results = [ops.add(torch.ones(n), 1, implementation_index=21).tolist() for n in (1, 2, 1)]
    assert (len(caught), results) == (1, [[2], [2, 2], [2]])
    with pytest.raises(ops.InfiniOpsError, match="too small"):
        ops.add(torch.ones(1), 1, config=pinned(21))
    choice = ops.explain(ops.add, torch.ones(1), 1, implementation_index=21)
    assert (choice.implementation_index, choice.declined) == (8, {21: "too small"})


def test_tracing_prints_one_line_per_call(monkeypatch, capsys):
    monkeypatch.setenv("INFINI_OPS_TRACE_CALLS", "1")
    x = torch.ones(3)
    ops.add(x, x), ops.add(x, x), ops.mul(x, x)
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert [(x["operator"], x["device"], x["implementation"]) for x in lines] == [
        (name, "cpu", 0) for name in ("add", "add", "mul")
    ]
