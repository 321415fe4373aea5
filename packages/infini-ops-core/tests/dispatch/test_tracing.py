"""`torch.compile`, `torch.export` and `torch.library.opcheck`."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import infini.ops as ops
from infini.ops._cases.accuracy import comparable
from infini.ops._registry.operators import DECLARATIONS
from support import DEVICES, GPU, float_samples, run_python
from support.oracles import map_tensors

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="tracing needs torch 2.6")
each_operator = pytest.mark.parametrize("name", DECLARATIONS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def samples(name, device="cpu"):
    made = float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape, device=device))
    return list(made)


def outcome(function, keywords):
    """What it returns, and its arguments afterwards."""
    keywords = map_tensors(torch.clone, keywords)
    torch.manual_seed(0)
    return function(**keywords), [value for value in keywords.values() if torch.is_tensor(value)]


def with_outputs(name, keywords):
    made, _ = outcome(getattr(ops, name), keywords)
    declaration = DECLARATIONS[name]
    values = [keywords.get(p.name, p.default) for p in declaration.parameters]
    names = [declaration.parameters[position].name for position in declaration.outputs(values)]
    made = made if isinstance(made, tuple) else (made,)
    return keywords | {key: torch.zeros_like(t) for key, t in zip(names, made, strict=False)}


def compiled_whole(operator, **options):
    def function(**keywords):
        return operator(**keywords)

    return torch.compile(function, fullgraph=True, **options)


class Overloads(TorchFunctionMode):
    """Keeps the last call of each."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "infini":
            self.calls[function] = tree_map_only(torch.Tensor, torch.clone, args), kwargs
        return function(*args, **(kwargs or {}))


class Caller(torch.nn.Module):
    def __init__(self, name, settings):
        super().__init__()
        self.operator, self.settings = getattr(ops, name), settings

    def forward(self, tensors):
        return self.operator(**tensors, **self.settings)


@each_operator
def test_opcheck(name, monkeypatch):
    monkeypatch.setenv("INFINI_OPS_TUNING", "off")
    # The check for mutation compares with this, which has no kernel for fp8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda *ts, **k: allclose(*map(comparable, ts), **k))
    declaration = DECLARATIONS[name]
    calls = [k for keywords in samples(name) for k in (keywords, with_outputs(name, keywords))]
    with Overloads() as seen:
        for keywords in calls:
            outcome(getattr(ops, name), keywords)
    packet = getattr(torch.ops.infini, name)
    assert set(seen.calls) == {getattr(packet, overload) for overload in packet.overloads()}
    for overload, (args, kwargs) in seen.calls.items():
        given = {a.name for a, v in zip(overload._schema.arguments, args) if v is not None}  # noqa: B905
        is_differentiable = given.isdisjoint(declaration.gradient_excludes) and (
            declaration.gradients or declaration.recorded
        )
        if overload._schema.returns and is_differentiable:
            args = tree_map_only(
                torch.Tensor, lambda t: t.requires_grad_(t.is_floating_point()), args
            )
        assert set(torch.library.opcheck(overload, args, kwargs).values()) == {"SUCCESS"}


@each_operator
@pytest.mark.exhaustive
def test_it_compiles_whole_with_dynamic_shapes(name):
    operator = getattr(ops, name)
    compiled = compiled_whole(operator, dynamic=True, backend="aot_eager")
    keywords = samples(name)[-1]
    assert_close(outcome(compiled, keywords), outcome(operator, keywords))


@each_operator
def test_it_exports(name):
    keywords = with_outputs(name, samples(name)[-1])
    tensors = {k: v for k, v in keywords.items() if torch.is_tensor(v) or k == "tensors"}
    module = Caller(name, {k: v for k, v in keywords.items() if k not in tensors})
    program = torch.export.export(module, (map_tensors(torch.clone, tensors),))
    assert f"infini.{name}" in str(program.graph)
    exported = program.module()
    assert_close(outcome(lambda **t: exported(t), tensors), outcome(lambda **t: module(t), tensors))


@GPU
@each_operator
def test_it_replays_in_the_compilers_graphs(name):
    operator = getattr(ops, name)
    compiled = compiled_whole(operator, mode="reduce-overhead")
    keywords = samples(name, "cuda")[0]
    for _ in ("warm-up", "capture", "replay"):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(outcome(compiled, keywords), outcome(operator, keywords))


def test_a_new_length_compiles_no_layer_again():
    def layer(x, weight, up):
        hidden = ops.linear(ops.rms_norm(x, weight), up)
        heads = ops.silu_and_mul(hidden).view(1, -1, 2, 4).transpose(1, 2)
        return ops.softmax(ops.scaled_dot_product_attention(heads, heads, heads, is_causal=True))

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    weights = torch.randn(8, requires_grad=True), torch.randn(16, 8, requires_grad=True)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.autocast("cpu"):
        for tokens in (3, 5, 70):
            x = torch.randn(tokens, 8)
            results = [function(x, *weights) for function in (compiled, layer)]
            assert results[0].dtype is torch.bfloat16
            assert_close(*results)
            assert_close(*(torch.autograd.grad(y.square().sum(), weights) for y in results))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_traces_add_whole(device, dynamic):
    def function(a, b, out):
        ops.add(a * 2, b, out)
        return ops.add(out, 1.5, alpha=2, implementation_index=8) + ops.add(a, b)

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for rows in (3, 5):
        a, b, out = (torch.randn(rows, 4, device=device) for _ in range(3))
        assert_close(compiled(a, b, out), 3 * a + 2 * b + 3)
        assert_close(out, 2 * a + b)


def test_every_operator_compiles_before_any_eager_call():
    code = """
        import torch, infini.ops as ops
        from infini.ops._cases.values import maker
        from infini.ops._registry.operators import DECLARATIONS

        for name, declaration in DECLARATIONS.items():
            operator = getattr(ops, name)
            keywords = next(iter(declaration.samples(maker(torch.float32))))
            torch.compiler.reset()
            options = {"fullgraph": True, "dynamic": True, "backend": "eager"}
            torch.compile(lambda: operator(**keywords), **options)()
            print(name)
    """
    assert run_python(code, INFINI_OPS_TUNING="off").stdout.split() == list(DECLARATIONS)


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_an_eager_call_beside_a_graph_break_still_tunes():
    def function(x):
        return ops.add(x * 2, x, stream=0) + 1

    x = torch.randn(6)
    assert_close(torch.compile(function, backend="eager")(x), 3 * x + 1)
    assert ops.tuning.lookup(ops.add, x, x) in (0, 8)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Module(torch.nn.Module):
        def forward(self, a, b):
            return ops.add(ops.add(a, b), b, 2, torch.empty_like(a))

    program = torch.export.export(Module(), (torch.randn(4), torch.randn(4)), strict=strict)
    a, b = torch.randn(2, 4)
    assert_close(program.module()(a, b), a + 3 * b)


def test_one_output_may_decide_the_shapes_of_the_rest():
    def route(scores, ids):
        return ops.topk_softmax(scores, topk_indices=ids)[0]

    scores, ids = torch.tensor([[0.0, 2.0, 1.0]]), torch.zeros(1, 2, dtype=torch.int64)
    weights = torch.compile(route, fullgraph=True, backend="aot_eager")(scores, ids)
    assert ids.tolist() == [[1, 2]]
    assert_close(weights, scores.softmax(1)[:, 1:])
