"""A decoder's products, with the norm before them and the activation or residual after them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infini.ops import _torch_probes
from infini.ops._catalog.common.requirements import (
    require_choice,
    require_one_float_dtype,
    require_real,
    require_rows,
    require_shape,
)
from infini.ops._catalog.common.shorthand import scale_of
from infini.ops._catalog.norm import EPS, WEIGHT_OFFSET, scaled_rms_norm
from infini.ops.declare import Call, Case, Declaration, Kind, Make, Parameter, Result, Run, output
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import widen_factor
from infini.ops.declare._sizes import row_sizes

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_NORM = (Parameter("norm_weight", default=None), EPS, WEIGHT_OFFSET)


class _Projections:
    """An operator that multiplies its input by a weight for each of `prefixes`."""

    def __init__(self, prefixes: Sequence[str], options: Sequence[Parameter], *outputs: str):
        self.names = [(f"{prefix}weight", f"{prefix}bias") for prefix in prefixes]
        self.parameters = (
            Parameter("input"),
            *(Parameter(weight, is_weight=True) for weight, _ in self.names),
            *(Parameter(bias, default=None) for _, bias in self.names),
            *options,
            *_NORM,
            Parameter("constant_weights", Kind.FLAG, False),
            *map(output, outputs),
        )

    def infer(self, *values: Any) -> tuple[Result, ...]:
        a = named(self.parameters, values)
        tensors = {name: getattr(a, name) for pair in self.names for name in pair}
        residual = getattr(a, "residual", None)
        require_rows("input", a.input)
        require_one_float_dtype(
            input=a.input, norm_weight=a.norm_weight, residual=residual, **tensors
        )
        require_real(eps=a.eps)
        *rows, depth = a.input.shape
        if a.norm_weight is not None:
            require_shape("norm_weight", a.norm_weight, depth)
        results = []
        for weight, bias in self.names:
            require_shape(weight, tensors[weight], "N", depth)
            if tensors[bias] is not None:
                require_shape(bias, tensors[bias], tensors[weight].shape[0])
            results.append(Result((*rows, tensors[weight].shape[0]), a.input.dtype))
        if residual is not None:
            require_shape("residual", residual, *results[0].shape)
        if not hasattr(a, "activation"):
            return tuple(results)
        require_choice("activation", a.activation, tuple(_ACTIVATIONS))
        require_shape("up_weight", a.up_weight, *a.gate_weight.shape)
        return (results[0],)

    def compute(self, widened: Callable[[Tensor], Tensor], *values: Any) -> tuple[Tensor, ...]:
        a = named(self.parameters, values)
        input = a.input
        if a.norm_weight is not None:
            input = scaled_rms_norm(input, a.norm_weight, a.eps, a.weight_offset).to(input.dtype)
        products = []
        for pair in self.names:
            factors = (input, *(getattr(a, name) for name in pair))
            products.append(functional.linear(*(widened(t) for t in factors if t is not None)))
        if hasattr(a, "activation"):
            return (_ACTIVATIONS[a.activation](products[0]) * products[1],)
        residual = getattr(a, "residual", None)
        return tuple(products) if residual is None else (products[0] + residual,)

    def eager(self, call: Call) -> Run:
        return functools.partial(self.compute, lambda tensor: tensor)

    def direct(self, call: Call) -> Run | None:
        if call.device.type == "cpu" and _torch_probes.has_amx and call["input"].shape[-1] % 2:
            return None  # Torch's kernel would read beside the rows.
        compute = self.eager(call)

        def run(*arguments: Any) -> Any:
            with _torch_probes.without_autocast():
                results = compute(*arguments)
            return results if len(results) > 1 else results[0]

        return run

    def widths(self, values: Sequence[Any]) -> list[int]:
        return [len(weight) for weight in values[1 : 1 + len(self.names)]]

    def samples(self, make: Make) -> Iterator[dict[str, Any]]:
        names = [parameter.name for parameter in self.parameters]
        activations = list(_ACTIVATIONS)
        shapes = ((64,), (1, 1, 2056), (1, 136), (3, 1, 64), (2, 6, 264), (29, 40), (40, 7))
        for index, (*rows, depth) in enumerate(shapes):
            keywords: dict[str, Any] = {"input": make(*rows, depth)}
            for part, (weight, bias) in enumerate(self.names):
                width = 72 - index % 2 - 20 * part * ("activation" not in names)
                keywords[weight] = make(width, depth) * depth**-0.5
                keywords[bias] = make(width) if (index + part) % 3 else None
            if index in (1, 2, 6):
                keywords |= {"norm_weight": make(depth), "eps": 0.5, "weight_offset": index % 2}
            keywords["constant_weights"] = index in (1, 2, 4)
            if "activation" in names:
                keywords["activation"] = activations[index % 3]
            if "residual" in names and index != 2:
                keywords["residual"] = make(*rows, width)
            yield keywords

    def declare(self, name: str, summary: str, details: str) -> Declaration:
        def cases(device: torch.device) -> list[Case]:
            dtype, _, _, square = scale_of(device)
            return [Case(name, dtype, ((1, square[1]), *[square] * len(self.names)))]

        return Declaration(
            name,
            summary,
            self.parameters,
            infer=self.infer,
            reference=functools.partial(self.compute, widen_factor),
            samples=self.samples,
            details=details,
            rounds_midway=True,
            sizes=lambda *values: (
                row_sizes(*values) | {"n": "+".join(map(str, self.widths(values)))}
            ),
            direct=self.direct,
            flops=lambda *values: 2 * values[0].numel() * sum(self.widths(values)),
            eager=self.eager,
            cases=cases,
            differentiates_reference=True,
        )


DECLARATIONS = (
    _Projections([""], [Parameter("residual", default=None, in_place=True)], "out").declare(
        "fused_linear",
        "`linear(input, weight, bias) + residual`",
        "In all three, a `norm_weight` puts `rms_norm` before the products, with `eps` and "
        "`weight_offset`. Every tensor has one dtype, and weights are `[N, K]`. "
        "`constant_weights` promises that no call queued before this one writes the weights, so "
        "a kernel may read them while those still run.",
    ),
    _Projections(["gate_", "up_"], [Parameter("activation", Kind.TEXT, "silu")], "out").declare(
        "gated_linear",
        "the activation of the gate's product, times the other product",
        '`activation` is "silu", "gelu" or "gelu_tanh".',
    ),
    _Projections(["q_", "k_", "v_"], [], "q", "k", "v").declare(
        "qkv_linear", "three products of one input", "The weights may lie anywhere."
    ),
)
