"""Builds any of transformers' model types small, by shrinking the sizes that its config has."""

import copy
import warnings

import torch

from support.models import transformers

_MOST_PARAMETERS = 20e6
_SIZES = {
    64: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim"
    " lru_width input_embedding_size output_embedding_size embedding_dim hidden_dim",
    96: "intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim d_inner"
    " ffn_hidden_size intermediate_size_mlp shared_intermediate_size dense_intermediate_size",
    48: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"
    " moe_shared_expert_intermediate_size expert_intermediate_size",
    32: "kv_lora_rank q_lora_rank o_lora_rank",
    16: "head_dim d_kv d_head v_head_dim kv_channels attention_head_dim global_head_dim"
    " linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input index_head_dim"
    " swa_head_dim qk_head_dim mamba_d_state state_size mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts"
    " n_routed_experts moe_num_experts",
    6: "sliding_window attention_window_size window_size attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads linear_num_value_heads num_decoder_attention_heads"
    " num_encoder_attention_heads swa_num_attention_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace",
    200: "vocab_size vocab_size_per_layer_input",
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
_DEPTHS += " num_decoder_layers"
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


_IF_UNSET = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_IF_UNSET |= {"n_routed_experts": 8, "n_shared_experts": 1}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128}
_BY_TYPE = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA,
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "reformer": {"axial_pos_embds": False},
    "rwkv": {"attention_hidden_size": 64},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(settings, depth, ignored=()):
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(_DEPTHS.split(), depth) | _TOKENS
    layers = next((settings[name] for name in _DEPTHS.split() if name in settings), None)
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            small[name] = _shrunk(value, depth, ignored)
        elif name in ignored:
            small[name] = value
        elif name in sizes and type(value) is int:
            small[name] = sizes[name]
        elif name.endswith("num_key_value_heads") and type(value) is int:
            small[name] = 4 if value == settings.get("num_attention_heads") else 2
        elif isinstance(value, list) and len(value) == layers and len(value) > depth:
            # One of each kind of layer, in the order that they first come.
            kinds = [item for i, item in enumerate(value) if item not in value[:i]]
            small[name] = (kinds * depth)[:depth]
        else:
            small[name] = value
    for name, size in _IF_UNSET.items():
        small |= {name: size} if settings.get(name, 0) is None else {}
    if "qk_rope_head_dim" in small and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    small.pop("per_layer_config", None)
    if "is_decoder" in settings and not settings.get("is_encoder_decoder"):
        small["is_decoder"] = True
    return small | _BY_TYPE.get(settings.get("model_type"), {})


def _candidates(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = kind().to_dict()
    settings |= {"decoder_start_token_id": 1} if settings.get("is_encoder_decoder") else {}
    for depth in (2, 4):
        for ignored in ((), ("head_dim", "qk_head_dim")):
            small = _shrunk(settings, depth, ignored)
            yield lambda small=small: kind.from_dict(copy.deepcopy(small))


def build(model_type, automatic, trial):
    """With the result of `trial(model)`. `None` if transformers itself fails on each attempt."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            candidates = list(_candidates(model_type))
        except Exception:
            return None
        for config in candidates:
            try:
                with torch.device("meta"):
                    if automatic.from_config(config()).num_parameters() > _MOST_PARAMETERS:
                        continue
                model = automatic.from_config(config(), dtype=torch.float32).eval()
                for parameter in model.parameters():  # No bias is 0, and no norm's weight is 1.
                    parameter.data += 0.05 * torch.randn_like(parameter)
                return model, trial(model)
            except Exception:
                continue
    return None
