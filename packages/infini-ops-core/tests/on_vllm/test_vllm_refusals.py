"""What cannot be served is refused by name."""

import json
import re

import pytest
import transformers
from safetensors.torch import load_file, save_file
from vllm_checkpoints import save, save_quantized
from vllm_engines import engine

import infini.ops as ops
from infini.ops import InfiniOpsError


def assert_refused(folder, text, **options):
    # pydantic wraps what is raised while a config is built.
    with (
        pytest.raises((InfiniOpsError, ValueError), match=re.escape(text)),
        engine(folder, **options),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"enable_lora": True}, "LoRA is not supported with `INFINI_OPS_VLLM=1`"),
        ({"compilation_config": 3}, "A compilation `mode` but 0"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "Speculative"),
        ({"cpu_offload_gb": 1}, "Offloading weights"),
        ({"attention_backend": "TRITON_ATTN"}, "`--attention-backend TRITON_ATTN`"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "`--kv-cache-dtype int8_per_token_head`"),
        ({"quantization": "torchao"}, "The quantisation `torchao`"),
        ({"quantization": "fp8", "load_format": "dummy"}, "`--load-format` is `dummy`"),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_an_option(tmp_path, options, text):
    save(tmp_path, "llama")
    assert_refused(tmp_path, text, **options)


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_next", "Qwen3NextForCausalLM"), ("mamba", "MambaForCausalLM")]
)
def test_a_recurrent_model(tmp_path, family, name):
    transformers.AutoConfig.for_model(family, architectures=[name]).save_pretrained(tmp_path)
    assert_refused(tmp_path, f"`{name}`, with its recurrent layers,")


def test_sparse_attention(tmp_path):
    save(tmp_path, "deepseek_v3", index_topk=16, index_n_heads=2, index_head_dim=128)
    assert_refused(tmp_path, "with its sparse attention")


@pytest.mark.exhaustive
def test_experts_that_weigh_their_inputs(tmp_path):
    save(tmp_path, "llama4_text", num_local_experts=2, intermediate_size_mlp=128)
    assert_refused(tmp_path, "as Llama 4 does", load_format="dummy")


def test_experts_in_our_own_layout(tmp_path):
    model = save(tmp_path / "plain", "qwen3_moe")
    ops.accelerate(model, quantize="int4")
    model.save_pretrained(tmp_path / "ours")
    assert_refused(tmp_path / "ours", "`model.layers.0.mlp.experts`, experts in the layout")


def test_loading_quantized_weights_again(tmp_path):
    save_quantized(tmp_path, "llama", "int4")
    with engine(tmp_path) as llm, pytest.raises(InfiniOpsError, match="Loading the quantised"):
        llm.collective_rpc("reload_weights")


def test_an_encoder(tmp_path):
    sizes = {"num_hidden_layers": 1, "vocab_size": 200}
    transformers.BertConfig(architectures=["BertModel"], **sizes).save_pretrained(tmp_path)
    assert_refused(tmp_path, "ENCODER_ONLY", max_num_batched_tokens=128, load_format="dummy")


def test_a_checkpoint_that_lacks_a_scale(tmp_path):
    save_quantized(tmp_path, "llama", "fp8")
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.self_attn.k_proj"
    del tensors[f"{name}.weight_scale_inv"]
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    assert_refused(tmp_path, f"`{name}.weight_scale_inv` is missing")


def test_a_checkpoint_of_three_bits(tmp_path):
    save_quantized(tmp_path, "llama", "int4")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["bits"] = 3
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(tmp_path, "`bits` is 3")
