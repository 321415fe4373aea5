"""Bodies for routing, and for grouped and quantised products."""

import itertools

import torch

from ascend_stand_in.limits import FLOATS, HALVES, require, require_tensors

# An `int` of the schemas that stands for a dtype holds torch's own number for it.
_RESULT_DTYPES = {5: torch.float16, 15: torch.bfloat16}


def _best(keys, count):
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def npu_moe_gating_top_k(
    x, k, bias, k_group, group_count, group_select_mode, norm_type, out_flag, eps
):
    require_tensors(FLOATS, x, *[bias] * (bias is not None))
    require(x.dim() == 2 and x.isfinite().all(), "a matrix; nothing is said of NaN")
    size, remainder = divmod(x.shape[1], group_count)
    require(size > 2 and not remainder and -(-size // 32) * 32 * group_count <= 2048, "groups")
    require(1 <= k_group <= group_count and 1 <= k <= size * k_group, "`k` and `k_group`")
    require(bias is None or bias.shape == x.shape[1:], "`bias`")
    scores = (x.double().sigmoid() if norm_type else x.double().softmax(1)).float()
    keys = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
    kept = _best(keys.topk(1 + group_select_mode).values.sum(2), k_group)
    is_dropped = torch.ones(keys.shape[:2], dtype=torch.bool).scatter_(1, kept, False)
    ids = _best(keys.masked_fill(is_dropped[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return weights.to(x.dtype), ids.int(), scores if out_flag else scores * torch.nan


def npu_moe_init_routing_v2(
    x, expert_idx, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range
):
    require_tensors(FLOATS, x, contiguous=True)
    require_tensors((torch.int32,), expert_idx, contiguous=True)
    require(x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx), "shape")
    require(0 <= expert_idx.min() <= expert_idx.max() < expert_num <= 10240, "experts")
    require(expert_tokens_num_type == 1 and expert_tokens_num_flag, "counts")
    require(active_expert_range == [0, expert_num], "the stand-in keeps every expert")
    routes = expert_idx.flatten().argsort(stable=True)
    counts = expert_idx.flatten().bincount(minlength=expert_num)
    return x[routes // expert_idx.shape[1]], routes.argsort().int(), counts, torch.empty(0)


def _require_weight(weight):
    require(weight.is_contiguous() or weight.mT.is_contiguous(), "dense, or dense and transposed")
    require(max(weight.shape[-2:]) < 65536, "the inner axis")


def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type):
    ((rows,), (stack,)) = x, weight
    require_tensors(FLOATS, rows, stack)
    require_tensors((torch.int64,), group_list, contiguous=True)
    _require_weight(stack)
    require(split_item in (2, 3) and group_type == group_list_type == 0, "one tensor, by rows")
    require(rows.is_contiguous() and rows.shape[1:] == stack.shape[1:-1], "shape")
    bounds = [0, *group_list.tolist()]
    require(len(group_list) == len(stack) <= 1024, "groups")
    require(bounds == sorted(bounds) and bounds[-1] == len(rows), "ends that rise to the last row")
    parts = zip(itertools.pairwise(bounds), stack.float(), strict=True)
    return [torch.cat([rows[start:end].float() @ w for (start, end), w in parts]).to(rows.dtype)]


def npu_quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype):
    require_tensors((torch.int8,), x1, x2)
    require_tensors((torch.float32,), scale, pertoken_scale, contiguous=True)
    _require_weight(x2)
    require(output_dtype in _RESULT_DTYPES, "a 16-bit result")
    dtype, width = _RESULT_DTYPES[output_dtype], x2.shape[1]
    require(scale.shape in ((1,), (width,)) and pertoken_scale.shape == x1.shape[:1], "scales")
    result = (x1.double() @ x2.double()) * scale * pertoken_scale[:, None]
    if bias is not None:
        require(bias.shape == (width,) and bias.dtype in (dtype, torch.float32), "`bias`")
    return (result if bias is None else result + bias).to(dtype)


def npu_weight_quant_batchmatmul(
    x, weight, antiquant_scale, antiquant_offset, bias, antiquant_group_size
):
    offset = torch.zeros_like(antiquant_scale) if antiquant_offset is None else antiquant_offset
    require_tensors(HALVES, x, antiquant_scale, offset)
    require_tensors((torch.int8,), weight)
    _require_weight(weight)
    (depth, width), size = weight.shape, antiquant_group_size
    require(x.dim() == 2 and size % 32 == 0 and size < depth, "a matrix, and the group size")
    size = size or depth
    require(antiquant_scale.shape == offset.shape == (-(-depth // size), width), "scales")
    groups = torch.arange(depth) // size
    result = x.float() @ ((weight + offset[groups]) * antiquant_scale[groups]).float()
    if bias is not None:
        wanted = torch.float32 if x.dtype is torch.bfloat16 else x.dtype
        require_tensors((wanted,), bias, contiguous=True)
    return (result if bias is None else result + bias).to(x.dtype)
