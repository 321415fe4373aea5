"""A transformer's sizes, from its Hugging Face `config.json`."""

from __future__ import annotations

import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from infini.ops._errors import ArgumentValueError, describe
from infini.ops._text import read_text

_MAX_BYTES = 64 << 20
_MAX_VALUES = 4_000_000
_MAX_SIZE = 1 << 24
_MAX_LAYERS = 1024
_SIZE_NAMES = r"(size|dim|heads?|layers?|experts|embd|d_model)$"
_DENSE_TYPES = (
    *(None, "llama", "mistral", "ministral", "qwen2", "qwen3", "phi3", "smollm3", "granite"),
    *("olmo2", "internlm2", "internlm3", "minicpm"),
)
_NOT_DENSE = (
    *("num_local_experts", "num_experts", "n_routed_experts", "kv_lora_rank", "num_kv_heads"),
    *("is_encoder_decoder", "type_vocab_size", "linear_num_value_heads", "state_size"),
)
_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.float32: ("float32", "fp32", "float"),
        torch.float16: ("float16", "fp16", "half"),
        torch.bfloat16: ("bfloat16", "bf16"),
    }.items()
    for name in names
}
_BUILT_IN_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
_SMALL = "SmolLM2-135M", (576, 1536, 30, 9, 3, 49152)
_LARGER = "Llama-3.2-1B", (2048, 8192, 16, 32, 8, 128256)


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    query_width: int
    key_width: int
    head: int
    vocabulary: int | None
    dtype: torch.dtype
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False


@dataclass(frozen=True)
class Source:
    """What `--model` names. At least one of the last two holds."""

    name: str
    config: dict[str, Any]
    dtype: torch.dtype
    dense: Model | None  # If it is a decoder like Llama.
    is_buildable: bool  # By the transformers that is installed.


def _config_path(given: Path) -> Path:
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", given.as_posix())
    if given.exists() or given.suffix == ".json" or not is_hub_name:
        return given / "config.json" if given.is_dir() else given
    try:
        hub = importlib.import_module("huggingface_hub")
        return Path(hub.hf_hub_download(given.as_posix(), "config.json"))
    except Exception as error:
        reason = describe(error).splitlines()[0]
        raise ArgumentValueError(
            f"cannot read {given}: it is no file or folder, and the hub gave {reason}"
        ) from None


def read_dtype(name: object, field: str) -> torch.dtype:
    word = str(name).strip().lower().removeprefix("torch.")
    if word not in _DTYPES:
        raise ArgumentValueError(f"`{field}` must be float32, float16 or bfloat16, not {name!r}")
    return _DTYPES[word]


def built_in_model(device: torch.device, dtype: torch.dtype | None) -> Source:
    """A Llama that is quick to make on that device."""
    is_cpu = device.type == "cpu"
    name, sizes = _SMALL if is_cpu else _LARGER
    config = {"model_type": "llama", **dict(zip(_BUILT_IN_FIELDS, sizes, strict=True))}
    dtype = dtype or (torch.float32 if is_cpu else torch.bfloat16)
    return _source(f"{name}'s shape", config, dtype)


