"""What the libraries that we follow accept, and tensors whose memory is gone."""

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.plugin import Implementation
from support import DEVICES, float_samples, pinned
from support.oracles import map_tensors

VARLEN, DECODE, SAMPLE = (
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "top_k_top_p_sampling_from_logits",
)


def sample(name, device):
    return next(float_samples(DECLARATIONS[name], lambda *s: torch.randn(s, device=device).half()))


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        (VARLEN, {"window_size": None, "softcap": None}, {}),
        (VARLEN, {"window_size": (5, None)}, {"window_size": (5, -1)}),
        (DECODE, {"window_size": None}, {}),
        (SAMPLE, {"top_k": None, "top_p": 0.5}, {"top_k": 0, "top_p": 0.5}),
        (SAMPLE, {"top_p": None, "temperature": None}, {"top_p": 1}),
    ],
    ids=str,
)
def test_none_is_no_limit(target, name, given, meant):
    keywords = sample(name, target.device)
    if name == SAMPLE:
        keywords["logits"] = target.randn(64, 100)
    assert torch.equal(target.call(name, **keywords | given), target.call(name, **keywords | meant))


@pytest.mark.parametrize("device", DEVICES)
def test_the_longest_lengths_may_be_tensors(device):
    keywords = sample(VARLEN, device)
    most = keywords["cu_seqlens_q"].diff().max()
    wanted = ops.flash_attn_varlen_func(**keywords)
    given = keywords | {"max_seqlen_q": most, "max_seqlen_k": most.cpu()}
    assert torch.equal(ops.flash_attn_varlen_func(**given), wanted)
    if torch.__version__ >= "2.6":
        compiled = torch.compile(lambda: ops.flash_attn_varlen_func(**given), backend="aot_eager")
        assert torch.equal(compiled(), wanted)
    for bad in (most.float(), most.expand(2)):
        with pytest.raises(TypeError, match="`max_seqlen_k` must hold one whole number"):
            ops.flash_attn_varlen_func(**keywords | {"max_seqlen_k": bad})


def test_a_norm_needs_no_weight(target):
    x, residual, out = target.randn(3, 5, 264)
    wanted = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    assert_close(target.call("rms_norm", x, None), wanted)
    assert_close(target.call("rms_norm", x, None, out), wanted)
    assert_close(target.call("add_rms_norm", x - residual, residual, None)[0], wanted)


def test_an_older_implementation_never_sees_a_missing_weight(install):
    def rms_norm(input, weight, eps, out):
        out.copy_(weight)

    install("acme", Implementation("rms_norm", 21, rms_norm))
    x = torch.ones(2, 8)
    assert ops.rms_norm(x, 3 * x[0], config=pinned(21)).unique() == 3
    with pytest.raises(NotImplementedError, match="version 1, and `weight=None` came with 2"):
        ops.rms_norm(x, None, config=pinned(21))


def shifted_caches(target):
    """As transformers lays them out: a page of keys, then its values."""
    pool = target.randn(9, 16, 2, 64, dtype=torch.float16)
    return pool, pool[:-1], pool[1:]


def test_values_may_be_the_keys_shifted_by_a_page(target):
    pool, keys, values = shifted_caches(target)
    wanted, apart = pool.clone(), (keys.clone(), values.clone())
    q, k, v = target.randn(3, 2, 1, 2, 64, dtype=torch.float16)
    table = torch.tensor([[4, 0], [2, 6]], dtype=torch.int32, device=target.device)
    options = {"cache_seqlens": table.new_tensor([20, 3]), "block_table": table}
    for new in [(), (k, v)]:
        result = target.call(DECODE, q, keys, values, *new, **options)
        assert torch.equal(result, target.call(DECODE, q, *apart, *new, **options))
    slots = table.new_tensor([6 * 16 + 1, -1])
    target.call(
        "reshape_and_cache_flash", k[:, 0], v[:, 0], slots, None, None, "auto", keys, values
    )
    wanted[0, 4], wanted[2, 3], wanted[6, 1] = k[0, 0], k[1, 0], k[0, 0]
    wanted[1, 4], wanted[3, 3], wanted[7, 1] = v[0, 0], v[1, 0], v[0, 0]
    assert torch.equal(pool, wanted)


def test_a_page_cannot_hold_both_keys_and_values():
    pool, rows = torch.zeros(9, 16, 2, 64), torch.ones(2, 2, 64)
    new = rows[:, None]
    write = (rows, rows, torch.tensor([32, 48]), None, None, "auto")
    with pytest.raises(ValueError, match="page 3 of `key_cache` overlaps page 2 of `value_cache`"):
        ops.reshape_and_cache_flash(*write, pool[:-1], pool[1:])
    with pytest.raises(ValueError, match="page 1 of `k_cache` overlaps page 0 of `v_cache`"):
        ops.flash_attn_with_kvcache(new, pool[:-1], pool[1:], new, new, cache_seqlens=0)
    for values in (pool[:-1], pool.view(-1, 2, 64)[8:-8].view(8, 16, 2, 64)):
        with pytest.raises(ValueError, match="`key_cache` overlaps `value_cache`"):
            ops.reshape_and_cache_flash(*write, pool[:-1], values)
    assert not pool.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DECLARATIONS)
def test_a_tensor_whose_storage_is_gone_raises(route, device, name, monkeypatch):
    monkeypatch.setenv("INFINI_OPS_TUNING", "off")
    keywords, operator = sample(name, device), getattr(ops, name)
    tensors = []

    def with_offset(tensor):
        tensors.append(torch.stack([tensor] * 17)[16])
        return tensors[-1]

    keywords = map_tensors(with_offset, keywords)
    operator(**keywords)  # A warm plan must notice too.
    for tensor in filter(torch.numel, tensors):
        storage = tensor.untyped_storage()
        whole, saved = storage.nbytes(), tensor.clone()
        for size in (0, whole - 1):
            storage.resize_(size)
            with pytest.raises(RuntimeError, match=f"`{name}`: `.*` lies outside its storage"):
                operator(**keywords)
        storage.resize_(whole)
        tensor.copy_(saved)
    operator(**keywords)


def test_freed_storage_raises_as_an_output_and_under_autograd():
    freed, x = torch.ones(2, 1, 1, 1, 1)[1], torch.ones(1, 1, 1, 1, requires_grad=True)
    freed.untyped_storage().resize_(0)
    for call in (
        lambda: ops.relu(x.detach(), freed),
        lambda: ops.mul(x, freed),
        lambda: ops.scaled_dot_product_attention(x, freed, x),
    ):
        with pytest.raises(RuntimeError, match="freed or shrunk to 0 bytes"):
            call()
