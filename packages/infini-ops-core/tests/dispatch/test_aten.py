"""The rest of PyTorch: ATen's operators, in slot 8."""

import importlib.util
import json
import pickle
import pydoc

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._dispatch.aten.operator import AtenOperator
from support import DEVICES, GPU, pinned, run_python

needs_dynamo = pytest.mark.skipif(torch.__version__ < "2.6", reason="tracing needs torch 2.6")


@pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="OpInfo needs expecttest")
@pytest.mark.parametrize("device", DEVICES)
def test_opinfo_samples(device):
    output = run_python(f"from support.opinfo import main; main({device!r}, most=3)").stdout
    report = json.loads(output.splitlines()[-1])
    assert report["failures"] == {}
    assert len(report["passed"]) > 400


def test_none_is_built_at_import():
    code = """
        import sys, infini.ops as ops
        assert "infini.ops._dispatch.aten" not in sys.modules
        from infini.ops._dispatch import aten
        from infini.ops import Exp
        from infini.ops import *
        print(list(aten._built), sum([1, 2]))
    """
    assert run_python(code).stdout.split() == ["['exp']", "3"]


def test_each_has_a_class_of_its_own():
    names = [name for name in dir(ops) if isinstance(getattr(ops, name), AtenOperator)]
    assert len(names) > 400
    for name in names:
        made = getattr(ops, "".join(word.capitalize() for word in name.split("_")))
        assert made._operator is getattr(ops, name)
        assert made.active_implementation_indices("cpu") == [8]


@pytest.mark.parametrize("name", ["view", "View", "exp_", "_softmax", "nothing", "__path2__"])
def test_other_names_are_missing(name):
    with pytest.raises(AttributeError, match=name):
        getattr(ops, name)


def test_argument_orders():
    x, index = torch.randn(3, 4), torch.tensor([[1, 0]])
    for call, wanted in [
        (lambda out: ops.exp(x, out), x.exp()),
        (lambda out: ops.cumsum(x, 1, None, out), x.cumsum(1)),
        (lambda out: ops.cumsum(x, 1, torch.float64, out), x.double().cumsum(1)),
        (lambda out: ops.gather(x, index, 1, False, out), x.gather(1, index)),
        (lambda out: ops.gather(x, 1, index, 0, out), x.gather(1, index)),
        (lambda out: ops.gather(input=x, dim=1, index=index, out=out), x.gather(1, index)),
        (lambda out: ops.pow(x, 2, out), x**2),
        (lambda out: ops.pow(2, x, out), 2**x),
        (lambda out: ops.remainder(2, x, out), 2 % x),
        (lambda out: ops.subtract(x, 2, out=out), x - 2),
        (lambda out: ops.internal_log_softmax(x, 1, False, out), x.log_softmax(1)),
        (lambda out: ops.sum(x, numpy.int64(0), out=out), x.sum(0)),
        (lambda out: ops.clamp(x, numpy.float32(0), out=out), x.relu()),
        (lambda out: ops.stack((x, x), 1, out), torch.stack((x, x), 1)),
        (lambda out: ops.arange(2, 5, out=out), torch.arange(2, 5)),
    ]:
        for _ in ("bound anew", "remembered"):
            out = torch.zeros_like(wanted)
            assert call(out) is out
            assert_close(out, wanted)
            assert_close(call(None), wanted)


def test_the_output_gives_its_dtype():
    x, out = torch.ones(300, dtype=torch.bfloat16), torch.zeros(300)
    assert ops.cumsum(x, 0, out=out).tolist() == list(range(1, 301))
    spectrum = torch.zeros(2, 3, dtype=torch.cdouble)
    ops.fft_ihfft2(out[:8].view(2, 4), out=spectrum)
    assert_close(spectrum.cfloat(), torch.fft.ihfft2(out[:8].view(2, 4)))
    wanted = torch.randn(300, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    drawn = ops.randn([300], out.double(), generator=torch.Generator().manual_seed(1))
    assert_close(drawn, wanted)
    matrix = torch.randn(300, 300)
    with torch.autocast("cpu"):
        ops.mv(matrix, matrix[0], out)
    assert_close(out, matrix @ matrix[0])


def test_a_whole_form_wins():
    x, t = torch.tensor([1.0, 5.0]), torch.tensor(3.0)
    assert ops.max(x, other=t).tolist() == [3, 5]
    assert ops.max(x, t) is t
    assert t == 5


def test_several_outputs():
    x, values = torch.tensor([3.0, 1.0, 2.0]), torch.zeros(2)
    returned = ops.topk(x, 2, values=values)
    assert returned[0] is values
    assert (values.tolist(), returned[1].tolist()) == ([3, 2], [0, 2])
    with pytest.raises(TypeError, match="`values` has dtype"):
        ops.topk(x, 2, values=values.int())


def test_generator_is_keyword_only():
    x, out = torch.full((64,), 0.5), torch.zeros(64)
    ops.bernoulli(x, out, generator=torch.Generator().manual_seed(1))
    assert_close(out, torch.bernoulli(x, generator=torch.Generator().manual_seed(1)))
    with pytest.raises(TypeError, match=r"\*, generator=None"):
        ops.bernoulli(x, torch.Generator(), out)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 1, 3, 5])
