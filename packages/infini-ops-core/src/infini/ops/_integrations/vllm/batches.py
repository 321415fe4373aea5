"""Cuts a step's batch into attention calls, of few enough kinds that all can be tuned ahead."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from infini.ops._integrations.vllm.options import unsupported
from infini.ops._registry.registry import REGISTRY

# In one call. More sequences would be slow to tune, and tuned on lengths that are too short.
_MOST_DECODES, _MOST_PROMPTS = 256, 16


class Decodes(NamedTuple):
    """Sequences that have one new token. They come first."""

    tokens: slice
    lengths: Tensor
    table: Tensor


class Prompts(NamedTuple):
    tokens: slice
    offsets: Tensor  # Of each sequence, within `tokens`.
    key_offsets: Tensor  # Counting what the cache held before. Few vendors take `seqused_k`.
    table: Tensor
    most_queries: int
    most_keys: int
    has_context: bool  # Whether the cache held anything of them.


@dataclasses.dataclass
class Batch:
    slots: Tensor
    decodes: list[Decodes]
    prompts: list[Prompts]


def powers_of_two(most: int) -> list[int]:
    """A size in each of the tuner's buckets, up to that."""
    return [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]


def _runs(start: int, end: int, most: int) -> Iterator[slice]:
    return (slice(row, min(row + most, end)) for row in range(start, end, most))


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1
    is_rehearsing = False

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        # Slot 8 reads a whole table. Where it has rivals, each width would need a tuning.
        has_kernel = REGISTRY.platform(self.device).is_offered("flash_attn_with_kvcache")
        has_graphs = self.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self._narrows_tables = not (has_kernel or has_graphs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        given = common_attn_metadata
        if given.causal is not True:
            raise unsupported("Attention that is not causal")
        if self.is_rehearsing:
            return self._rehearsal(given)
        if given.max_query_len == 1:
            return Batch(given.slot_mapping, self._decodes(given, given.seq_lens), [])
        queries = given.query_start_loc_cpu.diff().tolist()
        first = next((row for row, count in enumerate(queries) if count != 1), len(queries))
        decodes = self._decodes(given, given.seq_lens[:first])
        return Batch(given.slot_mapping, decodes, [*self._prompts(given, first, queries)])

    def _decodes(self, given: Any, lengths: Tensor) -> list[Decodes]:
        """They are views of vLLM's own buffers, so a graph may keep them."""
        table = given.block_table_tensor
        if self._narrows_tables:
            table = table[:, : -(-given.max_seq_len // self.kv_cache_spec.block_size)]
        runs = _runs(0, len(lengths), _MOST_DECODES)
        return [Decodes(rows, lengths[rows], table[rows]) for rows in runs]

    def _prompts(self, given: Any, first: int, queries: list[int]) -> Iterator[Prompts]:
        keys, start = given.seq_lens_cpu_upper_bound.tolist(), first
        for rows in _runs(first, len(queries), _MOST_PROMPTS):
            end = start + sum(queries[rows])
            yield Prompts(
                slice(start, end),
                given.query_start_loc[rows.start : rows.stop + 1] - start,
                functional.pad(given.seq_lens[rows].cumsum(0, dtype=torch.int32), (1, 0)),
                given.block_table_tensor[rows],
                max(queries[rows]),
                max(keys[rows]),
                keys[rows] != queries[rows],
            )
            start = end

    def _rehearsal(self, given: Any) -> Batch:
        """Every kind of call that has this many tokens. They write nothing to the cache."""
        tokens, table = given.num_actual_tokens, given.block_table_tensor
        model, decodes, prompts = self.vllm_config.model_config, [], []
        if tokens < 2 * len(table):
            decodes = self._decodes(given, torch.ones_like(given.seq_lens))
        kinds = [(tokens, False)]
        if model.use_mla:  # A context adds calls, whose results' alignment goes by the tokens.
            kinds += [(size, True) for size in (tokens, tokens - 1, tokens - tokens % 4) if size]
        counts = powers_of_two(min(len(table), _MOST_PROMPTS))
        for (size, has_context), count in itertools.product(dict.fromkeys(kinds), counts):
            longest = min(size // count, model.max_model_len)
            offsets = torch.arange(count + 1, dtype=torch.int32, device=self.device) * longest
            sequences = offsets, offsets, table[:count]
            prompts.append(Prompts(slice(size), *sequences, longest, longest, has_context))
        return Batch(given.slot_mapping, decodes, prompts)
