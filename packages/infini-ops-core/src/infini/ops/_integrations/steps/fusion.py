"""Finds the calls of a program that one fused operator makes, whichever modules made them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

import infini.ops as ops
from infini.ops._config import TORCH_SLOT
from infini.ops._integrations.steps import joining, pruning, recurrences
from infini.ops._integrations.steps.program import Node, Program, Value, values_in
from infini.ops._integrations.steps.uses import Uses
from infini.ops._integrations.swaps import REFUSALS

_ATEN: Any = torch.ops.aten
_GATES = {"none": "gelu", "tanh": "gelu_tanh"}
_PRODUCTS = (ops.fused_linear, ops.gated_linear, ops.qkv_linear)
EXPERTS = (ops.fused_experts, ops.dequantized_experts)
_UNMEASURED = ops.Config(auto_select=False)

# A fused call, and those whose results it makes. It takes the place of the first of them.
Fusion = tuple[Node, list[Node]]


def _elements(value: Value) -> object:
    """Equal for views with the same rows."""
    return (
        value.reshaped((value.size // value.shape[-1], value.shape[-1]))
        if value.is_dense
        else value
    )


def _weights(prefix: str, linear: Node) -> dict[str, Any]:
    return {prefix + name: linear.arguments[name] for name in ("weight", "bias")}


def _operands(node: Node, function: Any) -> list[tuple[Value, Value]]:
    """Both orders, if it is that sum or product of two tensors that are alike."""
    pair = node.arguments.get("self"), node.arguments.get("other")
    if node.function is not function or node.arguments.get("alpha", 1) != 1:
        return []
    is_alike = all(isinstance(v, Value) and v.is_dense and v.shape for v in pair)
    return [pair, pair[::-1]] if is_alike and pair[0][1:3] == pair[1][1:3] else []  # type: ignore[index,list-item]


def _activation(node: Node) -> str:
    return _GATES.get(node.arguments.get("approximate", ""), "silu")


def _gate(node: Node, uses: Uses) -> Iterator[Fusion]:
    pairs = []
    if node.function is ops.swiglu:
        pairs.append((node.arguments["gate"], node.arguments["input"], "silu"))
    for first, second in _operands(node, _ATEN.mul.Tensor):
        if applied := uses.source(first, ops.silu, ops.gelu):
            pairs.append((applied.arguments["input"], second, _activation(applied)))
    for *products, activation in pairs:
        gate, up = (uses.source(product, ops.linear) for product in products)
        if gate and up and _elements(gate.arguments["input"]) == _elements(up.arguments["input"]):
            arguments = _weights("gate_", gate) | _weights("up_", up)
            arguments |= {"input": gate.arguments["input"], "activation": activation}
            yield Node(ops.gated_linear, arguments, _like(node, gate)), [node]


def _like(node: Node, other: Node) -> list[Value | None]:
    """The result of `node`, with the leading dimensions of `other`'s."""
    result, model = node.results[0], other.results[0]
    assert result is not None
    assert model is not None
    return [result.reshaped((*model.shape[:-1], result.shape[-1]))]


