"""Gives `gated_delta_rule` the work that a model does around it."""

from __future__ import annotations

from typing import Any

import torch

import infini.ops as ops
from infini.ops._integrations.steps import pruning
from infini.ops._integrations.steps.program import Node, Program, Value
from infini.ops._integrations.steps.uses import Uses

_ATEN: Any = torch.ops.aten


def _arguments(value: Any, function: Any, uses: Uses) -> dict[str, Any]:
    """Of the call that made it, or none."""
    node = uses.source(value, function, is_shared=True)
    return node.arguments if node and node.results[0][2:] == value[2:] else {}  # type: ignore[index]


def _before_widening(value: Any, uses: Uses) -> Any:
    source = _arguments(value, _ATEN._to_copy.default, uses).get("self")
    is_narrow = getattr(source, "dtype", None) in (torch.float16, torch.bfloat16)
    return source if is_narrow and value.dtype is torch.float32 else value


def _gating(given: dict[str, Any], uses: Uses) -> dict[str, Any]:
    """`g = -exp(A_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)`."""
    product = _arguments(given["g"], _ATEN.mul.Tensor, uses)
    rate = _arguments(product.get("self"), _ATEN.neg.default, uses).get("self")
    step = _arguments(product.get("other"), _ATEN.softplus.default, uses)
    total = _arguments(step.get("self"), _ATEN.add.Tensor, uses)
    found = {
        "g": _before_widening(total.get("self"), uses),
        "beta": _arguments(given["beta"], _ATEN.sigmoid.default, uses).get("self"),
        "A_log": _before_widening(_arguments(rate, _ATEN.exp.default, uses).get("self"), uses),
        "dt_bias": total.get("other"),
    }
    shapes = [given["g"].shape] * 2 + [given["g"].shape[2:]] * 2
    is_usual = (
        given["A_log"] is None
        and (total.get("alpha", 1), step.get("beta", 1), step.get("threshold", 20)) == (1, 1, 20)
        and [getattr(value, "shape", None) for value in found.values()] == shapes
        and all(value.dtype.is_floating_point for value in found.values())
    )
    return found if is_usual else {}


def _unrepeated(heads: Value, uses: Uses) -> Value | None:
    """What `repeat_interleave` made them of."""
    copy = uses.source(heads, _ATEN.clone.default, is_shared=True)
    source = copy.arguments["self"] if copy else heads
    if len(source.shape) != 5 or source.strides[3] or source.shape[:2] != heads.shape[:2]:
        return None
    shape, strides = ((*each[:3], each[4]) for each in (source.shape, source.strides))
    return source._replace(shape=shape, strides=strides)


def _shared_heads(given: dict[str, Any], uses: Uses) -> dict[str, Any]:
    q, k = (_unrepeated(given[name], uses) for name in "qk")
    return {"q": q, "k": k} if q and k and q.shape == k.shape else {}


def _update_in_place(rule: Node, uses: Uses) -> list[Node]:
    """If it works on a copy that then replaces the original. Returns the calls to drop."""
    state = rule.arguments["state"]
    copy, readers = uses.makers.get(state.buffer), uses.readers[state.buffer]
    if copy is None or copy.function is not _ATEN._to_copy.default or copy.results != [state]:
        return []
    original, back = copy.arguments["self"], readers[-1]
    if (
        readers != [rule, back]
        or getattr(back, "function", None) is not _ATEN.copy_.default
        or (back.arguments["self"], back.arguments["src"]) != (original, state)
        or original.dtype is not state.dtype
        or uses.readers[original.buffer] != [copy, back]
    ):
        return []
    rule.arguments["state"], rule.writes = original, (original.buffer,)
    return [copy, back]


def simplify(program: Program) -> None:
    uses, dropped = Uses(program), set[Node]()
    for node in program.nodes:
        if node.function is ops.gated_delta_rule:
            node.arguments |= _gating(node.arguments, uses) | _shared_heads(node.arguments, uses)
            dropped.update(_update_in_place(node, uses))
    program.nodes = [node for node in program.nodes if node not in dropped]
    pruning.drop_unused(program)
