"""The transformer operators against fp64, in awkward layouts, and at their edges."""

import random

import pytest
import torch

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._binding import bind
from infini.ops.declare._checking import allocate, check
from support import (
    ATTENTIONS,
    DEVICES,
    FLOATS,
    TRANSFORMER,
    UNSANITIZED_TARGETS,
    capture,
    float_samples,
)
from support.layouts import LAYOUTS, random_layout
from support.oracles import assert_right, map_tensors
from support.transformer_oracles import (
    assert_written,
    check_guarded,
    expected,
    run_and_check,
    written,
)

each_operator = pytest.mark.parametrize("name", TRANSFORMER)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def only(*names):
    """As a parameter, so that targets which lack the operator are left out."""
    return pytest.mark.parametrize("name", names)


def samples(name, target, dtype=torch.float32):
    return float_samples(DECLARATIONS[name], lambda *shape: target.randn(*shape, dtype=dtype))


def typical_sample(name, target):
    """One that every slot takes."""
    every = samples(name, target, torch.bfloat16)
    released = [keywords for keywords in every if not keywords.keys() & {"min_p", "mrope_section"}]
    return released[0 if name in ATTENTIONS else -2]


@each_operator
@each_dtype
def test_samples_in_every_layout(target, name, dtype):
    if target.maker == "vendor" and dtype is torch.float32 and name in ATTENTIONS:
        pytest.skip("these kernels take 16-bit tensors")
    rng, checked = random.Random(name), 0
    for keywords in samples(name, target, dtype):
        layouts = [*LAYOUTS.values(), lambda values: random_layout(values, rng)]
        if target.is_interpreted:
            layouts = layouts[-1:]
        with target.unless_declined():
            made = run_and_check(target.call, name, map_tensors(torch.clone, keywords))
            checked += 1
            wanted = expected(name, keywords)
            for layout in layouts:
                with target.unless_declined():
                    check_guarded(target.call, name, keywords, made, wanted, layout)
    assert checked


@each_operator
def test_every_route_and_a_warm_plan(target, route, name):
    for _ in range(2):
        run_and_check(target.call, name, typical_sample(name, target))


@each_operator
@each_dtype
def test_the_reference_is_right_and_writes_nothing(name, dtype):
    declaration = DECLARATIONS[name]

    def call(_, **keywords):
        values = bind(declaration, (), keywords)
        device, results = check(declaration, values)
        for position, result in zip(declaration.outputs(values), results, strict=True):
            values[position] = allocate(result, device)
        targets = [values[position] for position in declaration.written(values)]
        return [r.to(t.dtype) for r, t in zip(declaration.reference(*values), targets, strict=True)]

    for keywords in float_samples(declaration, lambda *shape: torch.randn(shape).to(dtype)):
        wanted, before = expected(name, keywords), map_tensors(torch.clone, keywords)
        assert_written(name, dict(zip(wanted, call(name, **keywords), strict=True)), wanted)
        assert all(torch.equal(v, before[k]) for k, v in keywords.items() if torch.is_tensor(v))
        # Meta tensors raise if a value is read, which on a device would wait for it.
        on_meta = call(name, **map_tensors(lambda tensor: tensor.to("meta"), keywords))
        assert [result.shape for result in on_meta] == [values.shape for values in wanted.values()]


@pytest.mark.parametrize("target", UNSANITIZED_TARGETS)
@each_operator
def test_a_graph_outlives_its_plans(target, name):
    calls = list(samples(name, target, torch.float16))
    copies = [map_tensors(torch.clone, keywords) for keywords in calls]
    if target.maker == "torch":  # Torch creates its library handles on first use.
        for keywords in calls:
            target.call(name, **map_tensors(torch.clone, keywords))
    graph, captured = torch.cuda.CUDAGraph(), []
    with capture(graph):
        for keywords, copy in zip(calls, copies, strict=True):
            with target.unless_declined():
                captured.append((keywords, copy, target.call(name, **copy)))
    getattr(ops, DECLARATIONS[name].class_name).clear_cache()
    graph.replay()
    assert captured
    for keywords, copy, result in captured:
        wanted = expected(name, keywords)
        assert_written(name, written(name, copy, result, wanted), wanted)


