"""How a stand-in refuses what Ascend's documentation does not allow."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def require(condition, limit):
    if not condition:
        raise RuntimeError(f"outside a documented limit: {limit}")


def require_tensors(dtypes, *tensors, contiguous=False):
    require(all(t.dtype == tensors[0].dtype and t.dtype in dtypes for t in tensors), "dtype")
    require(all(t.numel() for t in tensors), "not empty")
    require(not contiguous or all(t.is_contiguous() for t in tensors), "contiguous")
