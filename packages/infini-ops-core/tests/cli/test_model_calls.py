"""`tune --model` and `bench --model` take their calls from transformers' own model."""

import json
import random

import pytest
import torch
from typer.testing import CliRunner

import infini.ops as ops
from infini.ops._bench.model import read_model
from infini.ops._cli import app
from infini.ops.tuning import _manager
from support import DEVICES
from support.every_model import build
from support.models import PROMPTS, transformers

MOST = 16


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def saved(folder, family, automatic="AutoModelForCausalLM"):
    model, _ = build(family, getattr(transformers, automatic), lambda model: None)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "family", ["qwen3", "mixtral", "falcon", "deepseek_v3", "qwen3_5_text", "bert"]
)
@torch.no_grad()
def test_a_frozen_model_then_has_no_misses(tmp_path, monkeypatch, device, family):
    # It would compile for minutes.
    monkeypatch.setattr("infini.ops.plugin.triton._implementation.why_unusable", lambda: "off")
    model = saved(tmp_path, family, "AutoModel" if family == "bert" else "AutoModelForCausalLM")
    result = cli("tune", "--model", tmp_path, "--max-tokens", MOST, "--device", device)
    assert result.exit_code == 0, result.output
    ops.accelerate(model.to(device))
    rng, misses = random.Random(0), set(_manager.misses)
    with ops.tuning.mode("frozen"):
        for count in (3,) * 12 + (300,) * (family == "qwen3"):
            batch = rng.randint(1, 5)
            prompts = PROMPTS.repeat(3, 2)[:batch, : rng.randint(1, MOST // batch)].to(device)
            mask = torch.ones_like(prompts)
            mask[0, : rng.choice([0, prompts.shape[1] // 2])] = 0
            if family == "bert":
                model(prompts, attention_mask=mask)
            else:
                options = {"min_new_tokens": count, "max_new_tokens": count}
                model.generate(prompts, attention_mask=mask, **options)
    assert [key[1:] for key in _manager.misses - misses] == []


def test_bench_times_the_models_own_calls(tmp_path):
    saved(tmp_path, "deepseek_v3")
    result = cli("bench", "--model", tmp_path, "--device", "cpu", "--json")
    assert result.exit_code == 0, result.output
    labels = [case["run_id"] for case in json.loads(result.stdout)]
    assert "fused_experts fp32 16x64 8x96x64 8x64x48 16x2 16x2" in labels
    assert "rms_norm fp32 1x16x32 32" in labels


@pytest.mark.parametrize(
    ("family", "field"),
    [
        ("mixtral", "num_local_experts"),
        ("deepseek_v3", "n_routed_experts"),
        ("bert", "type_vocab_size"),
        ("falcon", "num_kv_heads"),
        ("gpt2", "model_type"),
    ],
)
def test_without_transformers_the_field_that_stops_it_is_named(
    tmp_path, monkeypatch, family, field
):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=f"`{field}` is .* install a transformers"):
        read_model(tmp_path)


def test_a_null_dtype_of_the_text_is_the_models(tmp_path):
    text = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "torch_dtype": None}
    config = {"model_type": "llava", "torch_dtype": "bfloat16", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = read_model(tmp_path)
    assert (source.dtype, source.dense.dtype) == (torch.bfloat16, torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**6}, "`num_hidden_layers` is over the limit of 1,024"),
        ({"hidden_act": "none"}, "the model could not be run"),
    ],
)
def test_a_model_that_cannot_be_built_gets_a_message(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral"} | changes))
    result = cli("tune", "--model", tmp_path, "--device", "cpu")
    assert (result.exit_code, message in " ".join(result.output.split())) == (2, True)
