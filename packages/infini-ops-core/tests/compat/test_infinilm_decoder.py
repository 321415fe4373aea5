"""A paged decoder as InfiniCore would write it. Products, norms and sums have no other form."""

import itertools

import pytest
import torch

import infini.ops as ops
from support import DEVICES
from support.models import small_model

BLOCK, BLOCKS_EACH, NEW_TOKENS = 4, 6, 10


class Decoder:
    def __init__(self, model, sequences):
        self.model, self.device, config = model, model.device, model.config
        self.heads = -1, config.head_dim
        angles = torch.arange(BLOCK * BLOCKS_EACH).to(self.device)[:, None]
        angles = angles * model.model.rotary_emb.inv_freq
        self.tables = angles.sin(), angles.cos()
        self.pages = torch.randperm(sequences * BLOCKS_EACH).view(sequences, -1)
        shape = (self.pages.numel(), config.num_key_value_heads, BLOCK, config.head_dim)
        self.caches = torch.full((len(model.model.layers), 2, *shape), torch.nan).to(self.device)
        self.lengths = [0] * sequences

    def step(self, tokens):
        """The next token of each sequence, after these."""
        counts = [len(own) for own in tokens]
        places = [(s, self.lengths[s] + i) for s, n in enumerate(counts) for i in range(n)]
        self.lengths = [length + n for length, n in zip(self.lengths, counts, strict=True)]
        ids, positions, slots, lengths, starts = (
            torch.tensor(values, device=self.device)
            for values in (
                [*itertools.chain(*tokens)],
                [position for _, position in places],
                [self.pages[s, p // BLOCK] * BLOCK + p % BLOCK for s, p in places],
                self.lengths,
                [0, *itertools.accumulate(counts)],
            )
        )
        x, pages = ops.embedding(ids, self.model.model.embed_tokens.weight), self.pages.to(ids)
        for layer, caches in zip(self.model.model.layers, self.caches, strict=True):
            attention, mlp, h = layer.self_attn, layer.mlp, norm(x, layer.input_layernorm)
            q, k, v = (
                linear(h, part).unflatten(1, self.heads)
                for part in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            for heads in (q, k):
                ops.rotary_embedding_infinilm(heads, positions, *self.tables, False, heads)
            ops.paged_caching_infinilm(k, v, slots, *caches)
            out, context = torch.empty_like(q), (q, *caches, pages, lengths)
            if max(counts) > 1:
                ops.paged_attention_prefill_infinilm(*context, starts, None, attention.scaling, out)
            else:
                ops.paged_attention_infinilm(*context, None, attention.scaling, out)
            x = ops.add(x, linear(out.flatten(1), attention.o_proj))
            h = norm(x, layer.post_attention_layernorm)
            h = ops.silu_and_mul_infinilm(
                ops.cat([linear(h, mlp.gate_proj), linear(h, mlp.up_proj)], 1)
            )
            x = ops.add(x, linear(h, mlp.down_proj))
        logits = linear(norm(x[starts[1:] - 1], self.model.model.norm), self.model.lm_head)
        return [[int(ops.random_sample_infinilm(row, 0.5, 1.0, 1, 1.0))] for row in logits]


def linear(x, module):
    return ops.linear(x, module.weight, module.bias)


def norm(x, module):
    return ops.rms_norm(x, module.weight, module.variance_epsilon)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_it_gives_transformers_tokens(device, untuned):
    model = small_model("llama", device)
    prompts = [torch.randint(3, 200, (length,)).tolist() for length in (9, 3, 13)]
    decoder = Decoder(model, len(prompts))
    decoder.step([prompt[:2] for prompt in prompts])  # So that the rest follows cached keys.
    steps = [decoder.step([prompt[2:] for prompt in prompts])]
    while len(steps) < NEW_TOKENS:
        steps.append(decoder.step(steps[-1]))
    for number, prompt in enumerate(prompts):
        ids = torch.tensor([prompt], device=device)
        wanted = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :]
        assert [step[number][0] for step in steps] == wanted.tolist()
        assert len(wanted.unique()) > 3
