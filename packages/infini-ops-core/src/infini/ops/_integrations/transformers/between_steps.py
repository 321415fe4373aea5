"""The loop's processors and stopping criteria, at less cost to the host.

transformers' usual ones take longer to issue than a small model's step takes to run.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor

from infini.ops._integrations.transformers.decoding import Decoder


class _NoEndBefore:
    def __init__(self, theirs: Any, length: int) -> None:
        self._theirs, self._length = theirs, length
        self._is_end: Tensor | None = None

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if tokens.shape[-1] >= self._length:
            return scores.clone()
        if self._is_end is None:
            self._barred = self._theirs(tokens, torch.zeros_like(scores))
            self._is_end = self._barred != 0
        return torch.where(self._is_end, self._barred, scores)


def _quicker(processor: Any) -> Any:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return _NoEndBefore(processor, processor.min_length)
    if type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        return _NoEndBefore(processor, processor.prompt_length_to_skip + processor.min_new_tokens)
    return processor


class Processors(transformers.LogitsProcessorList):  # type: ignore[misc]
    """Theirs inspects each one's signature on every call."""

    def __init__(self, theirs: Any) -> None:
        super().__init__(map(_quicker, theirs))
        self._is_inspected = False

    def __call__(self, tokens: Tensor, scores: Tensor) -> Any:
        if not self._is_inspected:
            self._is_inspected = True
            return super().__call__(tokens, scores)
        for processor in self:
            scores = processor(tokens, scores)
        return scores


class Stopping(transformers.StoppingCriteriaList):  # type: ignore[misc]
    """Launches the next step first: the loop is about to wait for the device, as streamers do."""

    def __init__(self, criteria: Any, decoder: Decoder, streamer: Any) -> None:
        super().__init__(criteria)
        self._criteria, self._decoder, self._streamer = criteria, decoder, streamer
        # A step past a model's table of positions would fail, though it might never be wanted.
        config = decoder.config.get_text_config(decoder=True)
        positions = getattr(config, "max_position_embeddings", None) or decoder.max_length
        self._most_ahead = min(decoder.max_length, positions)
        self._ends: Tensor | None = None
        if [*map(type, criteria)] == [
            transformers.MaxLengthCriteria,
            transformers.EosTokenCriteria,
        ]:
            self._ends = criteria[1].eos_token_id.to(decoder.device)

    def __call__(self, tokens: Tensor, *args: Any, **keywords: Any) -> Any:
        has_room = tokens.shape[1] < self._most_ahead
        if has_room:
            self._decoder.launch_ahead(tokens)
        if has_room and self._ends is not None and self._ends.device == tokens.device:
            verdicts = (tokens[:, -1:] == self._ends).any(1)
        else:
            verdicts = self._criteria(tokens, *args, **keywords)
        if self._streamer is not None:
            self._streamer.put(tokens[:, -1].contiguous().cpu())
        return verdicts
