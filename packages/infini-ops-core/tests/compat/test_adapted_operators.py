"""The C++ InfiniOps's other operators, against plain torch in fp64, on strided arguments."""

import inspect
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import infini.ops as ops
from infini.ops import _compat
from infini.ops.declare._declaration import class_name_of
from support import DEVICES, GPU, capture, pinned, run_python
from support.layouts import LAYOUTS

pytestmark = pytest.mark.usefixtures("untuned")
NAMES = sorted(set(_compat.NAMES.values()))
HEADS, KV_HEADS, DEPTH, BLOCK = 4, 2, 64, 16
LENGTHS, QUERIES = [1, 37, 16], [1, 5, 16]


class Maker:
    """Lays each tensor out in a buffer whose other bytes must stay as they are."""

    def __init__(self, device, layout, dtype=torch.float32):
        self.device, self.dtype, self._layout, self.made = device, dtype, LAYOUTS[layout], []

    def of(self, values, dtype=None):
        self.made.append(self._layout(torch.as_tensor(values, dtype=dtype).to(self.device)))
        return self.made[-1].tensor

    def __call__(self, *shape, dtype=None):
        return self.of(torch.randn(shape), dtype or self.dtype)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["contiguous", "stepped", "reversed"])
def make(request, device):
    maker = Maker(device, request.param)
    yield maker
    for guarded in maker.made:
        guarded.assert_guards_intact()


def wide(tensor):
    return tensor.cpu().double()


def assert_near(actual, wanted, **tolerances):
    torch.testing.assert_close(actual.cpu(), wanted.to(actual.dtype), **tolerances)


def causal_softmax(x):
    queries, keys = x.shape[-2:]
    return x.masked_fill(torch.ones(queries, keys).triu(keys - queries + 1) > 0, -math.inf).softmax(
        -1
    )


@pytest.mark.parametrize(
    ("name", "attributes", "oracle"),
    [
        ("relu", (), torch.relu),
        ("sigmoid", (), torch.sigmoid),
        ("gelu", ("none",), functional.gelu),
        ("gelutanh", (), lambda x: functional.gelu(x, approximate="tanh")),
        ("silu_and_mul", (), lambda x: functional.silu(x[..., :5]) * x[..., 5:]),
        ("softmax", (1, None), lambda x: x.softmax(1)),
        ("scaled_softmax", (0.3,), lambda x: (0.3 * x).softmax(-1)),
        ("causal_softmax", (), causal_softmax),
        ("rearrange", (), torch.clone),
        ("zeros", (), torch.zeros_like),
    ],
)
def test_one_input(make, name, attributes, oracle):
    operator, x = getattr(ops, f"{name}_infinilm"), make(2, 3, 10)
    before, wanted = x.clone(), oracle(wide(x))
    out = make(*wanted.shape)
    assert operator(x, *attributes, out) is out
    assert_near(out, wanted)
    assert_near(operator(x, *attributes), wanted)
    assert torch.equal(x, before)


