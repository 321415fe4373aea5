"""A transformer's sizes, from its Hugging Face `config.json`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from infini.ops._errors import ArgumentValueError
from infini.ops._text import read_text

_MAX_BYTES = 64 << 20
_MAX_VALUES = 4_000_000
_MAX_SIZE = 1 << 24
_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.float32: ("float32", "fp32", "float"),
        torch.float16: ("float16", "fp16", "half"),
        torch.bfloat16: ("bfloat16", "bf16"),
    }.items()
    for name in names
}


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


def read_model(path: Path) -> Model:
    path = path / "config.json" if path.is_dir() else path
    try:
        return _parse(json.loads(read_text(path, _MAX_BYTES, _MAX_VALUES)))
    except ArgumentValueError as error:
        raise ArgumentValueError(f"cannot read {path}: {error}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ArgumentValueError(f"{path} is not valid JSON: {error}") from None
    except ValueError as error:
        raise ArgumentValueError(f"{path}: {error}") from None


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


def _parse(config: Any) -> Model:
    if not isinstance(config, dict):
        raise ValueError("expected a JSON object, as in a Hugging Face `config.json`")
    if isinstance(config.get("text_config"), dict):  # A multimodal model.
        config = config | config["text_config"]
    hidden = _size(config, "hidden_size", "n_embd", "d_model", "dim")
    heads = _size(config, "num_attention_heads", "n_head", "num_heads", "n_heads")
    if hidden is None or heads is None:
        missing = "hidden_size" if hidden is None else "num_attention_heads"
        raise ValueError(f"`{missing}` is missing; is this a transformer's `config.json`?")
    head = _size(config, "head_dim", "d_kv") or max(hidden // heads, 1)
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    dtype_name = str(dtype).strip().lower().removeprefix("torch.")
    if dtype_name not in _DTYPES:
        raise ValueError(f"`torch_dtype` must be float32, float16 or bfloat16, not {dtype!r}")
    intermediate = _size(config, "intermediate_size", "n_inner", "d_ff", "ffn_dim", "hidden_dim")
    return Model(
        hidden,
        intermediate or 4 * hidden,
        heads * head,
        (_size(config, "num_key_value_heads") or heads) * head,
        head,
        _size(config, "vocab_size"),
        _DTYPES[dtype_name],
        # Qwen2 has this bias without a setting for it.
        qkv_bias=_flag(config, "attention_bias") or config.get("model_type") == "qwen2",
        output_bias=_flag(config, "attention_bias"),
        mlp_bias=_flag(config, "mlp_bias"),
    )
