"""Cuts a step's batch into attention calls, of few enough kinds that all can be tuned ahead."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

_MOST_PROMPTS = 16  # In one call.


class Decodes(NamedTuple):
    """The sequences that have one new token. They come first."""

    lengths: Tensor
    table: Tensor


class Prompts(NamedTuple):
    tokens: slice
    offsets: Tensor  # Of each sequence, within `tokens`.
    lengths: Tensor  # With what the cache held before.
    table: Tensor
    most_queries: int
    most_keys: int
    has_context: bool  # Whether the cache held anything of them.


@dataclasses.dataclass
class Batch:
    slots: Tensor
    decodes: Decodes | None
    prompts: list[Prompts]


def powers_of_two(most: int) -> list[int]:
    """A size in each of the tuner's buckets, up to that."""
    return [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1
    is_rehearsing = False

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        given = common_attn_metadata
        if self.is_rehearsing:
            return self._rehearsal(given)
        lengths, table = given.seq_lens, given.block_table_tensor
        if given.max_query_len == 1:  # These are vLLM's own buffers, so a graph may keep them.
            return Batch(given.slot_mapping, Decodes(lengths, table), [])
        queries = given.query_start_loc_cpu.diff().tolist()
        first = next((row for row, count in enumerate(queries) if count != 1), len(queries))
        decodes = Decodes(lengths[:first], table[:first]) if first else None
        return Batch(given.slot_mapping, decodes, [*self._prompts(given, first, queries)])

    def _prompts(self, given: Any, first: int, queries: list[int]) -> Iterator[Prompts]:
        keys, start = given.seq_lens_cpu_upper_bound.tolist(), first
        for row in range(first, len(queries), _MOST_PROMPTS):
            rows = slice(row, row + _MOST_PROMPTS)
            end = start + sum(queries[rows])
            # A slice may be misaligned, which the tuner would take for another kind of call.
            yield Prompts(
                slice(start, end),
                given.query_start_loc[row : rows.stop + 1] - start,
                given.seq_lens[rows].clone(),
                given.block_table_tensor[rows],
                max(queries[rows]),
                max(keys[rows]),
                keys[rows] != queries[rows],
            )
            start = end

    def _rehearsal(self, given: Any) -> Batch:
        """Every kind of call that has this many tokens, on the empty first block."""
        tokens, table = given.num_actual_tokens, given.block_table_tensor
        model, decodes, prompts = self.vllm_config.model_config, None, []
        kinds = [(tokens, False)]
        if model.use_mla:  # A context adds calls, whose results' alignment goes by the tokens.
            kinds += [(size, True) for size in (tokens, tokens - 1, tokens - tokens % 4) if size]
        if tokens < 2 * len(table):
            decodes = Decodes(torch.ones_like(given.seq_lens), table)
        counts = powers_of_two(min(len(table), _MOST_PROMPTS))
        for (size, has_context), count in itertools.product(dict.fromkeys(kinds), counts):
            longest = min(size // count, model.max_model_len)
            offsets = torch.arange(count + 1, dtype=torch.int32, device=self.device) * longest
            sequences = offsets, offsets.diff(), table[:count]
            prompts.append(Prompts(slice(size), *sequences, longest, longest, has_context))
        return Batch(given.slot_mapping, decodes, prompts)
