"""Bodies for torch_npu's fused operators, under their real schemas and documented limits."""

import contextlib
import inspect
import itertools

import torch
import torch_npu

from ascend_stand_in import products
from ascend_stand_in.host_operators import on_host
from ascend_stand_in.limits import FLOATS, HALVES, require, require_tensors

_TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu_(1)

_recordings = []
real_kernels = {}  # torch_npu's own, by name. They check their arguments, and then need aclnn.


@contextlib.contextmanager
def calls():
    """Yields a list that gets the name, arguments and keywords of each call."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def npu_add_rms_norm(x1, x2, gamma, epsilon):
    require_tensors(FLOATS, x1, x2, gamma)
    require(x1.dim() <= 8 and x1.shape == x2.shape and gamma.shape == x1.shape[-1:], "shape")
    total = x1.float() + x2.float()
    inverse_rms = (total.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (total * inverse_rms * gamma).to(x1.dtype), inverse_rms, total.to(x1.dtype)


def npu_swiglu(input, dim):
    require_tensors(FLOATS, input, contiguous=True)
    require(input.dim() <= 8 and input.shape[dim] % 2 == 0, "shape")
    a, b = input.float().chunk(2, dim)
    return (a * a.sigmoid() * b).to(input.dtype)


def npu_mrope(positions, query, key, cos_sin_cache, head_size, mrope_section, rotary_mode):
    require_tensors(FLOATS, query, key, cos_sin_cache)
    require_tensors((torch.int32, torch.int64), positions)
    require(mrope_section in (None, [0, 0, 0]) and positions.dim() == 1, "plain RoPE")
    require(query.dim() == key.dim() == cos_sin_cache.dim() == 2, "two dimensions")
    require(rotary_mode in ("half", "interleave"), "mode")
    require(positions.min() >= 0 and positions.max() < len(cos_sin_cache), "positions")
    width, step = cos_sin_cache.shape[1], 64 // query.element_size()
    require(width <= head_size and width % step == head_size % step == 0, "sizes")
    turn = torch.complex(*cos_sin_cache[positions].float()[:, None].chunk(2, -1))
    order = torch.arange(width)
    first, second = order.view(2, -1) if rotary_mode == "half" else order.view(-1, 2).T

    def rotate(tensor):
        heads = tensor.to(torch.float32, copy=True).unflatten(1, (-1, head_size))
        turned = torch.complex(heads[..., first], heads[..., second]) * turn
        heads[..., first], heads[..., second] = turned.real, turned.imag
        return heads.flatten(1).to(tensor.dtype)

    return rotate(query), rotate(key)


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    require_tensors(FLOATS, key, value, key_cache, value_cache, contiguous=True)
    require_tensors((torch.int32, torch.int64), slot_mapping, contiguous=True)
    require(cache_mode in (None, "Norm"), "a plain cache")
    slots = slot_mapping.long()
    require(slots.min() >= 0 and slots.max() < key_cache.shape[:2].numel(), "slots in range")
    require(len(slots.unique()) == len(slots), "distinct slots")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        require(cache.dim() == 4 and rows.shape == (len(slots), *cache.shape[2:]), "shape")
        cache.flatten(0, 1)[slots] = rows


def _require_mask(mask, mode):
    require(mode in (0, 2, 3) and (mask is None) == (mode == 0), "a mask that suits the mode")
    if mask is not None:
        require(mask.shape == (2048, 2048) and mask.dtype in (torch.bool, torch.uint8), "mask")
        require(torch.equal(mask.view(torch.int64), _TRIANGLE.view(torch.int64)), "triangle")


def _attend(q, k, v, scale, mode):
    """One sequence, as `[tokens, heads, D]`."""
    groups, remainder = divmod(q.shape[1], k.shape[1])
    require(groups and not remainder and q.shape[1] <= 256, "heads")
    require(len(k) >= (len(q) if mode == 3 else 1), "every query sees a key")
    k, v = (t.float().repeat_interleave(groups, 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if mode:
        hidden = torch.ones(len(q), len(k), dtype=bool).triu(1 + (mode == 3) * (len(k) - len(q)))
        scores.masked_fill_(hidden, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype)


def _split(tensor, ends):
    require(len(ends) <= 1024 and ends[-1] == len(tensor) and ends == sorted(ends), "lengths")
    return [tensor[start:end] for start, end in itertools.pairwise([0, *ends])]


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    atten_mask,
    scale,
    actual_seq_qlen,
    actual_seq_kvlen,
    sparse_mode,
):
    require_tensors(FLOATS, query, key, value)
    _require_mask(atten_mask, sparse_mode)
    require(input_layout in ("BNSD", "TND") and query.dim() == len(input_layout), "layout")
    require(key.shape[:-1] == value.shape[:-1] and query.shape[1] == head_num, "shape")
    require(value.shape[-1] <= key.shape[-1] == query.shape[-1] <= 768, "head size")
    if input_layout == "TND":
        parts = _split(query, actual_seq_qlen), *(_split(t, actual_seq_kvlen) for t in (key, value))
    else:
        parts = [t.transpose(1, 2) for t in (query, key, value)]
    results = [_attend(*each, scale, sparse_mode) for each in zip(*parts, strict=True)]
    out = torch.cat(results) if input_layout == "TND" else torch.stack(results).transpose(1, 2)
    return out, *(torch.empty(0) for _ in range(3)), 0, 0, 0


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    atten_mask,
    actual_seq_lengths_kv,
    block_table,
    num_heads,
    scale,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    block_size,
    query_rope,
    key_rope,
):
    require_tensors(HALVES, query, key, value, contiguous=True)
    _require_mask(atten_mask, sparse_mode)
    require(input_layout == "BSND" and key.shape == value.shape, "layout")
    batch, queries, heads, depth = query.shape
    lengths, kv_heads = actual_seq_lengths_kv, num_key_value_heads or num_heads
    is_latent = query_rope is not None or key_rope is not None
    if is_latent:
        require_tensors(HALVES, query, query_rope, key_rope, contiguous=True)
        require((depth, kv_heads) == (512, 1) and heads in (32, 64, 128), "MLA's heads")
        require(queries <= 16 and sparse_mode == (3 if queries > 1 else 0), "MLA's queries")
        require(block_table is not None and block_size in (16, 128), "MLA's pages")
        require(query_rope.shape == (*query.shape[:3], 64), "`query_rope`")
        require(key_rope.shape == (*key.shape[:2], 64) and key.equal(value), "`key_rope`")
    require(is_latent or (heads <= 64 * kv_heads and heads * depth < 65535), "heads")
    require(heads == num_heads, "heads")
    require(depth <= 512 and (queries == 1 or depth % 16 == 0), "head size")
    require(len(lengths) == batch <= 65536 and min(lengths) >= 0, "lengths")
    if block_table is None:
        require(key.shape[0] == batch and key.shape[2:] == (kv_heads, depth), "shape")
        caches = key, value
    else:
        require_tensors((torch.int32,), block_table, contiguous=True)
        step = 16 if queries == 1 or is_latent else 128
        require(block_size <= 512 and block_size % step == 0, "block size")
        require(key.shape[1:] == (block_size, kv_heads * depth), "shape")
        require(sum(-(-n // block_size) for n in lengths) <= len(key), "enough blocks")
        require(block_table.min() >= 0 and block_table.max() < len(key), "block numbers")
        if is_latent:
            query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
        caches = [t[block_table].flatten(1, 2).unflatten(2, (kv_heads, -1)) for t in (key, value)]
    require(max(lengths) <= caches[0].shape[1], "lengths")
    mode = sparse_mode if queries > 1 else 0
    sequences = zip(query, *caches, lengths, strict=True)
    out = torch.stack([_attend(q, k[:n], v[:n], scale, mode) for q, k, v, n in sequences])
    return out, torch.zeros(1)


def npu_attention_update(lse, local_out, update_type):
    require_tensors((torch.float32,), *lse, contiguous=True)
    require_tensors(FLOATS, *local_out, contiguous=True)
    logs, parts = torch.stack(lse), torch.stack(local_out)
    require(len(logs) <= 16 and logs.shape == parts.shape[:2] and update_type == 1, "shape")
    require(parts.dim() == 3 and parts.shape[2] % 8 == 0 and parts.shape[2] <= 512, "head size")
    highest = logs.amax(0)
    total = highest + (logs - highest).exp().sum(0).log()
    return (parts * (logs - total).exp()[..., None]).sum(0).to(parts.dtype), total


def _under_schema(body):
    """Passes arguments by the schema's names, and refuses any that `body` would ignore."""
    declared = getattr(torch.ops.npu, body.__name__).default._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    modelled, run = inspect.signature(body).parameters, on_host(body)

    def kernel(*arguments, **keywords):
        given = dict(zip(defaults, arguments, strict=False)) | keywords
        for name, value in given.items():
            for tensor in filter(torch.is_tensor, value if isinstance(value, list) else [value]):
                is_plain = torch_npu.get_npu_format(tensor) in (0, 2, 30)
                require(not tensor.is_cpu and is_plain, f"`{name}` is a plain NPU tensor")
            if name not in modelled and (torch.is_tensor(value) or value != defaults[name]):
                raise NotImplementedError(f"the stand-in does not model `{name}`")
        for recording in _recordings:
            recording.append((body.__name__, arguments, keywords))
        return run(**{name: given.get(name, defaults[name]) for name in modelled})

    return kernel


def install():
    library = torch.library.Library("npu", "IMPL")
    for name, body in (globals() | vars(products)).items():
        if name.startswith("npu_"):
            real_kernels[name] = torch.library.get_kernel(f"npu::{name}", "PrivateUse1")
            library.impl(name, _under_schema(body), "PrivateUse1", allow_override=True)
    return library