def read_model(given: Path, dtype: torch.dtype | None = None) -> Source:
    """From a config, its folder, or a name on the hub. `dtype` replaces its own."""
    path = _config_path(given)
    try:
        return _source(str(given), json.loads(read_text(path, _MAX_BYTES, _MAX_VALUES)), dtype)
    except ArgumentValueError as error:
        raise ArgumentValueError(f"cannot read {path}: {error}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ArgumentValueError(f"{path} is not valid JSON: {error}") from None
    except ValueError as error:
        raise ArgumentValueError(f"{path}: {error}") from None


def _is_buildable(config: dict[str, Any]) -> bool:
    if "model_type" not in config or importlib.util.find_spec("transformers") is None:
        return False
    from infini.ops._integrations.transformers.dry_run import can_build

    return can_build(config)


def _source(name: str, whole: Any, dtype: torch.dtype | None) -> Source:
    if not isinstance(whole, dict):
        raise ValueError("expected a JSON object, as in a Hugging Face `config.json`")
    config = dict(whole)
    if isinstance(text := whole.get("text_config"), dict):  # A multimodal model.
        config |= {key: value for key, value in text.items() if value is not None}
    own = config.get("dtype") or config.get("torch_dtype") or "float32"
    dtype = dtype or read_dtype(own, "torch_dtype")
    field, is_buildable = _why_not_dense(config), _is_buildable(whole)
    # transformers has defaults for what a multimodal config leaves out.
    is_whole = not is_buildable or {"hidden_size", "num_attention_heads"} <= config.keys()
    dense = _dense(config, dtype) if is_whole and not field else None
    if is_buildable:
        whole = _as_transformers_takes(whole)
    elif field:
        raise ValueError(
            f"`{field}` is {config[field]!r:.60}, so it is no dense decoder like Llama; install "
            "a transformers that has this model, or record a workload"
        )
    return Source(name, whole, dtype, dense, is_buildable)


def _as_transformers_takes(config: dict[str, Any]) -> dict[str, Any]:
    """With sizes as numbers, and within the limits: building it would not stop at them."""
    taken = {}
    for name, value in config.items():
        if isinstance(value, dict) and name.endswith("_config"):
            value = _as_transformers_takes(value)
        elif re.search(_SIZE_NAMES, name) and re.fullmatch(r"\s*[1-9]\d*(\.0)?\s*", str(value)):
            value = _size(config, name)
            if "layer" in name and "size" not in name and (value or 0) > _MAX_LAYERS:
                raise ValueError(f"`{name}` is over the limit of {_MAX_LAYERS:,}")
        if name not in ("dtype", "torch_dtype", "quantization_config"):
            taken[name] = value
    return taken


def _why_not_dense(config: dict[str, Any]) -> str | None:
    """The field that says so."""
    for name in _NOT_DENSE:
        if str(config.get(name)).strip().lower() not in ("none", "false", "0"):
            return name
    return "model_type" if config.get("model_type") not in _DENSE_TYPES else None


def _size(config: dict[str, Any], *names: str) -> int | None:
    for name in names:
        value = config.get(name)
        if value is None:
            continue
        digits = str(value).strip().removesuffix(".0")
        if not digits.isdecimal() or int(digits) == 0:
            raise ValueError(f"`{name}` must be a positive whole number, not {value!r:.60}")
        if int(digits) > _MAX_SIZE:
            raise ValueError(f"`{name}` is over the limit of {_MAX_SIZE:,}")
        return int(digits)
    return None


def _flag(config: dict[str, Any], name: str) -> bool:
    return str(config.get(name)).strip().lower() in ("true", "1")


def _dense(config: dict[str, Any], dtype: torch.dtype) -> Model:
    hidden = _size(config, "hidden_size", "n_embd", "d_model", "dim")
    heads = _size(config, "num_attention_heads", "n_head", "num_heads", "n_heads")
    if hidden is None or heads is None:
        missing = "hidden_size" if hidden is None else "num_attention_heads"
        raise ValueError(f"`{missing}` is missing; is this a transformer's `config.json`?")
    head = _size(config, "head_dim", "d_kv") or max(hidden // heads, 1)
    intermediate = _size(config, "intermediate_size", "n_inner", "d_ff", "ffn_dim", "hidden_dim")
    return Model(
        hidden,
        intermediate or 4 * hidden,
        heads * head,
        (_size(config, "num_key_value_heads") or heads) * head,
        head,
        _size(config, "vocab_size"),
        dtype,
        # Qwen2 has this bias without a setting for it.
        qkv_bias=_flag(config, "attention_bias") or config.get("model_type") == "qwen2",
        output_bias=_flag(config, "attention_bias"),
        mlp_bias=_flag(config, "mlp_bias"),
    )
