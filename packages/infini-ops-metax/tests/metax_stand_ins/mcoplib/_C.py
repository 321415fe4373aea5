"""mcoplib's schemas. The bodies address memory as its kernels do, and refuse what they overrun."""

import torch
from flash_attn import calls

_libraries = {name: torch.library.Library(name, "DEF") for name in ("_C", "_C_cache_ops", "_moe_C")}


def kernel(namespace, schema, results="()"):
    def register(body):
        def run(*arguments):
            calls.append(body.__name__)
            return body(*arguments)

        _libraries[namespace].define(f"{body.__name__}({schema}) -> {results}")
        _libraries[namespace].impl(body.__name__, run, "CompositeExplicitAutograd")
        return body

    return register


def dense(*tensors):
    assert all(t.is_contiguous() and t.dtype == tensors[0].dtype for t in tensors)


def _rows(tensor, *sizes):
    """Only the first stride is read."""
    inner = torch.empty(sizes, device="meta").stride()
    return tensor.as_strided((len(tensor), *sizes), (tensor.stride(0), *inner))


@kernel("_C", "Tensor! result, Tensor input, Tensor weight, float epsilon")
def rms_norm(result, input, weight, epsilon):
    dense(result, input, weight)
    x = input.float()
    result.copy_(x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight)


@kernel("_C", "Tensor! input, Tensor! residual, Tensor weight, float epsilon")
def fused_add_rms_norm(input, residual, weight, epsilon):
    rms_norm(input, residual.add_(input), weight, epsilon)


@kernel("_C", "Tensor! result, Tensor input")
def silu_and_mul(result, input):
    dense(result, input)
    gate, value = input.float().chunk(2, -1)
    result.copy_(gate * gate.sigmoid() * value)


@kernel(
    "_C",
    "Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox",
)
def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    assert (positions.dtype, cos_sin_cache.dtype) == (torch.int64, query.dtype)
    assert cos_sin_cache.is_contiguous()
    assert 0 <= positions.min() <= positions.max() < len(cos_sin_cache)
    assert key is None or query[0].numel() % key[0].numel() == 0
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    for tensor in (query,) if key is None else (query, key):
        heads = _rows(tensor, tensor[0].numel() // head_size, head_size)[..., : 2 * cos.shape[-1]]
        x, y = heads.chunk(2, -1) if is_neox else (heads[..., 0::2], heads[..., 1::2])
        turned = x * cos - y * sin, y * cos + x * sin
        x.copy_(turned[0]), y.copy_(turned[1])


@kernel(
    "_C_cache_ops",
    "Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor k_scale, Tensor v_scale",
)
def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, kind, *scales):
    assert (slot_mapping.dtype, slot_mapping.is_contiguous(), kind) == (torch.int64, True, "auto")
    assert key_cache.stride(0) == value_cache.stride(0)
    for rows, cache in ((key, key_cache), (value, value_cache)):
        rows, cache = _rows(rows, *rows.shape[1:]), _rows(cache, *cache.shape[1:])
        for token, slot in enumerate(slot_mapping.tolist()):
            if slot >= 0:
                cache[divmod(slot, cache.shape[1])] = rows[token]


@kernel(
    "_C_cache_ops",
    "Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping, str kv_cache_dtype, "
    "Tensor scale",
)
def concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kind, scale):
    assert (slot_mapping.dtype, slot_mapping.is_contiguous(), kind) == (torch.int64, True, "auto")
    rows = torch.cat([_rows(part, part.shape[1]) for part in (kv_c, k_pe)], 1)
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            _rows(kv_cache, *kv_cache.shape[1:])[divmod(slot, kv_cache.shape[1])] = rows[token]


@kernel("_C", "Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias")
def cutlass_scaled_mm(out, a, b, a_scales, b_scales, bias):
    dense(a, b.T), dense(a_scales, b_scales), dense(out, *[bias] * (bias is not None))
    assert (a.dtype, out.element_size(), out.stride(0) % 16, b.stride(1) % 16) == (
        torch.int8,
        2,
        0,
        0,
    )
    product = (a.double() @ b.double()) * a_scales * b_scales
    out.copy_(product if bias is None else product + bias)
