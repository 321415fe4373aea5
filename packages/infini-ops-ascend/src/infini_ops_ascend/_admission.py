"""The checks that every implementation shares: the chip, and each call's memory formats."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops.plugin import Call, Implementation
from infini_ops_ascend._system import torch_npu

Run = Callable[..., None]
Prepare = Callable[[Call], Run | str]

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
FLOATS_ONLY = "takes float32, float16 and bfloat16 only"
MAX_INNER = 65535  # Of a factor in a grouped or quantised product.

_ATLAS_A2_OR_A3 = re.compile(r"Ascend910(B\d|_93)")
# NCHW, NHWC, ND and NCDHW: those in which a tensor's strides describe its memory.
_PLAIN_FORMATS = frozenset((0, 1, 2, 30))


class OutsideLimitsError(Exception):
    """A `run` raises it, before any write, where the tensors' contents break a vendor's limit."""


def _declines(call: Call) -> str | None:
    name = torch_npu().npu.get_device_name(call.device.index)
    return None if _ATLAS_A2_OR_A3.match(name) else f"needs an Atlas A2 or A3, not an {name}"


def _are_plain(arguments: Iterable[Any]) -> bool:
    for argument in arguments:
        if isinstance(argument, Tensor):
            if not argument.is_cpu and torch.ops.npu.get_npu_format(argument) not in _PLAIN_FORMATS:
                return False
        elif isinstance(argument, list | tuple) and not _are_plain(argument):
            return False
    return True


def implementation(
    operator: str, index: int, name: str, prepare: Prepare, **fields: Any
) -> Implementation:
    """Slot 8 takes each call that turns out to be beyond it only when it runs.

    A tensor in a private format, such as NZ, has the shape and strides of a plain one, so the two
    share a plan and `declines` cannot tell them apart.
    """

    def prepare_checked(call: Call, variant: str) -> Run | str:
        run = prepare(call)
        if isinstance(run, str):
            return run
        names = list(call.declaration.positions)

        def run_checked(*arguments: Any) -> None:
            try:
                if _are_plain(arguments):
                    return run(*arguments)
            except OutsideLimitsError:
                pass
            getattr(ops, operator)(
                **dict(zip(names, arguments, strict=False)), implementation_index=8
            )

        return run_checked

    return Implementation(
        operator,
        index,
        prepare=prepare_checked,
        name=name,
        declines=_declines,
        **fields,
    )
