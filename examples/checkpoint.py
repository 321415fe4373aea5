"""Reads a Hugging Face checkpoint for `generate.py`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_TYPES = (None, "default", "llama3")


class Weights:
    """Tensors by name and shape: those of the folder, or with none, random ones."""

    def __init__(self, folder: Path | None, device: str, dtype: torch.dtype) -> None:
        self._device, self._dtype, self._files = device, dtype, None
        if folder:
            from safetensors import safe_open

            files = [safe_open(path, "pt") for path in sorted(folder.glob("model*.safetensors"))]
            self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __call__(self, name: str, *shape: int) -> Tensor:
        if self._files is None:
            values = torch.empty(shape, device=self._device, dtype=self._dtype)
            return values.normal_(name.endswith("norm.weight"), 0.02)
        if name not in self._files or (values := self._files[name].get_tensor(name)).shape != shape:
            raise ValueError(f"the checkpoint's safetensors have no `{name}` of shape {shape}")
        return values.to(self._device, self._dtype, copy=True)


class Layer:
    def __init__(self, model: Checkpoint, read: Weights, index: int) -> None:
        config, prefix, size = model.config, f"model.layers.{index}.", model.head_size
        width, inner = config["hidden_size"], config["intermediate_size"]

        def linears(pattern: str, inputs: int, has_bias: Any, **rows: int) -> list[Any]:
            """Their weights, then their biases."""
            names = {prefix + pattern.format(name): count for name, count in rows.items()}
            weights = [read(f"{name}.weight", n, inputs) for name, n in names.items()]
            return weights + [
                read(f"{name}.bias", n) if has_bias else None for name, n in names.items()
            ]

        attention, mlp, kind = "self_attn.{}_proj", "mlp.{}_proj", config["model_type"]
        queries, keys = model.heads * size, model.kv_heads * size
        bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
        self.qkv = linears(attention, width, bias or kind == "qwen2", q=queries, k=keys, v=keys)
        self.output = linears(attention, queries, bias, o=width)
        self.gate_up = linears(mlp, width, mlp_bias, gate=inner, up=inner)
        self.down = linears(mlp, inner, mlp_bias, down=width)
        self.attention_norm = read(prefix + "input_layernorm.weight", width)
        self.mlp_norm = read(prefix + "post_attention_layernorm.weight", width)
        self.q_norm, self.k_norm = (
            read(f"{prefix}self_attn.{x}_norm.weight", size) if kind == "qwen3" else None
            for x in "qk"
        )
        if kinds := config.get("layer_types"):
            slides = kinds[index] == "sliding_attention"
        else:
            slides = config.get("use_sliding_window") and index >= config["max_window_layers"]
        span = config.get("sliding_window") if slides or kind == "mistral" else None
        self.window = (span - 1, 0) if span else (-1, -1)


class Checkpoint:
    def __init__(self, config: dict[str, Any], read: Weights, tokenizer: Any = None) -> None:
        self.config, self._tokenizer = config, tokenizer
        self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        for name, value, choices in (
            ("model_type", config.get("model_type"), MODEL_TYPES),
            ("hidden_act", config.get("hidden_act", "silu"), ("silu",)),
            ("rope_type", self._rope.get("rope_type", self._rope.get("type")), ROPE_TYPES),
            ("quantization_config", config.get("quantization_config"), (None,)),
        ):
            if value not in choices:
                raise ValueError(f"the config's `{name}` must be in {choices}, not {value!r}")
        width, vocabulary = config["hidden_size"], config["vocab_size"]
        self.heads, self.eps = config["num_attention_heads"], config.get("rms_norm_eps", 1e-6)
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_size = config.get("head_dim") or width // self.heads
        stop = config.get("eos_token_id")
        self.stop: list[Any] = stop if isinstance(stop, list) else [stop]
        self.layers = [Layer(self, read, i) for i in range(config["num_hidden_layers"])]
        self.norm = read("model.norm.weight", width)
        self.head = self.embedding = read("model.embed_tokens.weight", vocabulary, width)
        if not config.get("tie_word_embeddings"):
            self.head = read("lm_head.weight", vocabulary, width)

    def angles(self, count: int) -> Tensor:
        """For each of that many positions, its cosines and its sines."""
        rope = self._rope
        base = rope.get("rope_theta") or self.config.get("rope_theta", 10000)
        rates = base ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        if "low_freq_factor" in rope:  # Llama 3.1 slows the waves that turn few times.
            turns = rates * rope["original_max_position_embeddings"] / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            rates = (rates / rope["factor"]).lerp(rates, ((turns - low) / (high - low)).clamp(0, 1))
        angles = torch.arange(count)[:, None] * rates.repeat(2)
        return torch.cat([angles.cos(), angles.sin()], 1).to(self.head)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids if self._tokenizer else [*map(int, text.split())]

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens) if self._tokenizer else " ".join(map(str, tokens))


def load(name: str, device: str, dtype: torch.dtype) -> Checkpoint:
    """A name on the hub, a folder, or a `config.json` for random weights."""
    path, tokenizer = Path(name), None
    if not path.exists() and path.suffix != ".json":
        from huggingface_hub import snapshot_download

        path = Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    folder = path if path.is_dir() else None
    config = json.loads((path / "config.json" if folder else path).read_bytes())
    if not isinstance(config, dict):
        raise ValueError(f"{name} is not a model's config")
    if (settings := path / "generation_config.json").exists():
        stop = json.loads(settings.read_bytes()).get("eos_token_id")
        config |= {} if stop is None else {"eos_token_id": stop}
    if (vocabulary := path / "tokenizer.json").exists():
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(vocabulary))
    try:
        return Checkpoint(config, Weights(folder, device, dtype), tokenizer)
    except KeyError as error:
        raise ValueError(f"the config of {name} lacks {error}") from None
