"""What a case of `bench` is, and the built-in ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from infini.ops._errors import ArgumentValueError
from infini.ops.plugin._platform import Platform
from infini.ops.plugin._registry import REGISTRY

Shape = tuple[int, ...]

_SHORT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Case:
    """Holds no tensor, so that one case's are freed before the next one's are made."""

    operator: str
    dtype: torch.dtype
    shapes: tuple[Shape, ...]  # Of the leading tensor arguments.
    options: Mapping[str, Any] = field(default_factory=dict)
    role: str = ""
    arrange: Callable[..., tuple[Any, ...]] = lambda *tensors: tensors

    @property
    def label(self) -> str:
        shapes = " ".join("x".join(map(str, shape)) for shape in self.shapes)
        return " ".join(filter(None, (self.operator, self.role, _SHORT_NAMES[self.dtype], shapes)))


def choose_platform(name: str | None) -> Platform:
    if name is not None:
        if platform := REGISTRY.find_platform(name):
            return platform
        raise ArgumentValueError(
            f"there is no device `{name}` here; see `infini-ops list-backends`"
        )
    served = [plugin.backend.device_type for plugin in REGISTRY.plugins() if plugin.backend]
    others = ["cuda", "xpu", torch._C._get_privateuse1_backend_name(), "mps"]
    for device_type in (*served, *others):
        if device_type not in (None, "cpu") and (platform := REGISTRY.find_platform(device_type)):
            return platform
    return REGISTRY.platform(torch.device("cpu"))


def built_in_cases(device: torch.device) -> list[Case]:
    on_cpu = device.type == "cpu"
    dtype = torch.float32 if on_cpu else torch.bfloat16
    rows, side = (256, 512) if on_cpu else (8192, 4096)
    row, block, square = (1, 4096), (rows, 4096), (side, side)
    return [
        Case("add", dtype, (row, row)),
        Case("add", dtype, (block, block)),
        Case("add", dtype, (block, row)),
        Case("mul", dtype, (block, block)),
        Case("div", dtype, (block, block)),
        Case("cast", dtype, (block,), {"dtype": torch.bfloat16 if on_cpu else torch.float32}),
        Case("copy", dtype, (block,), role="transposing", arrange=lambda x: (x.T,)),
        Case("fill", dtype, (block,), {"value": 1.5}),
        Case("cat", dtype, (block, block), {"dim": 1}, arrange=lambda *parts: (parts,)),
        Case("rms_norm", dtype, (row, (4096,))),
        Case("rms_norm", dtype, (block, (4096,))),
        Case("silu_and_mul", dtype, (block,)),
        Case("linear", dtype, ((1, side), square, (side,))),
        Case("mm", dtype, (square, square)),
        Case("bmm", dtype, ((8, 128, 64), (8, 64, 128))),
    ]
