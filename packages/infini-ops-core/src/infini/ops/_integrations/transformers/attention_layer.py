"""Runs an attention layer's own `forward`, but with ours for two of the functions that it calls.

Naming another attention in its config would change other models too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from infini.ops._integrations.probes import probing
from infini.ops._integrations.swaps import Declined, Swap, needs_torch
from infini.ops._integrations.transformers import attention, rotary
from infini.ops._integrations.transformers.rebinding import names_in, rebound

_ATTENTIONS, _ROTARIES = "ALL_ATTENTION_FUNCTIONS", set(rotary.REPLACEMENTS)


class _Attentions:
    """Stands in for transformers' table of them."""

    def __init__(self, takes_eager: bool) -> None:
        self._takes_eager = takes_eager

    def _ours(self, name: str, theirs: Any) -> Any:
        is_eager = name == "eager" and self._takes_eager
        is_stock = theirs.__module__.startswith("transformers.")
        if is_stock and (is_eager or name in ("sdpa", "paged|sdpa")):
            return functools.partial(attention.attend, theirs, is_eager)
        return theirs

    def get_interface(self, name: str, default: Any) -> Any:
        return self._ours(name, ALL_ATTENTION_FUNCTIONS.get_interface(name, default))

    def __getitem__(self, name: str) -> Any:
        return self._ours(name, ALL_ATTENTION_FUNCTIONS[name])

    def __getattr__(self, name: str) -> Any:
        return getattr(ALL_ATTENTION_FUNCTIONS, name)


@functools.cache
def _replacements(forward: Any, takes_eager: bool) -> tuple[set[str], Callable[..., Any]]:
    names, ours = names_in(forward), dict[str, Any]()
    if names.get(_ATTENTIONS) is ALL_ATTENTION_FUNCTIONS:
        ours[_ATTENTIONS] = _Attentions(takes_eager)
    with probing():
        for name in _ROTARIES.intersection(names):
            if rotate := rotary.REPLACEMENTS[name](names[name]):
                ours[name] = rotate
    return set(ours), rebound(forward, ours)


class AttentionLayer(Swap):
    def __init__(self, module: nn.Module, model: Any) -> None:
        super().__init__(module)
        # Elsewhere `eager` was asked for, to get the weights. Flash attention shows that the
        # function's arguments say all that it does.
        self._takes_eager = bool(model and model._supports_flash_attn and not model._supports_sdpa)
        replaced = _replacements(self.theirs, self._takes_eager)[0]
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
        self.why_not_attention = None
        if _ATTENTIONS not in replaced:
            self.why_not_attention = "the model computes it with code of its own"
        elif chosen != "sdpa" and not (chosen == "eager" and self._takes_eager):
            self.why_not_attention = f"it is `{chosen}`, and only `sdpa` is replaced"
        parts = ["attention"] * (not self.why_not_attention)
        self.role = " and ".join(parts + ["rotary embedding"] * bool(_ROTARIES & replaced))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        module = self.module
        forward = type(module).forward
        is_ours = self.trains or not needs_torch()
        if forward is self.theirs and is_ours and not torch.compiler.is_compiling():
            wants_weights = self._takes_eager and module.config.output_attentions
            forward = _replacements(forward, self._takes_eager and not wants_weights)[1]
        return forward(module, *args, **keywords)


def recognise(module: nn.Module, model: Any) -> AttentionLayer | None:
    """`model` is the transformers model that it is nearest within, if there is one."""
    if names_in(type(module).forward).keys() & {_ATTENTIONS, *_ROTARIES}:
        return AttentionLayer(module, model if hasattr(module, "config") else None)
    names = [type(part).__name__ for part in module.modules()]
    if model and names[0].endswith("Attention") and not any("Attention" in n for n in names[1:]):
        raise Declined("it computes attention with code of its own")
    return None
