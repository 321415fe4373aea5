"""How the transformer operators are called, refused and traced."""

import inspect

import numpy
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from support import TRANSFORMER, float_samples
from support.oracles import map_tensors
from support.transformer_oracles import expected, run_and_check, written

each_operator = pytest.mark.parametrize("name", TRANSFORMER)


def call(name, /, *args, **keywords):
    return getattr(ops, name)(*args, **keywords)


def samples(name):
    return float_samples(DECLARATIONS[name], lambda *shape: torch.randn(shape))


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "infini":
            self.calls.append((function, args, kwargs))
        return function(*args, **(kwargs or {}))


def test_short_forms():
    x, weight, index = torch.randn(4, 2, 8), torch.randn(8), torch.tensor([1, 0])
    table, offsets, cache = x[0], torch.tensor([0, 4]), x[None]
    varlen = ops.flash_attn_varlen_func(x, x, x, offsets, offsets, max_seqlen_q=4, max_seqlen_k=4)
    for name, arguments, wanted in [
        ("embedding", (index, table), table[index]),
        ("embedding", (index, table, None, False, False), table[index]),
        ("embedding", (index, table, 1, True, False), table[index]),
        ("scaled_dot_product_attention", (x, x, x), ops.scaled_dot_product_attention(x, x, x)),
        ("flash_attn_varlen_func", (x, x, x, offsets, offsets, 4, 4), varlen),
        ("flash_attn_with_kvcache", (cache, cache, cache), varlen[None]),
    ]:
        out = torch.zeros_like(wanted)
        assert call(name, *arguments, out) is out
        assert_close(out, wanted)
    for eps in ((), (None,), (1e-6,)):
        outputs = tuple(torch.zeros(2, *x.shape))
        returned = ops.add_rms_norm(x, x, weight, *eps, *outputs)
        assert list(map(id, returned)) == list(map(id, outputs))
        assert_close(outputs, (ops.rms_norm(2 * x, weight), 2 * x))


@each_operator
def test_the_whole_positional_form_and_the_class(name):
    declaration, keywords = DECLARATIONS[name], next(samples(name))
    listed = [p for p in declaration.parameters if not p.keyword_only]
    assert list(inspect.signature(getattr(ops, name)).parameters)[: len(listed)] == [
        p.name for p in listed
    ]

    def positionally(_, **given):
        values = [given.get(p.name, p.default) for p in listed]
        return getattr(ops, declaration.class_name)(*values)(*values)

    run_and_check(positionally, name, keywords)


def test_window_size_is_part_of_the_plan():
    q, cache = torch.zeros(1, 1, 1, 1), torch.arange(4.0).view(1, 4, 1, 1)
    windows = [(0, 0), [1, 0], (numpy.int64(2), 0), (-1, -1), (0, 0)]
    results = [ops.flash_attn_with_kvcache(q, cache, cache, window_size=w).item() for w in windows]
    assert results == pytest.approx([3, 2.5, 2, 1.5, 3])
    for bad in [(1,), (1, 2, 3), (), (1.0, 2), (q, q), 3]:
        with pytest.raises(TypeError, match="`window_size` must be a pair of integers"):
            ops.flash_attn_with_kvcache(q, cache, cache, window_size=bad)
    with pytest.raises(TypeError, match="`tensors` holds a int"):
        ops.cat([1, 2])


