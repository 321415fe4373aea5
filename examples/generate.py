"""Generates text with a Llama, Mistral, Qwen2 or Qwen3, on infini-ops's operators alone.

    pip install huggingface-hub safetensors tokenizers
    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "Gravity is" "Once upon a time"

The model is a name on the hub, a folder, or a `config.json` for random weights. With no tokenizer,
prompts and results are token numbers.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from checkpoint import Checkpoint, load
from torch import Tensor

import infini.ops as ops

# From a layer's number and its queries, keys and values, to its attention.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def _added(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return ops.fused_linear(x, weight, bias, residual, constant_weights=True)


class Batch:
    """Sequences that grow together, in a paged KV cache with `room` for more tokens in each."""

    def __init__(self, model: Checkpoint, prompts: Sequence[Sequence[int]], room: int) -> None:
        if not prompts or not all(p and min(p) >= 0 and max(p) < len(model.head) for p in prompts):
            raise ValueError(f"each prompt needs tokens, from 0 to {len(model.head) - 1}")
        self.model, self.prompts = model, prompts
        device, dtype = model.head.device, model.head.dtype
        layout = ops.kv_cache_layout(device)
        counts = torch.tensor([-(-(len(p) + room) // layout.block_size) for p in prompts])
        table = (counts.cumsum(0) - counts)[:, None] + torch.arange(int(counts.max()))
        slots = table[..., None] * layout.block_size + torch.arange(layout.block_size)
        self.table, self.slots = table.to(device, torch.int32), slots.flatten(1).to(device)
        sizes = (int(counts.sum()), model.kv_heads, model.head_size)
        cache = functools.partial(layout.zeros, *sizes, dtype=dtype, device=device)
        self.caches = [(cache(), cache()) for _ in model.layers]
        self.lengths = torch.tensor([len(p) for p in prompts], dtype=torch.int32, device=device)
        self.angles = model.angles(self.slots.shape[1])

    def _normed(self, project: Any, x: Tensor, weight: Tensor, *factors: Any) -> Any:
        """The kernels fold the norm into the product of one row only."""
        eps = self.model.eps
        if len(x) == 1:
            return project(x, *factors, norm_weight=weight, eps=eps, constant_weights=True)
        return project(ops.rms_norm(x, weight, eps), *factors, constant_weights=True)

    def _hidden(self, tokens: Tensor, positions: Tensor, slots: Tensor, attend: Attend) -> Tensor:
        model, x = self.model, ops.embedding(tokens, self.model.embedding)
        cos, sin = ops.embedding(positions, self.angles)[None].chunk(2, -1)
        for i, (layer, caches) in enumerate(zip(model.layers, self.caches, strict=True)):
            products = self._normed(ops.qkv_linear, x, layer.attention_norm, *layer.qkv)
            q, k, v = (heads.view(1, len(x), -1, model.head_size) for heads in products)
            norms = layer.q_norm, layer.k_norm, model.eps, 0
            q, k = ops.fused_rotary(q, k, cos, sin, False, *norms, v, slots, *caches)
            y = attend(i, q[0], k[0], v[0]).view(len(x), -1)
            x = _added(x, y, *layer.output)
            y = self._normed(ops.gated_linear, x, layer.mlp_norm, *layer.gate_up)
            x = _added(x, y, *layer.down)
        return x

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._normed(ops.fused_linear, hidden, self.model.norm, self.model.head)
        return logits

    def prefill(self) -> Tensor:
        """The logits of each prompt's next token."""
        places = [(i, at, token) for i, p in enumerate(self.prompts) for at, token in enumerate(p)]
        rows, positions, tokens = self.slots.new_tensor(places).T.contiguous()
        ends = self.lengths.new_tensor([0, *itertools.accumulate(map(len, self.prompts))])
        longest = max(map(len, self.prompts))

        def attend(i: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
            return ops.flash_attn_varlen_func(
                *(q, k, v, ends, ends),
                max_seqlen_q=longest,
                max_seqlen_k=longest,
                causal=True,
                window_size=self.model.layers[i].window,
            )

        hidden = self._hidden(tokens, positions, self.slots[rows, positions], attend)
        return self._logits(ops.embedding(ends[1:] - 1, hidden))

    def decode(self, tokens: Tensor) -> Tensor:
        """Appends a token to each sequence. The host reads nothing, so a graph can hold it."""
        positions = self.lengths.long()
        ops.add(self.lengths, 1, out=self.lengths)

        def attend(i: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
            return ops.flash_attn_with_kvcache(
                q.unsqueeze(1),
                *self.caches[i],
                cache_seqlens=self.lengths,
                block_table=self.table,
                window_size=self.model.layers[i].window,
            )

        slots = self.slots.gather(1, positions[:, None]).view(-1)
        return self._logits(self._hidden(tokens, positions, slots, attend))


@torch.inference_mode()
def generate(
    model: Checkpoint,
    prompts: Sequence[Sequence[int]],
    count: int,
    stop: Collection[int] = (),
    *,
    temperature: float = 0,
    top_k: int = 0,
    top_p: float = 1,
    seed: int = 0,
) -> list[list[int]]:
    """Up to `count` more tokens for each prompt, ending with the first that is in `stop`."""
    batch = Batch(model, prompts, count)
    tokens = torch.empty_like(batch.lengths)

    def sample(logits: Tensor) -> None:
        # A graph would freeze a number, so the lengths are what makes each step's draw differ.
        ops.top_k_top_p_sampling_from_logits(
            logits,
            top_k,
            top_p,
            seed=seed,
            offset=batch.lengths,
            out=tokens,
            temperature=temperature,
        )

    results: list[list[int]] = [[] for _ in prompts]
    graph = None
    for step in range(count):
        if step == 2 and tokens.is_cuda:  # The step before has tuned every call.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                sample(batch.decode(tokens))
        if graph:
            graph.replay()
        else:
            sample(batch.decode(tokens) if step else batch.prefill())
        for result, token in zip(results, tokens.tolist(), strict=True):
            if not result or result[-1] not in stop:
                result.append(token)
        if all(result[-1] in stop for result in results):
            break
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.tokens < 1:
        parser.error("--tokens must be positive")
    sampling = {name: getattr(given, name) for name in ("temperature", "top_k", "top_p", "seed")}
    try:
        model = load(given.model, given.device, getattr(torch, given.dtype))
        prompts = [model.encode(text) for text in given.prompts]
        results = generate(model, prompts, given.tokens, model.stop, **sampling)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for prompt, result in zip(prompts, results, strict=True):
        print(model.decode(prompt + result))


if __name__ == "__main__":
    main()
