"""Small checkpoints with random weights."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.models import small_model

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_LATENT |= _ROUTED | {"num_key_value_heads": 4, "n_routed_experts": 8, "first_k_dense_replace": 1}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "mscale": 0.7,
    "mscale_all_dim": 0.7,
}
_YARN |= {"original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0}
FAMILIES = {
    "qwen3_moe": _ROUTED | {"num_experts": 8, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    "deepseek_v2_grouped": _LATENT
    | {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy", "q_lora_rank": 64},
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 64, "n_group": 4, "topk_group": 2, "rope_parameters": _YARN}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"head_dim": 32, "original_max_position_embeddings": 256},
    "gpt2": {"head_dim": 32, "num_key_value_heads": 4},
    "mpt": {"head_dim": 32, "num_key_value_heads": 4, "attn_config": {"alibi": True}},
}


def save(folder, family, seed=0, **settings):
    """Its weights are exact in bf16."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 256}
    model = small_model(
        family.removesuffix("_grouped"), **sizes | FAMILIES.get(family, {}) | settings
    )
    model.set_attn_implementation("eager")  # The only one that caps scores.
    for name, tensor in model.state_dict().items():
        if name.endswith("correction_bias"):
            tensor.normal_(0, 0.1)
        tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder)
    return model


def _words(fields):
    """Nibbles along the first dimension, low first."""
    shifted = fields.unflatten(0, (-1, 8)).long() << 4 * torch.arange(8)[:, None]
    return shifted.sum(1).to(torch.int32)


def _gptq(width, depth):
    codes, zeros = torch.randint(16, (depth, width)), torch.randint(6, 11, (depth // 32, width))
    scales = ((1 + torch.rand(zeros.shape)) / 64).half()
    groups = torch.arange(depth, dtype=torch.int32) // 32
    stored = {"qweight": _words(codes), "qzeros": _words(zeros.T - 1).T, "scales": scales}
    return stored | {"g_idx": groups}, ((codes - zeros[groups]) * scales.float()[groups]).T


def _fp8(width, depth):
    codes = torch.randn(width, depth).to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(-(-width // 128), -(-depth // 128))) / 16
    spread = scales[torch.arange(width)[:, None] // 128, torch.arange(depth) // 128]
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


_FORMATS = {
    "int4": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}),
    "fp8": (_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
}


def save_quantized(folder, family, format, left=(), extra=()):
    """Returns transformers' model of the same values. Names that end in `left` stay plain."""
    model, (make, settings) = save(folder, family), _FORMATS[format]
    path, stored = folder / "model.safetensors", dict(extra)
    plain = load_file(path)
    for key, tensor in list(plain.items()):
        name = key.removesuffix(".weight")
        if "_proj" in key and key.endswith(".weight") and not name.endswith(left):
            tensors, plain[key] = make(*tensor.shape)
            stored |= {f"{name}.{part}": each for part, each in tensors.items()}
        else:
            stored[key] = tensor.clone()
    path.unlink()  # Tensors that were read may still be mapped from it.
    save_file({key: tensor.contiguous() for key, tensor in plain.items()}, path)
    model = type(model).from_pretrained(folder, attn_implementation="eager")
    path.unlink()
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return model
