"""Published models' shapes, for random weights."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "intermediate_size", "vocab_size"),
)
_TIED = {"tie_word_embeddings": True}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama-3.1-8B": ("llama", (32, 4096, 32, 8, 128, 14336, 128256), {}),
    "Qwen3-0.6B": ("qwen3", (28, 1024, 16, 8, 128, 3072, 151936), _TIED),
    "Gemma-3-12B": (
        "gemma3_text",
        (48, 3840, 16, 8, 256, 15360, 262208),
        _TIED | {"sliding_window": 1024},
    ),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (48, 2048, 32, 4, 128, 6144, 151936),
        {
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
        },
    ),
    "DeepSeek-V2-Lite": (
        "deepseek_v2",
        (27, 2048, 16, 16, 64, 10944, 102400),
        {
            "q_lora_rank": None,
            "n_routed_experts": 64,
            "n_shared_experts": 2,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1408,
            "first_k_dense_replace": 1,
        },
    ),
    "gpt-oss-20b": ("gpt_oss", (24, 2880, 64, 8, 64, 2880, 201088), {"num_local_experts": 32}),
    "Qwen3.5-9B": ("qwen3_5_text", (32, 4096, 16, 4, 256, 12288, 248320), {}),
}


def config_of(name: str) -> Any:
    kind, sizes, settings = SHAPES[name]
    tokens = {"pad_token_id": 0, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(
        kind, **dict(zip(_SIZES, sizes, strict=True)), **settings, **tokens
    )


def random_model(name: str, device: str) -> Any:
    config = config_of(name)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_weights(folder: str, device: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """By transformers' names, one at a time, and the same in any process."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    generator = torch.Generator(device)
    for name, like in state.items():
        weight = torch.ones(like.shape, dtype=torch.bfloat16, device=device)
        if like.dim() > 1:
            weight.normal_(0, 0.02, generator=generator.manual_seed(zlib.crc32(name.encode())))
        yield name, weight