@pytest.mark.parametrize("target", UNSANITIZED_TARGETS)
@each_operator
def test_one_plan_follows_earlier_work_on_each_of_two_streams(target, name):
    keywords = typical_sample(name, target)
    wanted, streams = expected(name, keywords), [torch.cuda.Stream(), torch.cuda.Stream()]
    target.call(name, **map_tensors(torch.clone, keywords))
    copies = [map_tensors(torch.zeros_like, keywords) for _ in streams]
    torch.cuda.synchronize()
    for stream, copy in zip(streams, copies, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            for key in filter(lambda key: torch.is_tensor(keywords[key]), keywords):
                copy[key].copy_(keywords[key])
    results = [target.call(name, **c, stream=s) for s, c in zip(streams, copies, strict=True)]
    torch.cuda.synchronize()
    for copy, result in zip(copies, results, strict=True):
        assert_written(name, written(name, copy, result, wanted), wanted)


@only("embedding", "add_rms_norm", "argmax", "top_k_top_p_sampling_from_logits", *ATTENTIONS[1:])
def test_no_tokens(target, name):
    x, none = target.randn(0, 64).half(), torch.zeros(0, dtype=torch.int32, device=target.device)
    heads, zero = x.view(0, 1, 64), none.new_zeros(1)
    arguments = {
        "embedding": (none, x.new_ones(3, 64)),
        "add_rms_norm": (x, x, x.new_ones(64)),
        "argmax": (x, 1),
        "top_k_top_p_sampling_from_logits": (x, 1, 1),
        "flash_attn_varlen_func": (heads, heads, heads, zero, zero, None, None, 0, 0),
        "flash_attn_with_kvcache": (heads[:, None],) * 3,
    }[name]
    result = getattr(ops, name)(
        *arguments, config=ops.Config(implementation_index=target.slot(name))
    )
    assert len(result[0] if isinstance(result, tuple) else result) == 0
    assert zero.tolist() == [0]  # A bad launch would surface here.


@only("relu", "sigmoid", "silu", "gelu")
@each_dtype
def test_activations_at_the_extremes(target, name, dtype):
    values = [-6e4, -100, -12, -5, -0.0, 1e-4, 5, 100, 6e4, torch.nan]
    for x in torch.tensor(values, dtype=dtype, device=target.device):
        run_and_check(target.call, name, {"input": x})


@only("relu", "sigmoid", "silu", "gelu", "softmax", "causal_softmax")
def test_in_place_and_empty(target, name):
    x = target.randn(5, 40, dtype=torch.float16)
    run_and_check(target.call, name, {"input": x, "out": x})
    for shape in ((3, 0, 2520), (3, 4, 0)):
        assert target.call(name, target.randn(*shape)).shape == shape


@only("add_rms_norm")
@pytest.mark.parametrize("outputs", [("input", "residual"), ("residual", "input")], ids=str)
def test_the_norm_of_a_sum_in_place(target, name, outputs):
    given = {
        "input": target.randn(3, 64),
        "residual": target.randn(3, 64),
        "weight": target.randn(64),
    }
    run_and_check(
        target.call, name, given | {"out": given[outputs[0]], "residual_out": given[outputs[1]]}
    )


@only("fused_add_rms_norm")
def test_a_wide_fp16_row_sums_in_fp32_and_needs_no_weight(target, name):
    x, residual = torch.full((2, 2, 60000), 30000.0, dtype=torch.float16, device=target.device)
    assert target.call(name, x, residual, None, 1e-6) is None
    assert (x.unique().tolist(), residual.unique().tolist()) == ([1], [60000])


@only("causal_softmax")
def test_hidden_columns_are_not_read(target, name):
    x = target.randn(6, 4)
    x[torch.ones(6, 4, dtype=torch.bool, device=x.device).triu(-1)] = torch.nan
    result = run_and_check(target.call, name, {"input": x})["out"]
    assert result.sum(1).tolist() == pytest.approx([0, 0, 1, 1, 1, 1])


@only("softmax")
def test_softmax_at_the_extremes(target, name):
    rows = [[6e4, 6e4, -6e4], [-torch.inf, 0, 0], [-torch.inf] * 3, [0, torch.nan, 1]]
    x = torch.tensor(rows, dtype=torch.float16, device=target.device)
    assert_right(name, target.call(name, x), x.cpu().double().softmax(-1))


@only("argmax")
def test_argmax_takes_the_first_maximum_and_counts_nan_as_one(target, name):
    rows = [[1, 5, 5, 0], [9, torch.nan, 0, torch.nan], [-torch.inf] * 4]
    assert target.call(name, torch.tensor(rows, device=target.device), 1).tolist() == [1, 1, 0]


def test_other_dtypes_follow_torch():
    integers, doubles = torch.tensor([[-3, 0, 2**40]]), torch.randn(2, 9, dtype=torch.float64)
    for actual, wanted in [
        (ops.relu(integers), integers.relu()),
        (ops.sigmoid(integers), integers.sigmoid()),
        (ops.argmax(integers), integers.argmax()),
        (ops.softmax(integers, 1, torch.float32), integers.softmax(1, torch.float32)),
        (ops.embedding(torch.tensor([0, 0]), integers), integers.expand(2, 3)),
        (ops.gelu(doubles), torch.nn.functional.gelu(doubles)),
    ]:
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


@only("rotary_embedding")
def test_rotary_on_slices_of_a_fused_qkv(target, name):
    qkv = target.randn(7, 6144, dtype=torch.bfloat16)
    values = qkv[:, 5120:].clone()
    keywords = {
        "positions": torch.arange(7, device=target.device),
        "query": qkv[:, :4096].view(7, 32, 128),
        "key": qkv[:, 4096:5120],
        "cos_sin_cache": target.randn(7, 128),
    }
    run_and_check(target.call, name, keywords | {"head_size": 128, "is_neox": True})
    assert torch.equal(qkv[:, 5120:], values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "largest"), [("fp8", 448), ("fp8_e5m2", 57344)])