@pytest.mark.parametrize("kind", ["auto", "fp8"])
def test_reshape_and_cache(make, kind):
    dtype, x = (torch.float32, 4) if kind == "auto" else (torch.uint8, 16)
    key, value, slots = make(4, 3, 32), make(4, 3, 32), [9, -1, 0, 6]
    caches = [make.of(torch.ones(s), dtype) for s in ((3, 3, 32 // x, 4, x), (3, 3, 32, 4))]
    scales, wanted = ([0.5, 2, 4], [0.25]), [cache.cpu().clone() for cache in caches]
    for rows, scale, cache in zip((key, value), scales, wanted, strict=True):
        rows = wide(rows)
        if kind == "fp8":
            rows = (rows / torch.tensor(scale)[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)
        for row, slot in zip(rows, slots, strict=True):
            if slot >= 0 and cache.dim() == 5:
                cache[slot // 4, :, :, slot % 4] = row.view(3, -1, x)
            elif slot >= 0:
                cache[slot // 4, :, :, slot % 4] = row
    given = (make.of(scale, torch.float32) for scale in scales)
    assert ops.reshape_and_cache(key, value, *caches, make.of(slots), *given, kind) is None
    assert all(map(torch.equal, (cache.cpu() for cache in caches), wanted))


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_kv_caching(make, index):
    rows, caches = [make(3, 2, 4, 8) for _ in "kv"], [make(3, 2, 9, 8) for _ in "kv"]
    wanted, past = [wide(cache) for cache in caches], [5, 0, 2]
    for new, cache in zip(rows, wanted, strict=True):
        for sequence, start in enumerate(past):
            cache[sequence, :, start : start + 4] = wide(new[sequence])
    ops.kv_caching_infinilm(*rows, make.of(past, index), *caches)
    assert all(map(torch.equal, map(wide, caches), wanted))


@pytest.mark.parametrize("past", [[2, 0], [0, -1]])
def test_kv_caching_never_reaches_another_sequence(device, past):
    k, (k_cache, v_cache) = (
        torch.ones(2, 1, 2, 8, device=device),
        torch.zeros(2, 2, 1, 3, 8).to(device),
    )
    arguments = k, k, torch.tensor(past, device=device), k_cache, v_cache
    if device == "cpu":
        with pytest.raises(IndexError, match="`kv_caching_infinilm`"):
            ops.kv_caching_infinilm(*arguments)
        assert not k_cache.any()
    else:
        ops.kv_caching_infinilm(*arguments)
        wanted = [[start <= i < start + 2 for i in range(3)] for start in past]
        assert k_cache[:, 0, :, 0].tolist() == wanted


def test_paged_caching(make):
    rows, caches = [make(3, 2, 8) for _ in "kv"], [make(4, 2, 3, 8) for _ in "kv"]
    wanted = [wide(cache) for cache in caches]
    for new, cache in zip(rows, wanted, strict=True):
        cache[3, :, 1], cache[0, :, 2] = wide(new[0]), wide(new[2])
    ops.paged_caching_infinilm(*rows, make.of([10, -1, 2]), *caches)
    assert all(map(torch.equal, map(wide, caches), wanted))


def paged_problem(make, queries, index=torch.int64, has_slopes=False):
    """Its arguments and its result. Whatever is unused holds garbage."""
    q, table = make(sum(queries), HEADS, DEPTH), [[4, -7, 99], [5, 0, 2], [3, 99, 99]]
    slopes = make.of([0.5, 0.25, 0.1, 0.02]) if has_slopes else None
    caches, results = torch.full((2, 6, KV_HEADS, BLOCK, DEPTH), math.nan, dtype=make.dtype), []
    for own, length, pages in zip(wide(q).split(queries), LENGTHS, table, strict=True):
        new = torch.randn(2, length, KV_HEADS, DEPTH).to(make.dtype)
        for position in range(length):
            caches[:, pages[position // BLOCK], :, position % BLOCK] = new[:, position]
        k, v = new.double().repeat_interleave(HEADS // KV_HEADS, 2)
        ahead = torch.arange(length) - torch.arange(length - len(own), length)[:, None]
        scores = 0.1 * torch.einsum("qhd,khd->hqk", own, k)
        scores += wide(slopes)[:, None, None] * ahead if has_slopes else 0
        weights = scores.masked_fill(ahead > 0, -math.inf).softmax(-1)
        results.append(torch.einsum("hqk,khd->qhd", weights, v))
    starts = [make.of([0, *torch.tensor(queries).cumsum(0)], index)] * (max(queries) > 1)
    places = make.of(table, index), make.of(LENGTHS, index), *starts
    return (q, *map(make.of, caches), *places, slopes, 0.1), torch.cat(results)


ATTENTIONS = pytest.mark.parametrize(
    ("name", "queries"),
    [("paged_attention_infinilm", [1, 1, 1]), ("paged_attention_prefill_infinilm", QUERIES)],
)


@ATTENTIONS
@pytest.mark.parametrize(("index", "has_slopes"), [(torch.int32, True), (torch.int64, False)])
def test_paged_attention(make, name, queries, index, has_slopes):
    arguments, wanted = paged_problem(make, queries, index, has_slopes)
    out = make(*wanted.shape)
    assert getattr(ops, name)(*arguments, out) is out
    assert_near(out, wanted)
    assert_near(getattr(ops, name)(*arguments), wanted)


@ATTENTIONS
def test_each_makers_attention_takes_the_layout_as_it_is(target, name, queries):
    arguments, wanted = paged_problem(Maker(target.device, "contiguous", torch.bfloat16), queries)
    operator = getattr(ops, name)
    _, passed, _ = operator._forwarded(arguments, {})
    assert [t.data_ptr() for t in passed[:3]] == [t.data_ptr() for t in arguments[:3]]
    slot = target.slot(operator._target.__name__)
    assert_near(operator(*arguments, config=pinned(slot)), wanted, rtol=1.6e-2, atol=1e-2)


def rotated(x, positions, sin, cos, pairs_neighbours):
    x, half = wide(x), x.shape[-1] // 2
    turns = torch.complex(wide(cos), wide(sin))[positions.cpu()].unsqueeze(-2)
    if pairs_neighbours:
        return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(-2)
    turned = torch.complex(x[..., :half], x[..., half:]) * turns
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("tokens", "ids"), [((3,), (3,)), ((2, 3), (3,)), ((2, 3), (2, 3))])
def test_rotary_embedding(make, is_neox, tokens, ids):
    x, out, tables = make(*tokens, 2, 16), make(*tokens, 2, 16), (make(9, 8), make(9, 8))
    rest = make.of(torch.randint(9, ids)), *tables, is_neox
    wanted = rotated(x, *rest)
    assert ops.rotary_embedding_infinilm(x, *rest, out) is out
    assert_near(out, wanted)
    assert_near(ops.rotary_embedding_infinilm(x, *rest), wanted)
    assert ops.rotary_embedding_infinilm(x, *rest, x) is x
    assert_near(x, wanted)


def drawn(logits, random_val, topp, topk, temperature):
    if topk == 1 or 0 in (random_val, topp, temperature):
        return int(logits.argmax())
    chances, tokens = (wide(logits) / temperature).softmax(0).sort(descending=True, stable=True)
    totals = chances.cumsum(0).tolist()
    least = random_val * min(totals[min(topk, len(totals)) - 1], topp)
    return next(int(t) for t, total in zip(tokens, totals, strict=True) if total >= least)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_random_sample(make, dtype):
    logits, seen = make(300, dtype=dtype), set()
    for settings in [
        *((share / 7, 0.8, 40, 0.7) for share in range(8)),
        *((share / 7, 0.5, topk, 2.0) for share in (3, 6) for topk in (0, 1, 1000)),
        (0.9, 0, 5, 1.0),
        (0.9, 1.0, 5, 0),
        (0.9, 1.0, 5, 1e-30),
    ]:
        out, wanted = make.of(-1, torch.int32), drawn(logits, *settings)
        assert ops.random_sample_infinilm(logits, *settings, out) is out
        assert out == ops.random_sample_infinilm(logits, *settings) == wanted
        seen.add(wanted)
    assert len(seen) > 8


@pytest.mark.parametrize(
    ("k", "p", "kept"),
    [
        (None, None, 4),
        ([3], None, 3),
        (None, [0.6], 2),
        ([2], [0.55], 1),  # Of the top two, the first has 4/7.
        *(([0], [p], 4) for p in (0.0, -1.0, 1.0, 7.0)),
    ],
)
def test_the_batch_samplers_follow_the_distribution(make, k, p, kept):
    draws, chances = 2000, torch.tensor([0.4, 0.3, 0.2, 0.1], dtype=torch.float64)
    logits, out = make.of(chances.log().expand(draws, 4), torch.float32), make.of([0] * draws).int()
    k, p = k and torch.tensor(k), p and torch.tensor(p).repeat(draws)
    wanted = functional.pad(chances[:kept] / chances[:kept].sum(), (0, 4 - kept))
    assert ops.top_k_top_p_sample_infinilm(logits, k, p, 7, 3, out) is out
    for tokens in (out, ops.top_k_top_p_sampler(logits, k, p, torch.empty_like(out))):
        shares = tokens.cpu().bincount(minlength=4) / draws
        assert ((shares - wanted).abs() <= 5 * (wanted * (1 - wanted) / draws).sqrt()).all()


def test_the_batch_samplers_repeat(device):
    logits = torch.zeros(64, 50, device=device)
    first, again, later = (
        ops.top_k_top_p_sample_infinilm(logits, None, None, 7, n) for n in (1, 1, 2)
    )
    assert (first.dtype, torch.equal(first, again), torch.equal(first, later)) == (
        torch.int32,
        1,
        0,
    )
    draws = [(torch.manual_seed(1), ops.top_k_top_p_sampler(logits))[1] for _ in range(2)]
    assert torch.equal(*draws)


@pytest.mark.parametrize("norm", [True, False])
def test_topksoftmax(make, norm):
    x, values, indices = make(5, 16), make(5, 3), make(5, 3, dtype=torch.int32)
    weights, ids = wide(x).softmax(1).topk(3)
    made = ops.topksoftmax_infinilm(x, 3, norm, values, indices)
    assert [id(tensor) for tensor in made] == [id(values), id(indices)]
    assert_near(values, weights / weights.sum(1, keepdim=True) if norm else weights)
    assert torch.equal(indices.cpu(), ids.int())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("stride", "padding"), [(2, 1), (1, "same"), (3, "valid")])
def test_convolutions(make, rank, stride, padding):
    make.dtype = torch.float64  # On a GPU, torch convolves fp32 in TF32.
    x, weight, bias = make(2, 4, *[9, 8, 7][:rank]), make(6, 2, *[2, 3, 4][:rank]), make(6)
    dilation, name = [3, 2, 1][:rank], f"conv{rank}d"
    wanted = getattr(functional, name)(*map(wide, (x, weight, bias)), stride, padding, dilation, 2)
    out, other = make(*wanted.shape), make(*wanted.shape[1:])
    assert getattr(ops, name)(x, weight, bias, [stride] * rank, padding, dilation, 2, out) is out
    assert ops.conv_infinilm(x[1], weight, bias, padding, stride, dilation, 2, other) is other
    assert_near(out, wanted)
    assert_near(other, wanted[1])


def test_a_convolution_of_four_dimensions(make):
    make.dtype = torch.float64
    x, weight, bias = make(2, 4, 6, 4, 3, 5), make(6, 2, 2, 2, 1, 3), make(6)
    padded, taps = functional.pad(wide(x), [1, 1] * 4), wide(weight).unbind(2)
    planes = [
        sum(
            functional.conv3d(padded[:, :, i + 3 * j], w, None, 2, groups=2)
            for j, w in enumerate(taps)
        )
        for i in (0, 2, 4)
    ]
    wanted = torch.stack(planes, 2) + wide(bias).view(6, 1, 1, 1, 1)
    out = make(*wanted.shape)
    assert ops.conv_infinilm(x, weight, bias, 1, 2, [3, 1, 1, 1], 2, out) is out
    assert_near(out, wanted)


def test_a_convolution_has_torchs_gradient():
    x, weight = torch.randn(1, 2, 5, requires_grad=True), torch.randn(3, 2, 3)
    ours, theirs = (torch.autograd.grad(s.conv1d(x, weight).sum(), x) for s in (ops, functional))
    torch.testing.assert_close(ours, theirs)


def one_call_of_each(device):
    make = Maker(device, "contiguous", torch.bfloat16)
    x, ids = make(3, 2, 16), make.of([2, 0, 1])

    def integers(*shape):
        return make(*shape, dtype=torch.int32)

    def caches(*shape):
        return make(*shape), make(*shape)

    calls = {
        "gelutanh_infinilm": (x, make(3, 2, 16)),
        "rearrange_infinilm": (x, make(3, 2, 16)),
        "zeros_infinilm": (x, make(3, 2, 16)),
        "kv_caching_infinilm": (*caches(3, 2, 2, 8), ids, *caches(3, 2, 5, 8)),
        "paged_caching_infinilm": (x, x, ids, *caches(2, 2, 4, 16)),
        "rotary_embedding_infinilm": (x, ids, *caches(4, 8), True, make(3, 2, 16)),
        "random_sample_infinilm": (make(50), 0.6, 0.9, 20, 1.5, integers()),
        "top_k_top_p_sample_infinilm": (make(3, 50), ids + 5, make.of([0.0]), 1, 2, integers(3)),
        "top_k_top_p_sampler": (make.of(torch.eye(3)), make.of([1]), None, integers(3)),
        "topksoftmax_infinilm": (make(3, 8), 2, True, make(3, 2).float(), integers(3, 2)),
        "conv1d": (x, make(4, 2, 2), None, 1, "same", 1, 1, make(3, 4, 16)),
        "paged_attention_infinilm": (*paged_problem(make, [1] * 3)[0], make(3, HEADS, DEPTH)),
        "paged_attention_prefill_infinilm": (*paged_problem(make, QUERIES)[0], make(22, 4, DEPTH)),
    }
    calls["reshape_and_cache"] = (x, x, make(2, 2, 2, 4, 8), make(2, 2, 16, 4), ids)
    return calls


def copies(calls):
    return {n: [v.clone() if torch.is_tensor(v) else v for v in args] for n, args in calls.items()}


def run_all(calls, **controls):
    for name, arguments in calls.items():
        getattr(ops, name)(*arguments, **controls)


def assert_same(calls, others):
    def tensors(each):
        return {name: list(filter(torch.is_tensor, arguments)) for name, arguments in each.items()}

    torch.testing.assert_close(tensors(calls), tensors(others), equal_nan=True)


def test_a_class_checks_its_arguments_and_runs_when_called(device):
    calls = one_call_of_each(device)
    before, wanted = copies(calls), copies(calls)
    run_all(wanted, implementation_index=8)
    classes = {name: getattr(ops, class_name_of(name)) for name in calls}
    made = {name: classes[name](*calls[name], implementation_index=8) for name in calls}
    for name, arguments in calls.items():
        assert ops.explain(made[name], *arguments, implementation_index=8).backend == "torch"
        with pytest.raises((ValueError, RuntimeError), match="not a registered slot"):
            made[name](*arguments, implementation_index=29)
    assert_same(calls, before)
    for name, arguments in calls.items():
        made[name](*arguments)
    assert_same(calls, wanted)
    with pytest.raises(ValueError, match="`seq_lens` must have shape"):
        ops.PagedAttentionInfinilm(*calls["paged_attention_infinilm"][:4], torch.ones(3, 1))


def test_they_compile_into_one_graph(device):
    calls = one_call_of_each(device)
    wanted = copies(calls)
    run_all(wanted)
    torch.compile(run_all, fullgraph=True, backend="aot_eager")(calls)
    assert_same(calls, wanted)


@GPU
def test_they_can_be_captured():
    calls = one_call_of_each("cuda")
    wanted, graph = copies(calls), torch.cuda.CUDAGraph()
    run_all(wanted)
    with capture(graph):
        run_all(calls)
    graph.replay()
    assert_same(calls, wanted)


@GPU
def test_every_step_runs_on_the_given_stream():
    calls, stream = one_call_of_each("cuda"), torch.cuda.Stream()
    wanted, late = copies(calls), copies(calls)
    run_all(wanted)
    for name, arguments in calls.items():
        pairs = [
            pair for pair in zip(late[name], arguments, strict=True) if torch.is_tensor(pair[0])
        ]
        for blank, _ in pairs:
            blank.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            for blank, values in pairs:
                blank.copy_(values)
        getattr(ops, name)(*late[name], stream=stream.cuda_stream)
    torch.cuda.synchronize()
    assert_same(late, wanted)


@pytest.mark.parametrize(
    ("name", "position", "value", "error", "message"),
    [
        ("paged_attention_infinilm", 1, torch.ones(3), ValueError, r"`k_cache`.*Hkv, block_size"),
        ("paged_attention_infinilm", 3, None, TypeError, "`block_tables` must be a tensor"),
        ("paged_attention_infinilm", 4, torch.tensor([1, 99, 1]), IndexError, "outside"),
        ("kv_caching_infinilm", 2, torch.tensor([0]), ValueError, "`past_kv_lengths` must have"),
        ("reshape_and_cache", 3, torch.ones(2, 2, 4, 16), ValueError, "`value_cache` must have"),
        ("rotary_embedding_infinilm", 1, torch.tensor([0, 1, 4]), IndexError, "from 0 to 3"),
        ("rotary_embedding_infinilm", 2, torch.ones(4, 16).bfloat16(), ValueError, "`sin_table`"),
        ("rotary_embedding_infinilm", 5, torch.ones(2, 3, 2, 16), ValueError, "`out` has shape"),
        ("random_sample_infinilm", 1, 1.5, ValueError, "`random_val` must be from 0 to 1"),
        ("random_sample_infinilm", 3, 2.5, TypeError, "`topk` must be an integer"),
        ("random_sample_infinilm", 5, torch.ones(()), TypeError, "an integer dtype"),
        ("conv1d", 3, 2, ValueError, "needs a `stride` of 1"),
        ("conv1d", 4, "full", ValueError, "`padding` must be one of"),
        ("conv1d", 5, [1, 1], ValueError, "`dilation` must be"),
        ("conv1d", 1, torch.ones(4, 2, 2, 2), ValueError, "must have 3 dimensions"),
        ("zeros_infinilm", 2, 0, TypeError, r"call it as `zeros_infinilm\(input, out=None\)`"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(name, position, value, error, message):
    calls = {name: list(one_call_of_each("cpu")[name])}
    calls[name][position : position + 1] = [value]
    before = copies(calls)
    with pytest.raises(error, match=f"^`{name}`: .*{message}") as caught:
        run_all(calls)
    assert isinstance(caught.value, ops.InfiniOpsError)
    assert_same(calls, before)


@pytest.mark.parametrize("name", NAMES)
def test_each_is_an_operator_like_the_rest_but_for_the_reference(name):
    operator, kind = getattr(ops, name), getattr(ops, class_name_of(name))
    assert (kind.__name__, kind._operator) == (class_name_of(name), operator)
    assert 8 in kind.active_implementation_indices("cpu")
    assert pickle.loads(pickle.dumps((operator, kind))) == (operator, kind)
    assert {name, kind.__name__} <= set(dir(ops)) - set(ops.__all__)
    assert "stream" in inspect.signature(operator).parameters
    kind.clear_cache()
    docs = Path(__file__).parents[4] / "docs"
    assert f"`{name}" in (docs / "compatibility.md").read_text()
    assert f"`{name}(" not in (docs / "reference.md").read_text()


def test_they_load_on_first_use():
    code = """
        import sys, infini.ops as ops
        print("infini.ops._compat" in sys.modules)
        from infini.ops import PagedAttentionInfinilm
        print("infini.ops._dispatch.aten" in sys.modules)
    """
    assert run_python(code).stdout.split() == ["False", "False"]