X, INDEX = torch.ones(2, 4), torch.tensor([0, 1])
CACHE = torch.ones(2, 3, 2, 4)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("silu", {"input": INDEX}, TypeError, "floating-point"),
        ("gelu", {"approximate": "fast"}, ValueError, "`approximate` must be one of"),
        ("swiglu", {"gate": X}, ValueError, "`gate` must have shape"),
        ("add_rms_norm", {"residual": torch.ones(1).half()}, TypeError, "`residual` has dtype"),
        ("add_rms_norm", {"residual_out": X}, ValueError, "`residual_out` has shape"),
        ("fused_add_rms_norm", {"residual": None}, TypeError, "`residual` must be a tensor"),
        ("softmax", {"dim": 1}, IndexError, "`dim`"),
        ("softmax", {"dtype": torch.int32}, TypeError, "`dtype`"),
        ("causal_softmax", {"input": X[0]}, ValueError, "Q, K"),
        ("argmax", {"input": X[:, :0]}, IndexError, "empty"),
        ("embedding", {"input": X}, TypeError, "int32 or int64"),
        ("embedding", {"padding_idx": 7}, IndexError, "`padding_idx`"),
        ("rotary_embedding", {"head_size": 96}, ValueError, "does not divide"),
        ("rotary_embedding", {"rope_dim_offset": 2}, ValueError, "fit in `head_size`"),
        ("rotary_embedding", {"positions": INDEX}, ValueError, "`query` must have shape"),
        ("reshape_and_cache_flash", {"kv_cache_dtype": "fp8"}, TypeError, "`key_cache` has dtype"),
        ("reshape_and_cache_flash", {"slot_mapping": INDEX.repeat(2)}, ValueError, "fewer rows"),
        ("scaled_dot_product_attention", {"attn_mask": X}, ValueError, "broadcast"),
        ("scaled_dot_product_attention", {"key": CACHE}, ValueError, "`key` must have shape"),
        ("flash_attn_varlen_func", {"max_seqlen_k": 2.0}, TypeError, "`max_seqlen_k`"),
        ("flash_attn_varlen_func", {"q": torch.ones(1, 3, 64)}, ValueError, "must divide"),
        ("flash_attn_with_kvcache", {"k": CACHE}, ValueError, "`k` needs `v`"),
        ("flash_attn_with_kvcache", {"softmax_lse": X}, ValueError, "`return_softmax_lse` is not"),
        ("flash_attn_with_kvcache", {"cache_seqlens": INDEX}, ValueError, r"shape \[3\]"),
        ("top_k_top_p_sampling_from_logits", {"top_k": 0.5}, TypeError, "`top_k` must be an int"),
        ("top_k_top_p_sampling_from_logits", {"top_p": X[0]}, ValueError, "one per row"),
        ("top_k_top_p_sampling_from_logits", {"out": X[0, :1]}, TypeError, "`out` has dtype"),
    ],
)
def test_a_bad_call_names_its_cause(name, change, error, message):
    with pytest.raises(error, match=f"`{name}`.*{message}") as caught:
        call(name, **next(samples(name)) | change)
    assert isinstance(caught.value, ops.InfiniOpsError)


def test_only_tensors_that_a_call_writes_must_be_apart():
    x, weight, cache = torch.ones(2, 4), torch.ones(4), torch.ones(1, 1, 1, 4).expand(1, 2, 1, 4)
    q, dense = cache[:, :1].clone(), cache.clone()
    assert torch.equal(ops.flash_attn_with_kvcache(q, cache, cache), q)
    for attempt in (
        lambda: ops.flash_attn_with_kvcache(q, dense, dense, q, q, cache_seqlens=0),
        lambda: ops.flash_attn_with_kvcache(q, cache, dense, q, q, cache_seqlens=0),
        lambda: ops.fused_add_rms_norm(x, x, weight, 1e-6),
        lambda: ops.add_rms_norm(x, x, weight, x, x),
    ):
        with pytest.raises(ValueError, match="overlaps"):
            attempt()


@each_operator
def test_versions_move_for_what_is_written_alone(name):
    for keywords in samples(name):
        tensors = {key: value for key, value in keywords.items() if torch.is_tensor(value)}
        before, wanted = {key: t._version for key, t in tensors.items()}, expected(name, keywords)
        call(name, **keywords)
        assert {key for key, t in tensors.items() if t._version > before[key]} == set(wanted) & set(
            tensors
        )


@each_operator
def test_modes_and_fake_tensors(name):
    for keywords in samples(name):
        with Watcher() as watcher:
            made = run_and_check(call, name, keywords)
            outputs = {key: torch.zeros_like(made[key]) for key in made if key not in keywords}
            run_and_check(call, name, keywords | outputs)
            run_and_check(call, name, keywords | dict(list(outputs.items())[1:]))
        assert len(watcher.calls) == 3
        with FakeTensorMode() as mode:
            fakes = map_tensors(mode.from_tensor, keywords)
            faked = written(name, fakes, call(name, **fakes), made)
        for key, real in made.items():
            assert (faked[key].shape, faked[key].dtype) == (real.shape, real.dtype)