@pytest.mark.parametrize("as_bytes", [True, False])
def test_an_fp8_cache_is_scaled_and_saturates(device, kind, largest, as_bytes):
    dtype = torch.float8_e4m3fn if kind == "fp8" else torch.float8_e5m2
    caches = torch.zeros(2, 1, 2, 2, 2, dtype=torch.uint8, device=device)
    rows = torch.tensor([[[1.0, -1e9], [3.0, 0.5]]], device=device)
    scales = rows.new_tensor(0.5), rows.new_tensor([1, 0.25])
    slots = torch.tensor([1], device=device)
    ops.reshape_and_cache_flash(
        rows, rows, slots, *scales, kind, *(caches if as_bytes else caches.view(dtype))
    )
    assert caches.view(dtype).float().flatten(1).tolist() == [
        [0, 0, 0, 0, 2, -largest, 6, 1],
        [0, 0, 0, 0, 1, -largest, 12, 2],
    ]


def out_of_range_calls(device):
    """The second index of each is bad."""
    table, index = torch.ones(4, 2, device=device), torch.tensor([1, 4], device=device)
    query, rows = torch.ones(2, 2, device=device), torch.ones(2, 1, 1, device=device)
    caches = torch.zeros(2, 2, 2, 1, 1, device=device)
    return {
        "embedding": ((index, table, query), query, [1, 1, 0, 0]),
        "rotary_embedding": ((index, query, None, table, 2, True), query, [0, 2, 1, 1]),
        "reshape_and_cache_flash": (
            (rows, rows, index, None, None, "auto", *caches),
            caches,
            [0, 1, 0, 0] * 2,
        ),
    }


@only("embedding", "rotary_embedding", "reshape_and_cache_flash")
def test_an_index_past_the_end_raises_on_the_cpu_and_is_skipped_elsewhere(target, name, request):
    arguments, changed, wanted = out_of_range_calls(target.device)[name]
    if target.device == "cpu" and target.maker in ("torch", "cpu"):
        before = changed.clone()
        with pytest.raises(IndexError, match=f"`{name}`.*must be") as caught:
            target.call(name, *arguments)
        assert isinstance(caught.value, ops.InfiniOpsError)
        assert torch.equal(changed, before)
        if target.maker == "cpu":
            return
        request.getfixturevalue("unreadable")
    target.call(name, *arguments)
    assert changed.flatten().tolist() == wanted
