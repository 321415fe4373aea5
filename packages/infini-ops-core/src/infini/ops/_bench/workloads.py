"""The cases that `bench` runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from infini.ops._bench.model import Model
from infini.ops._errors import ArgumentValueError
from infini.ops._operators.sizes import bucket
from infini.ops.plugin._platform import Platform
from infini.ops.plugin._registry import REGISTRY

Shape = tuple[int, ...]

_MAX_SEQUENCES = 256  # Logits are needed for one token of each.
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


def _projections(model: Model, tokens: int, *layers: tuple[str, int, int, bool]) -> Iterator[Case]:
    for role, outputs, inputs, has_bias in layers:
        shapes = ((tokens, inputs), (outputs, inputs), *([(outputs,)] if has_bias else []))
        yield Case("linear", model.dtype, shapes, role=role)


def layer_cases(model: Model, tokens: int) -> Iterator[Case]:
    """One decoder layer, with fused QKV and gate-up projections."""
    hidden = (tokens, model.hidden)
    yield Case("rms_norm", model.dtype, (hidden, (model.hidden,)))
    yield from _projections(
        model,
        tokens,
        ("qkv", model.query_width + 2 * model.key_width, model.hidden, model.qkv_bias),
        ("o", model.hidden, model.query_width, model.output_bias),
        ("gate_up", 2 * model.intermediate, model.hidden, model.mlp_bias),
        ("down", model.hidden, model.intermediate, model.mlp_bias),
    )
    yield Case("silu_and_mul", model.dtype, ((tokens, 2 * model.intermediate),))
    yield Case("add", model.dtype, (hidden, hidden))


def head_cases(model: Model, tokens: int) -> Iterator[Case]:
    if model.vocabulary:
        shapes = ((tokens, model.hidden), (model.vocabulary, model.hidden))
        yield Case("linear", model.dtype, shapes, role="lm_head")


def model_cases(model: Model, device: torch.device) -> list[Case]:
    """Decoding one token, then longer inputs."""
    counts = (1, 16) if device.type == "cpu" else (1, 32, 2048)
    return [*head_cases(model, 1), *(case for n in counts for case in layer_cases(model, n))]


def deployment_cases(model: Model, max_tokens: int) -> Iterator[Case]:
    """Every bucket of token counts, with the projections both fused and apart."""
    for power in range(bucket(max_tokens).bit_length()):
        tokens = min(1 << power, max_tokens)
        yield from layer_cases(model, tokens)
        yield from _projections(
            model,
            tokens,
            ("q", model.query_width, model.hidden, model.qkv_bias),
            ("k", model.key_width, model.hidden, model.qkv_bias),
            ("gate", model.intermediate, model.hidden, model.mlp_bias),
        )
        if tokens <= _MAX_SEQUENCES:
            yield from head_cases(model, tokens)
