"""`ops.declare`: a plain function, or a `Declaration`, becomes an operator like ours."""

import json
import pickle
from typing import Literal, NamedTuple, Optional

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import infini.ops as ops
from infini.ops import testing
from infini.ops._bench.declared import declared_jobs
from infini.ops._bench.measure import measure
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare import Autocast, Declaration, Kind, Parameter, Result, output
from infini.ops.plugin import Implementation
from support import DEVICES, pinned, run_cli, run_python
from support.backends import install_distribution, slowed

needs_dynamo = pytest.mark.skipif(torch.__version__ < "2.6", reason="tracing needs torch 2.6")


def gate(x: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """Gates."""
    return torch.sigmoid(x * scale if bias is None else x * scale + bias) * x


def gate_samples(make):
    return [{"x": make(4, 64)}, {"x": make(3, 8), "bias": make(8), "scale": 0.5}]


def one_sample(make):
    return [{"x": make(4, 64)}]


@pytest.fixture
def op(declare):
    return declare(samples=gate_samples)(gate)


def counted(function, calls):
    def run(x, bias, scale, out):
        calls.append(scale)
        out.copy_(function(x, bias, scale))

    return run


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_called_like_ours(op, device):
    x, bias, out = torch.randn(3, 4, 8, device=device)
    assert_close(op(x), gate(x))
    assert op(x, bias, 2, out) is out
    assert_close(out, gate(x, bias, 2))
    assert_close(op(x.T, scale=0.5, out=out.T), gate(x.T, scale=0.5))
    assert op(x[:0]).shape == (0, 8)
    assert op.__doc__.startswith(f"{op.__name__}(x, bias=None, scale=1.0, out=None)")
    assert getattr(ops, op.__name__) is op
    for kind, message, call in [
        (ValueError, "`out` has shape", lambda: op(x, out=out[1:])),
        (ValueError, "overlaps", lambda: op(x, out=x)),
        (TypeError, "`scale` must be a number", lambda: op(x, scale="2")),
        (RuntimeError, "must match the size", lambda: op(x, bias[:, :3])),
    ]:
        with pytest.raises(kind, match=f"`{op.__name__}`: .*{message}"):
            call()


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_tuned_explained_and_checked(op, install, device):
    calls = []
    install(
        "acme",
        Implementation(op.__name__, 21, slowed(counted(gate, calls))),
        Implementation(op.__name__, 22, counted(lambda x, bias, _: gate(x, bias), calls)),
        device_type=device,
    )
    x = torch.randn(4, 64, device=device)
    choice = ops.explain(op, x)
    assert (choice.source, choice.implementation_index, [*choice.timings]) == ("tuned", 8, [8, 21])
    assert "wrong result" in choice.declined[22]
    assert ops.explain(op, x).source == "stored"
    calls.clear()
    assert_close(op(x, scale=3, config=pinned(21)), gate(x, scale=3))
    assert calls == [3]
    right, wrong = testing.subjects("acme")
    testing.assert_conforms(right)
    with pytest.raises(AssertionError, match=r"x=float32\[4, 64\]/\[64, 1\], bias=None, scale=0.5"):
        testing.assert_conforms(wrong)


def test_its_samples_are_benchmarked(op):
    results = [measure(job, print) for job in declared_jobs([op.__name__], None, "cpu")]
    assert [(result.code, result.details.torch_latency_ms > 0) for result in results] == [
        (0, True)
    ] * 2


@pytest.mark.parametrize("slot", [None, 8, 21])
def test_gradients_come_from_the_function(op, install, slot):
    calls = []
    if slot:
        install("acme", Implementation(op.__name__, 21, counted(gate, calls)))
    x, bias = (torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    config = slot and pinned(slot)
    for function, inputs in [
        (lambda x, bias: op(x, bias, 0.5, config=config), (x, bias)),
        (lambda x: op(x, x, config=config), (x,)),
        (lambda bias: op(x.detach(), bias, config=config), (bias,)),
    ]:
        assert torch.autograd.gradcheck(function, inputs)
        assert torch.autograd.gradgradcheck(function, inputs)
    assert bool(calls) == (slot == 21)


@needs_dynamo
@pytest.mark.parametrize("slot", [8, 21])
def test_it_compiles_with_any_size(op, install, slot):
    calls = []
    install("acme", Implementation(op.__name__, 21, counted(gate, calls)))

    def function(x, pool):
        op(x.detach(), scale=2.0, out=pool[1], implementation_index=slot)
        return op(x, pool[1].clone(), implementation_index=slot).sum()

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5):
        x, pool = torch.randn(rows, 4, requires_grad=True), torch.zeros(2, rows, 4)
        total, wanted = compiled(x, pool), gate(x, gate(x.detach(), scale=2.0)).sum()
        assert_close(total, wanted)
        assert_close(*(torch.autograd.grad(result, x) for result in (total, wanted)))
        assert_close(pool[1], gate(x.detach(), scale=2.0))
    assert len(calls) == (4 if slot == 21 else 0)


class Extremes(NamedTuple):
    least: Tensor
    most: Tensor


def test_every_kind_of_parameter(declare, route):
    def samples(make):
        return [{"parts": [make(2, 3, 4)] * 2, "dims": [0, 2], "side": "low"}]

    @declare(samples=samples)
    def op(
        parts: list[Tensor],
        dims: tuple[int, ...],
        shift: Tensor | float = 0,
        more: Optional[list[Tensor]] = None,  # noqa: UP045
        dtype: torch.dtype = torch.float16,
        *,
        side: Literal["low", "high"],
        keep: bool = False,
    ) -> Extremes:
        total = (sum([*parts, *(more or ())]) + shift).to(dtype) * (1 if side == "low" else -1)
        return Extremes(total.amin(dims, keep), total.amax(dims, keep))

    x = torch.randn(2, 3, 4)
    for dims in ([0], (0, 1), [1, 2], [0, 1, 2], [], torch.Size([2])):
        for gradient in (False, True):
            x.requires_grad_(gradient)
            least, most = op([x], dims, 1, [x], torch.float64, side="high", keep=True)
            assert_close(least, (-2 * x - 1).double().amin(dims, True))
            assert_close(most, (-2 * x - 1).double().amax(dims, True))
    most = torch.empty(3, dtype=torch.float16)
    assert op([x.detach()], [0, 2], torch.ones(4), side="low", most=most)[1] is most
    assert_close(most, (x.detach() + 1).half().amax([0, 2]))
    with pytest.raises(TypeError, match="`dims` must be a list of integers"):
        op([x], [0.5], side="low")
    testing.assert_conforms(*testing.subjects("torch", [op.__name__])[-1:])


def test_a_result_is_never_an_input(declare):
    @declare(samples=one_sample)
    def op(x: Tensor) -> Tensor:
        return x

    for x in (torch.ones(3), torch.ones(3, requires_grad=True)):
        assert op(x).data_ptr() != x.data_ptr()


def test_a_function_may_read_values_and_is_tuned_on_valid_indices(declare, install):
    def pick(x: Tensor, rows: Tensor) -> Tensor:
        return torch.stack([x[row] for row in rows.tolist()])

    op = declare(samples=lambda make: [{"x": make(3, 8), "rows": torch.tensor([2, 0])}])(pick)
    install("acme", Implementation(op.__name__, 21, lambda x, rows: x.index_select(0, rows)))
    x, rows = torch.randn(2, 8), torch.tensor([[1, 9], [0, 9], [1, 9]])[:, 0]
    assert [*ops.explain(op, x, rows).timings] == [8, 21]
    assert_close(op(x, rows), x[rows])
    with pytest.raises(NotImplementedError, match="declare it with `infer=`"):
        op(x.to("meta"), rows.to("meta"))


def test_a_number_that_sets_a_shape_must_be_part_of_the_plan(declare):
    def head(x: Tensor, share: float) -> Tensor:
        return x[: int(len(x) * share)].clone()

    def samples(make):
        return [{"x": make(8), "share": 0.5}]

    x = torch.arange(8.0)
    with pytest.raises(ValueError, match="depends on `share`; declare it with"):
        declare(samples=samples)(head)(x, 0.5)
    op = declare(samples=samples, parameters={"share": {"kind": Kind.SETTING}})(head)
    assert [len(op(x, share)) for share in (0.5, 0.25)] == [4, 2]


def test_autocast_with_no_tensor_first(declare, route):
    def product(bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def samples(make):
        return [{"bias": None, "a": make(2, 2), "b": make(2, 2)}]

    op, x = declare(samples=samples, autocast=Autocast(lowers=True))(product), torch.eye(2)
    assert op(None, x, x).dtype is torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert op(None, x, x).dtype is torch.bfloat16
        assert op(None, x, x, stream=0).dtype is torch.bfloat16
        assert op(None, x.requires_grad_(), x).dtype is torch.bfloat16


def test_an_older_implementation_serves_calls_without_a_later_parameter(declare, install):
    def shifted(x: Tensor, *, bias: Tensor | None = None) -> Tensor:
        return x + (1 if bias is None else bias)

    op = declare(samples=one_sample, parameters={"bias": {"since": 2}})(shifted)
    install(
        "acme",
        Implementation(op.__name__, 21, lambda x, out: torch.add(x, 1, out=out)),
        Implementation(
            op.__name__, 22, lambda x, out, bias: shifted(x, bias=bias), schema_version=2
        ),
    )
    x = torch.randn(4)
    assert [*ops.explain(op, x).timings] == [8, 21, 22]
    assert_close(op(x, config=pinned(21)), x + 1)
    assert [*ops.explain(op, x, bias=x).timings] == [8, 22]
    assert_close(op(x, bias=x), 2 * x)
    with pytest.raises(NotImplementedError, match="schema version 1, and `bias` came with 2"):
        op(x, bias=x, config=pinned(21))


@pytest.mark.usefixtures("declare")
def test_the_full_form():
    op = ops.declare(
        Declaration(
            "acme::accumulate",
            "`total + x` into `total`, and its sum",
            (Parameter("total", mutated=True), Parameter("x"), output()),
            infer=lambda total, x, out: (Result((), total.dtype),),
            reference=lambda total, x, out: (total + x, (total + x).sum()),
            samples=lambda make: [{"total": make(5), "x": make(5)}],
            dtypes=(torch.float32,),
        )
    )
    total = torch.ones(3)
    assert (op(total, torch.ones(3)).item(), total.tolist()) == (6, [2, 2, 2])
    testing.assert_conforms(*testing.subjects("torch", ["acme"])[-1:])


def untyped(x) -> Tensor: ...
def any_number(*x: Tensor) -> Tensor: ...
def no_tensor(x: int) -> Tensor: ...
def no_result(x: Tensor) -> None: ...
def own_out(x: Tensor, out: Tensor) -> Tensor: ...
def own_control(x: Tensor, stream: int) -> Tensor: ...
def unresolved(x: "Nothing") -> Tensor: ...  # noqa: F821


@pytest.mark.parametrize(
    ("function", "fields", "message"),
    [
        (untyped, {}, "`x` needs one of these type hints"),
        (any_number, {}, "any number of arguments"),
        (no_tensor, {}, "must take a tensor"),
        (no_result, {}, "type hint of its result"),
        (own_out, {}, "`out` is a name that is taken"),
        (own_control, {}, "`stream` is a name that is taken"),
        (unresolved, {}, "type hints cannot be read"),
        (gate, {"samples": [{}]}, "`samples` must be like"),
        (gate, {"flop": 1}, "flop"),
        (gate, {"parameters": {"y": {}}}, "names `y`"),
        (gate, {"parameters": {"x": {"since": 2}}}, "`x` needs a default"),
        (gate, {"parameters": {"scale": {"since": 2}}}, "`scale` must default to `None`"),
    ],
)
def test_a_bad_declaration_adds_nothing(declare, function, fields, message):
    before = list(DECLARATIONS)
    with pytest.raises(ops.InfiniOpsError, match=message):
        declare(**{"samples": one_sample, **fields})(function)
    assert list(DECLARATIONS) == before


def test_bad_names_and_bad_functions(op, declare):
    for name in ("add", "mine", "a::b::c", "a::b__c", "a b::c", gate):
        with pytest.raises(ValueError, match="must be like 'acme::fused_thing'"):
            ops.declare(name, samples=one_sample)
    with pytest.raises(ValueError, match="already declared"):
        ops.declare(op.__name__, samples=one_sample)(gate)
    with pytest.raises(TypeError, match="needs `samples`"):
        ops.declare("acme::bare")

    def in_place(x: Tensor) -> Tensor:
        return x.mul_(2)

    def two(x: Tensor) -> Tensor:
        return x, x

    x = torch.ones(2)
    for function, message in [
        (in_place, "changes an argument"),
        (two, r"returned \(Tensor, Tensor"),
    ]:
        with pytest.raises(TypeError, match=message):
            declare(samples=one_sample)(function)(x)
    assert x.tolist() == [1, 1]
    misnamed = declare(samples=lambda make: [{"y": make(2)}])(gate)
    with pytest.raises(AssertionError, match="there is no parameter `y`"):
        testing.assert_conforms(*testing.subjects("torch", [misnamed.__name__])[-1:])


PACKAGE = """
import torch
import infini.ops as ops
from infini.ops.plugin import hookimpl

@ops.declare("acme::twice", samples=lambda make: [dict(x=make(4, 64), dims=[1])])
def twice(x: torch.Tensor, dims: list[int], mode: str = "Sum") -> torch.Tensor:
    assert mode in ("Sum", "Other")
    return 2 * x.sum(dims)

@hookimpl
def infini_ops_operators():
    return [twice]
"""


def test_a_package_may_only_declare(tmp_path, tuning_path):
    install_distribution(tmp_path, "acme", PACKAGE)
    site, workload = {"path": [tmp_path]}, tmp_path / "calls.jsonl"
    listed = json.loads(run_cli("list-backends", "--json", **site).stdout)
    assert [(b["declares"], b["available"]) for b in listed if b["name"] == "acme"] == [
        (["acme::twice"], True)
    ]
    (report,) = json.loads(run_cli("check", "--backend", "acme", "--json", **site).stdout)
    assert (report["operator"], report["conforms"]) == ("acme::twice", True)
    (result,) = json.loads(run_cli("bench", "--operator", "acme", "--json", **site).stdout)
    assert result["result_code"] == 0
    code = f"""
        import os, pickle, torch, acme
        os.environ.update(INFINI_OPS_RECORD_WORKLOAD={str(workload)!r}, INFINI_OPS_TUNING="frozen")
        acme.twice(torch.ones(2, 3), [0, 1], "Other")
        print(acme.ops.tuning.stats().misses, pickle.dumps(acme.twice).hex())
    """
    misses, pickled = run_python(code, **site).stdout.split()
    run_cli("tune", "--workload", str(workload), **site)
    assert (misses, run_python(code, **site).stdout.split()[0]) == ("1", "0")
    run_python(f"import pickle; assert pickle.loads(bytes.fromhex({pickled!r})).__name__", **site)


def test_it_pickles(op):
    assert pickle.loads(pickle.dumps(op)) is op
