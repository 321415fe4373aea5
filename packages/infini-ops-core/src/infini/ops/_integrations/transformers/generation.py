"""A model's own `generate`, with a `Decoder` in its greedy and sampling loop."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from transformers import (
    Cache,
    GenerationMixin,
)

from infini.ops._integrations.swaps import Swap, twin_of
from infini.ops._integrations.transformers.between_steps import Processors, Stopping
from infini.ops._integrations.transformers.decoding import Decoder, Shelf

_GOES_BY_MASKS = ("_can_compile_fullgraph", "_supports_attention_backend", "_supports_flex_attn")


def can_generate(module: nn.Module) -> bool:
    return isinstance(module, GenerationMixin)


@functools.cache
def _with_our_loop(kind: Any) -> type[Any]:
    """`generate` takes its loop from the class."""

    def _sample(twin: Any, *args: Any, **keywords: Any) -> Any:
        return twin._our_loop(*args, **keywords)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    members = names | {"__slots__": ("_our_loop",), "_sample": _sample}
    return type(kind)(kind.__name__, (kind,), members)  # type: ignore[no-any-return]


def _why_eager(model: Any, config: Any, is_synced: bool) -> str | None:
    if type(model)._sample is not GenerationMixin._sample:
        return "the model has a sampling loop of its own"
    if not any(getattr(model, claim, False) for claim in _GOES_BY_MASKS):
        return "its attention may take the size of the cache for the count of tokens"
    if config.disable_compile or config.compile_config is not None:
        return "`disable_compile` or `compile_config` is set"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    if is_synced or torch._C._is_any_autocast_enabled():
        return "`synced_gpus` or autocast is on"
    return None


class Generate(Swap):
    method = "generate"
    role = "one recorded step, fused and replayed"

    def __init__(
        self,
        model: nn.Module,
        is_fp8: bool,
        name: str,
        swapped: dict[str, str],
        left: dict[str, str],
    ) -> None:
        super().__init__(model)
        self._shelf, self._report = Shelf(is_fp8), (name, swapped, left)
        self.role += ", on an fp8 cache" * is_fp8

    def _note(self, refusal: str | None) -> None:
        name, swapped, left = self._report
        swapped.pop(name, None), left.pop(name, None)
        (left if refusal else swapped)[name] = refusal or self.role

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model, refusals = self.module, ["only greedy search and sampling are recorded"]
        if isinstance(saving := vars(model).get("save_pretrained"), Swap):
            saving.prepare()  # type: ignore[attr-defined]
        is_cache_given = any(isinstance(value, Cache) for value in keywords.values())
        twin = twin_of(_with_our_loop(model.__class__), vars(model))
        loop = functools.partial(self._sample, model, is_cache_given, refusals)
        object.__setattr__(twin, "_our_loop", loop)
        result = type(model).generate(twin, *args, **keywords)
        self._note(refusals[-1])
        return result

    def _sample(
        self, model: Any, is_cache_given: bool, refusals: list[Any], *args: Any, **keywords: Any
    ) -> Any:
        config, theirs = keywords.get("generation_config"), type(model)._sample
        reason = config and _why_eager(model, config, keywords.get("synced_gpus", False))
        if reason or config is None:
            refusals.append(reason or refusals[-1])
            return theirs(model, *args, **keywords)
        criteria, streamer = keywords["stopping_criteria"], keywords.pop("streamer", None)
        hands_back = is_cache_given or bool(config.return_dict_in_generate)
        decoder = Decoder(model, self._shelf, criteria.max_length, hands_back)
        keywords["stopping_criteria"] = Stopping(criteria, decoder, streamer)
        keywords["logits_processor"] = Processors(keywords["logits_processor"])
        try:
            result = theirs(decoder, *args, **keywords)
        finally:
            decoder.finish(hands_back)
        if streamer is not None:
            streamer.end()
        refusals.append(decoder.refusal)
        return result