def _gate_of_halves(node: Node, uses: Uses) -> Iterator[Fusion]:
    if node.function not in (ops.silu_and_mul, ops.gelu_and_mul):
        return
    if both := uses.source(node.arguments["input"], ops.linear):
        arguments = {"input": both.arguments["input"], "activation": _activation(node)}
        for name, whole in _weights("", both).items():
            if whole is not None:
                half = whole._replace(shape=(whole.shape[0] // 2, *whole.shape[1:]))
                arguments[f"gate_{name}"] = half
                offset = half.offset + half.shape[0] * half.strides[0]
                arguments[f"up_{name}"] = half._replace(offset=offset)
        yield Node(ops.gated_linear, arguments, _like(node, both)), [node]


def _three_products(node: Node, uses: Uses) -> Iterator[Fusion]:
    if node.function is not ops.linear:
        return
    input = node.arguments["input"]
    linears = [
        other
        for other in uses.readers[input.buffer]
        if other and other.function is ops.linear and other.arguments["input"] == input
        if uses.is_movable(other) and all(b.storage for b in other.reads[1:])
    ][:3]
    if len(linears) == 3 and linears[0] is node:
        arguments = {"input": input}
        for prefix, linear in zip(("q_", "k_", "v_"), linears, strict=True):
            arguments |= _weights(prefix, linear)
        yield Node(ops.qkv_linear, arguments, [other.results[0] for other in linears]), linears


def _norms_of_heads(node: Node, uses: Uses) -> Iterator[Fusion]:
    if node.function is not ops.fused_rotary or node.arguments["query_weight"] is not None:
        return
    arguments, settings = dict(node.arguments), set()
    for name in ("query", "key"):
        norm = uses.source(arguments[name], ops.rms_norm)
        if not (norm and norm.arguments["weight"] and norm.arguments["input"].is_dense):
            return
        arguments[name] = norm.arguments["input"].reshaped(arguments[name].shape)
        arguments[f"{name}_weight"] = norm.arguments["weight"]
        settings.add((norm.arguments["eps"], norm.arguments["weight_offset"]))
    if len(settings) == 1:
        arguments["eps"], arguments["weight_offset"] = settings.pop()
        yield Node(ops.fused_rotary, arguments, node.results), [node]


def _cache_write(node: Node, uses: Uses) -> Iterator[Fusion]:
    given = node.arguments
    if node.function is not ops.reshape_and_cache_flash or not given["value"].is_dense:
        return
    rotary = given["kv_cache_dtype"] == "auto" and uses.source(given["key"], ops.fused_rotary)
    if not rotary or rotary.makes[1] is not given["key"].buffer:
        return
    readers = uses.readers[rotary.makes[0]]
    if all(reader is None or uses.order[reader] > uses.order[node] for reader in readers):
        places = {name: given[name] for name in ("slot_mapping", "key_cache", "value_cache")}
        value = given["value"].reshaped(rotary.arguments["key"].shape)
        arguments = rotary.arguments | places | {"value": value}
        yield Node(ops.fused_rotary, arguments, rotary.results, node.writes), [node, rotary]


def _norm_before(node: Node, uses: Uses) -> Iterator[Fusion]:
    if node.function not in (ops.linear, ops.gated_linear, ops.qkv_linear):
        return
    input = node.arguments["input"]
    norm = uses.source(input, ops.rms_norm)
    if norm and norm.arguments["weight"] and norm.arguments["input"].is_dense:
        is_plain = node.function is ops.linear
        arguments = _weights("", node) if is_plain else dict(node.arguments)
        arguments |= {name: norm.arguments[name] for name in ("eps", "weight_offset")}
        arguments["input"] = norm.arguments["input"].reshaped(input.shape)
        arguments["norm_weight"] = norm.arguments["weight"]
        yield Node(ops.fused_linear if is_plain else node.function, arguments, node.results), [node]


def _norm_after_sum(node: Node, uses: Uses) -> Iterator[Fusion]:
    if node.function is not ops.rms_norm or node.arguments["weight_offset"]:
        return
    total = uses.source(node.arguments["input"], _ATEN.add.Tensor, is_shared=True)
    weight = node.arguments["weight"]
    if total and (weight is None or weight.buffer.storage):
        for first, second in _operands(total, _ATEN.add.Tensor)[:1]:
            arguments = {"input": first, "residual": second, "weight": weight}
            arguments["eps"] = node.arguments["eps"]
            results = [*_like(node, total), *total.results]
            yield Node(ops.add_rms_norm, arguments, results), [total, node]


def _residual(node: Node, uses: Uses) -> Iterator[Fusion]:
    for product, residual in _operands(node, _ATEN.add.Tensor):
        if linear := uses.source(product, ops.linear):
            (result,) = results = _like(node, linear)
            arguments = _weights("", linear) | {"input": linear.arguments["input"]}
            arguments["residual"] = residual.reshaped(result.shape)  # type: ignore[union-attr]
            yield Node(ops.fused_linear, arguments, results), [node]


def _routes_as_chosen(node: Node, uses: Uses) -> Iterator[Fusion]:
    """A router converts them for transformers' experts, and ours would convert them back."""
    if node.function not in EXPERTS:
        return
    arguments = dict(node.arguments)
    for name, dtype in (("topk_weights", torch.float32), ("topk_ids", torch.int32)):
        value = arguments[name]
        while copy := uses.source(value, _ATEN._to_copy.default, is_shared=True):
            value = copy.arguments["self"]
            if value.dtype is dtype and value.is_dense:
                arguments[name] = value.reshaped(arguments[name].shape)
    yield Node(node.function, arguments, node.results), [node]


def _residual_of_experts(node: Node, uses: Uses) -> Iterator[Fusion]:
    for product, residual in _operands(node, _ATEN.add.Tensor):
        experts = uses.source(product, *EXPERTS)
        if experts and experts.arguments["residual"] is None:
            added = {"residual": residual.reshaped(experts.arguments["hidden_states"].shape)}
            yield Node(experts.function, experts.arguments | added, _like(node, experts)), [node]


def _overlapping(node: Node, uses: Uses) -> Iterator[Fusion]:
    """Ours overlap their neighbours in a graph."""
    given, result = node.arguments, node.results[0] if node.results else None
    if result is None or not result.dtype.is_floating_point:
        return
    for first, second in _operands(node, _ATEN.add.Tensor)[:1]:
        yield Node(ops.add, {"input": first, "other": second}, node.results), [node]
    if node.function is _ATEN.cat.default:
        yield Node(ops.cat, dict(given), node.results), [node]
    if node.function is _ATEN._to_copy.default:
        source = given["self"]
        if source.dtype.is_floating_point and source.buffer.device == result.buffer.device:
            yield Node(ops.cast, {"input": source, "dtype": result.dtype}, node.results), [node]


_RULES: tuple[Callable[[Node, Uses], Iterator[Fusion]], ...] = (
    *(_gate, _gate_of_halves, _three_products, _norms_of_heads, _cache_write),
    *(_norm_before, _norm_after_sum, _residual, _routes_as_chosen, _residual_of_experts),
    _overlapping,
)


def _has_kernel(node: Node) -> bool:
    """Slot 8 would only take the fused call apart again."""

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Value):
            return [*map(stand_in, value)] if isinstance(value, list) else value
        if value.buffer.storage:
            return value.over(value.buffer.storage())
        steps = zip(value.shape, value.strides, strict=True)
        span = value.offset + 1 + sum((size - 1) * stride for size, stride in steps)
        memory = torch.empty(span, dtype=value.dtype, device=value.buffer.device)
        return value.over(memory.untyped_storage())

    arguments = {name: stand_in(given) for name, given in node.arguments.items()}
    try:
        choice = ops.explain(node.function, **arguments, config=_UNMEASURED)
    except REFUSALS:
        return False
    return choice.implementation_index != TORCH_SLOT


def fuse(program: Program) -> None:
    verdicts: dict[str, bool] = {}
    uses = Uses(program)
    for rule in _RULES:
        replaced: dict[Node, Node | None] = {}
        for node in program.nodes:
            is_free = uses.is_movable(node) or rule is _cache_write
            for fused, parts in rule(node, uses) if is_free else ():
                if fused.function in _PRODUCTS:
                    weights = (v for n, v in fused.arguments.items() if n.endswith("weight") and v)
                    fused.arguments["constant_weights"] = all(v.buffer.storage for v in weights)
                layouts = [
                    [value[1:] for value in values_in(given)] or given
                    for given in fused.arguments.values()
                ]
                key = repr((fused.function, *fused.arguments, *layouts))
                if key not in verdicts:
                    verdicts[key] = rule is _routes_as_chosen or _has_kernel(fused)
                is_dense = all(r is None or r.is_dense for part in parts for r in part.results)
                if verdicts[key] and is_dense and not replaced.keys() & parts:
                    replaced |= dict.fromkeys(parts) | {parts[0]: fused}
        if replaced:
            program.nodes = [kept for node in program.nodes if (kept := replaced.get(node, node))]
            pruning.drop_unused(program)
            uses = Uses(program)


def optimize(program: Program) -> None:
    pruning.merge_repeats(program)
    pruning.drop_unused(program)
    pruning.fold_constants(program)
    recurrences.simplify(program)
    fuse(program)
    joining.join_products(program, _has_kernel)
