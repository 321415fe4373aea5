"""Small transformers models with random weights."""

import pytest
import torch

import infini.ops as ops

transformers = pytest.importorskip("transformers")

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
}

PROMPTS = torch.randint(3, 200, (2, 9), generator=torch.Generator().manual_seed(0))


def small_model(family, device="cpu", dtype=torch.float32, **settings):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 200}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, **sizes | tokens | FAMILIES.get(family, {}) | settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():  # No bias is 0, and no norm's weight is 1.
        parameter.data.normal_(name.endswith("norm.weight"), 0.1)
    return model.to(device)


def generated(model, prompts=PROMPTS, padding=4, count=5, **options):
    """The first prompt has that much padding."""
    mask = torch.ones_like(prompts, device=model.device)
    mask[0, :padding] = 0
    options = {
        "attention_mask": mask,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    return model.generate(prompts.to(model.device), max_new_tokens=count, **options)


def operators_in(work):
    with ops.profile() as profile:
        work()
    return {name.removeprefix("infini::") for name in profile.counts if "::" in name}


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
