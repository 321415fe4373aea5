"""vLLM's sampler, with our draw and penalties."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d, make_tensor_with_pad
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.sample.sampler import Sampler

import infini.ops as ops


class InfiniSampler(Sampler):
    topk_topp_sampler: Any

    def __init__(self, logprobs_mode: str, lengths: Tensor) -> None:
        """`lengths` is the runner's buffer of each sequence's."""
        super().__init__(logprobs_mode)
        del self.topk_topp_sampler  # Only a module could be assigned over it.
        self.topk_topp_sampler, self._lengths = self._draw, lengths

    def rehearse(self, logits: Tensor) -> None:
        self.greedy_sample(logits)
        self._draw(logits, {}, None, None)

    @staticmethod
    def greedy_sample(logits: Tensor) -> Tensor:
        return ops.argmax(logits.contiguous(), -1)

    @staticmethod
    def apply_penalties(logits: Tensor, given: Any, outputs: list[list[int]]) -> Tensor:
        if given.no_penalties:
            return logits
        padded = make_tensor_with_pad(outputs, -1, torch.int64, device="cpu").to(logits.device)
        penalties = given.presence_penalties, given.frequency_penalties, given.repetition_penalties
        return ops.apply_penalties(logits, given.prompt_token_ids, padded, *penalties)

    def _draw(
        self, logits: Tensor, generators: dict[int, Any], k: Tensor | None, p: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A seed and a position fix a token, so neither the batch nor chunking changes it."""
        rows, device = len(logits), logits.device
        seeds = torch.randint(1 << 62, (rows,), device=device)
        if generators:
            own = [generator.initial_seed() % (1 << 63) for generator in generators.values()]
            places, values = async_tensor_h2d(
                [[*generators], own], device=device, dtype=torch.int64
            )
            seeds[places] = values
        # Absent limits are spelt out, so that one tuning serves every call.
        tokens = ops.top_k_top_p_sampling_from_logits(
            logits.contiguous(),
            torch.zeros(rows, dtype=torch.int32, device=device) if k is None else k.int(),
            torch.ones(rows, device=device) if p is None else p,
            seed=seeds,
            offset=self._lengths[:rows],
            out=torch.empty_like(seeds),
            batch_invariant=True,
        )
        if not self.logprobs_mode.startswith("processed"):
            return tokens, None
        kept = apply_top_k_top_p_pytorch(logits, k, p)
        return tokens, kept if self.logprobs_mode == "processed_logits" else kept.log_softmax(-1)