@pytest.mark.parametrize("call", [ops.exp, lambda x, out: ops.cumsum(x, 0, out=out), ops.nonzero])
def test_an_output_is_never_resized(call, size):
    buffer = torch.zeros(8, dtype=torch.int64 if call is ops.nonzero else torch.float32)
    out = buffer[:size]
    with pytest.raises(ValueError, match=rf"`out` has shape \[{size}\], but the result has shape"):
        call(torch.ones(4), out)
    assert out.shape == (size,)
    assert not buffer.any()


def test_an_output_is_not_broadcast_to():
    for shapes in [((4,), (4,), (2, 4)), ((1, 4), (2, 1), (1, 4))]:
        with pytest.raises(ValueError, match="`out` has shape"):
            ops.maximum(*map(torch.ones, shapes))


def test_overlaps(route):
    x = torch.randn(4, 4)
    wanted = x.flip(0).exp()
    assert_close(ops.exp(ops.flip(x, [0], x), x), wanted)
    assert_close(ops.neg(x[:, :2], x[:, 2:]), -x[:, :2])
    for call in (
        lambda: ops.exp(x, x.T),
        lambda: ops.exp(x[:, :2], x[:, 1:3]),
        lambda: ops.exp(x, torch.zeros(4).expand(4, 4)),
        lambda: ops.aminmax(x, 0, False, *[torch.zeros(4)] * 2),
    ):
        with pytest.raises(ValueError, match="overlaps"):
            call()


def test_errors_name_the_operator():
    x = torch.ones(2)
    for kind, message, call in [
        (TypeError, r"`exp`: no form takes \(str\).*`exp\(input, out=None\)`", lambda: ops.exp("")),
        (TypeError, "`exp`: no form takes", lambda: ops.Exp(x, input=x)),
        (TypeError, "`exp`: no form takes", lambda: ops.exp(x, result=x)),
        (TypeError, "`stack`: no form takes", lambda: ops.stack([x, 1])),
        (NotImplementedError, "`exp`: .*Sparse", lambda: ops.exp(x.to_sparse(), x)),
        (TypeError, "`exp`: `stream` must be", lambda: ops.exp(x, stream="")),
        (IndexError, "`cumsum`: Dimension out of range", lambda: ops.cumsum(x, 3)),
        (RuntimeError, "`dot`: inconsistent", lambda: ops.dot(x, torch.ones(3))),
        (ValueError, "`exp`: .*only slot 8", lambda: ops.exp(x, implementation_index=0)),
        (TypeError, "slots to choose from", lambda: ops.tuning.lookup(ops.exp, x)),
    ]:
        with pytest.raises(kind, match=message) as caught:
            call()
        assert isinstance(caught.value, ops.InfiniOpsError)


def test_it_is_an_operator_like_the_others(monkeypatch, capsys):
    x, out = torch.randn(2, 3)
    assert_close(ops.Exp(x, out, config=pinned(8))(x, out, stream=0), x.exp())
    ops.Exp.clear_cache()
    assert ops.Exp.active_implementation_indices("nothing") == []
    assert ops.explain(ops.exp, x).implementation_index == 8
    assert pickle.loads(pickle.dumps((ops.exp, ops.Exp))) == (ops.exp, ops.Exp)
    assert "gather(input, index, dim, sparse_grad=False, out=None)" in pydoc.render_doc(ops.gather)
    monkeypatch.setenv("INFINI_OPS_TRACE_CALLS", "1")
    ops.exp(x)
    line = json.loads(capsys.readouterr().err)
    assert (line["operator"], line["device"], line["implementation"]) == ("exp", "cpu", 8)


def test_gradients():
    x = torch.randn(3, requires_grad=True)
    ops.exp(x).sum().backward()
    assert_close(x.grad, x.exp())
    for arguments in [(x, torch.zeros(3)), (torch.zeros(3), x)]:
        with pytest.raises(NotImplementedError, match="`exp`: it is not differentiable with an"):
            ops.exp(*arguments)


def test_fake_and_meta_tensors():
    for context in (FakeTensorMode(), torch.device("meta")):
        with context:
            x, out = torch.empty(3, 4), torch.empty(3)
            assert ops.amax(x, [1], False, out) is out
            assert ops.amax(x, [0]).shape == (4,)


@needs_dynamo
def test_it_compiles_from_cold():
    code = """
        import torch, infini.ops as ops

        def function(x, out):
            ops.cumsum(ops.exp(x), 1, None, out)
            values, _ = ops.topk(out, 2, implementation_index=8)
            return ops.stack([values, ops.sin(values, torch.empty_like(values))])

        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        for rows in (3, 5):
            x, out = torch.randn(rows, 4), torch.zeros(4, rows).T
            top = x.exp().cumsum(1).topk(2).values
            torch.testing.assert_close(compiled(x, out), torch.stack([top, top.sin()]))
            torch.testing.assert_close(out, x.exp().cumsum(1))
    """
    run_python(code)


@GPU
def test_it_runs_on_the_given_stream():
    x, out, stream = (
        torch.zeros(8, device="cuda"),
        torch.zeros(8, device="cuda"),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
    ops.neg(x, out, stream=stream)
    stream.synchronize()
    assert out.tolist() == [-1] * 8


def test_a_lone_dimension_reaches_torch_as_a_number():
    """Making a list of it would cost more than the rest of our part."""
    x = torch.ones(2, 3)
    ops.sum(x, 1)
    route = ops.sum._route((x, 1), {})
    assert route.is_torchs
    assert (1, 0, None) in route.sources
