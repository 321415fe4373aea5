"""What a whole model gains: transformers' `generate`, before and after `accelerate`."""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

import torch

from infini.ops._bench.model import Source
from infini.ops._bench.timing import time_in_turn
from infini.ops._errors import ArgumentValueError, ExecutionError
from infini.ops._registry.platform import Platform
from infini.ops.tuning._signature import dtype_name

_PROMPT, _NEW_TOKENS, _ROUNDS = 16, 32, 3
# Random weights make near ties, which rounding may break either way. So a token is right if
# transformers' logit for it is within this share of the way from the highest down to the mean.
_SLACK = 0.1


class Gain(NamedTuple):
    model: str
    eager_seconds: float
    seconds: float

    def __str__(self) -> str:
        eager, ours = (_NEW_TOKENS / seconds for seconds in (self.eager_seconds, self.seconds))
        return (
            f"{self.model} generates {eager:.1f} tokens/s in transformers, and {ours:.1f} after "
            f"`ops.accelerate(model)`: {ours / eager:.2f} x as fast."
        )


def _random_model(source: Source, platform: Platform) -> Any:
    import transformers

    config = transformers.CONFIG_MAPPING[source.config["model_type"]].from_dict(source.config)
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        size = sum(p.nbytes for p in build(config, dtype=source.dtype).parameters())
    if not platform.runtime.has_memory(platform.device, 3 * size):
        raise ArgumentValueError(f"two copies of {size / 2**30:.1f} GiB leave too little memory")
    with torch.device(platform.device):
        return build(config, dtype=source.dtype).eval()


def _require_right(eager: Any, tokens: torch.Tensor) -> None:
    logits = eager(tokens).logits[0, _PROMPT - 1 : -1].float()
    best, chosen = logits.amax(1), logits.gather(1, tokens[0, _PROMPT:, None])[:, 0]
    if not (best - chosen <= _SLACK * (best - logits.mean(1))).all():
        raise ExecutionError("after `accelerate` it picks other tokens; please report that")


@torch.no_grad()
def gain_of(source: Source, platform: Platform) -> Gain:
    """For one sequence, decoded greedily, with random weights."""
    from infini.ops._integrations.accelerate import accelerate

    torch.manual_seed(0)
    eager = _random_model(source, platform)
    accelerate(ours := copy.deepcopy(eager))
    vocabulary = eager.get_input_embeddings().num_embeddings
    prompt = torch.randint(vocabulary, (1, _PROMPT), device=platform.device)
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    runs = [
        functools.partial(model.generate, prompt, max_new_tokens=_NEW_TOKENS, **options)
        for model in (eager, ours)
    ]
    _require_right(eager, runs[1]())
    before, after = time_in_turn(platform, runs, iterations=_ROUNDS)
    return Gain(f"{source.name} in {dtype_name(source.dtype)}", before.seconds, after.seconds)
