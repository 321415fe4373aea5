"""Small models give transformers' logits, with chunked prefill and a cached prefix."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import vllm
from safetensors.torch import load_file
from vllm_checkpoints import save, save_quantized
from vllm_engines import (
    DEVICE,
    DTYPE,
    all_tuned,
    assert_matches,
    engine,
    errors,
    generate,
    logits_in,
    logits_of,
    served,
)

import infini.ops as ops

exhaustive = pytest.mark.exhaustive
needs_mpt = pytest.mark.skipif(vllm.__version_tuple__ > (0, 29), reason="vLLM dropped it")
ATTENTION = {"reshape_and_cache_flash", "flash_attn_varlen_func", "flash_attn_with_kvcache"}
LATENT = {"concat_and_cache_mla", "flash_attn_with_kvcache", "merge_attn_states", "bmm"}
DENSE = ATTENTION | {"linear", "rms_norm", "rotary_embedding", "embedding", "argmax"}


@pytest.mark.parametrize(
    ("family", "operators"),
    [
        ("qwen3_moe", DENSE | {"topk_softmax", "fused_experts"}),
        ("deepseek_v3", LATENT | {"grouped_topk", "fused_experts", "rotary_embedding"}),
        ("gpt_oss", DENSE | {"topk_softmax", "fused_experts"}),
        pytest.param("llama", DENSE | {"add_rms_norm"}, marks=exhaustive),
        pytest.param("mistral", DENSE, marks=exhaustive),
        pytest.param("qwen3", DENSE, marks=exhaustive),
        pytest.param("phi3", DENSE, marks=exhaustive),
        pytest.param("gemma2", DENSE, marks=exhaustive),
        pytest.param("gemma3_text", DENSE, marks=exhaustive),
        pytest.param("mixtral", DENSE | {"fused_experts"}, marks=exhaustive),
        pytest.param("deepseek_v2", LATENT | {"topk_softmax"}, marks=exhaustive),
        pytest.param("deepseek_v2_grouped", LATENT | {"fused_experts"}, marks=exhaustive),
        pytest.param("gpt2", ATTENTION | {"layer_norm", "gelu"}, marks=exhaustive),
        pytest.param("mpt", ATTENTION | {"layer_norm"}, marks=[exhaustive, needs_mpt]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_family_matches(tmp_path, family, operators):
    model = save(tmp_path, family)
    with engine(tmp_path) as llm:
        tokens, logits, ran = served(llm)
    assert operators <= ran
    assert_matches(model, tokens, logits)


@pytest.mark.parametrize(
    ("family", "format", "left"),
    [
        ("qwen3_moe", "int4", ()),
        pytest.param("llama", "int4", ("k_proj", "down_proj"), marks=exhaustive),
        pytest.param("phi3", "int4", (), marks=exhaustive),
        pytest.param("deepseek_v3", "fp8", (), marks=exhaustive),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_quantized_checkpoint_matches(tmp_path, family, format, left):
    model = save_quantized(tmp_path, family, format, left)
    with engine(tmp_path) as llm:
        tokens, logits, ran = served(llm)
    assert "dequantized_linear" in ran
    assert ("dequantized_experts" in ran) == (family in ("qwen3_moe", "deepseek_v3"))
    assert_matches(model, tokens, logits)


@exhaustive
def test_weights_are_quantized_as_they_load(tmp_path):
    model = save(tmp_path, "llama")
    for name, weight in model.state_dict().items():
        if name.endswith("proj.weight"):
            weight.copy_(ops.quantize(weight, "fp8").dequantize())
    with engine(tmp_path, quantization="fp8") as llm:
        tokens, logits, ran = served(llm)
    assert "dequantized_linear" in ran
    assert_matches(model, tokens, logits)


@exhaustive
@pytest.mark.skipif(DEVICE == "cpu", reason="a CPU gains nothing by it")
@pytest.mark.parametrize("is_stored", [True, False])
def test_a_long_prompt_is_multiplied_in_fp8(tmp_path, is_stored):
    """Each input is then off by up to 1 part in 16, and a wrong product by all of itself."""
    model = save_quantized(tmp_path, "llama", "fp8") if is_stored else save(tmp_path, "llama")
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 2}
    prompts = torch.randint(3, 200, (2, 128))
    with engine(tmp_path, quantization="fp8", **sizes) as llm, ops.profile() as profile:
        results = generate(llm, prompts.tolist(), max_tokens=1, logprobs=-1)
    assert "infini::w8a8_block_scaled_mm" in profile.counts
    assert errors(logits_in(results), model(prompts).logits[:, -1].detach()).max() < 1 / 4


@exhaustive
def test_a_checkpoint_that_we_saved_matches(tmp_path):
    model = save(tmp_path / "plain", "llama")
    ops.accelerate(model, quantize="int4")
    model.save_pretrained(tmp_path / "ours")
    with engine(tmp_path / "ours") as llm:
        tokens, logits, ran = served(llm)
    assert "dequantized_linear" in ran
    assert_matches(model, tokens, logits)


@exhaustive
def test_many_sequences_are_cut_into_several_calls(tmp_path):
    model, prompts = save(tmp_path, "llama"), torch.randint(3, 200, (260, 3))
    sizes = {"max_num_seqs": 260, "max_num_batched_tokens": 600, "max_model_len": 16}
    with engine(tmp_path, **sizes, kv_cache_memory_bytes=1 << 24) as llm:
        results = generate(llm, prompts.tolist(), max_tokens=3, logprobs=-1)
    tokens = [list(result.outputs[0].token_ids) for result in results]
    assert_matches(model, tokens, logits_in(results), prompts.tolist())


@exhaustive
def test_a_decoder_gives_embeddings(tmp_path):
    model, prompt = save(tmp_path, "llama"), [*range(5, 30)]
    text = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "skip_tokenizer_init": False}
    with engine(tmp_path, runner="pooling", **text) as llm:
        (result,) = llm.embed([{"prompt_token_ids": prompt}], use_tqdm=False)
    expected = model.model(torch.tensor([prompt])).last_hidden_state[:, -1].detach()
    ours = torch.tensor([result.outputs.embedding])
    assert errors(ours, expected / expected.norm()) < (1e-4 if DTYPE is torch.float32 else 0.03)


def test_draws_follow_the_models_distribution(tmp_path):
    model, prompt = save(tmp_path, "llama"), [5, 9, 11]
    best = model(torch.tensor([prompt])).logits[0, -1].detach().topk(4)
    with engine(tmp_path, max_num_seqs=16, max_num_batched_tokens=64) as llm:
        settings = {"temperature": 0.5, "top_k": 4, "max_tokens": 1, "seed": 0}
        with all_tuned():  # Seeds run on from that one.
            (result,), (again,) = (generate(llm, [prompt], n=n, **settings) for n in (400, 20))
        (penalised,) = generate(llm, [prompt], max_tokens=40, repetition_penalty=50.0)
    drawn = [output.token_ids[0] for output in result.outputs]
    assert drawn[:20] == [output.token_ids[0] for output in again.outputs]
    shares = torch.tensor([drawn.count(token) / 400 for token in best.indices.tolist()])
    assert shares.sum() > 0.999
    assert (shares - (best.values / 0.5).softmax(0)).abs().max() < 0.1  # 4 standard deviations.
    assert len({*penalised.outputs[0].token_ids, *prompt}) == 43


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Checkpoints from their makers' own packages, which `ci/test` installs."""
    folder, tests = tmp_path_factory.mktemp("made"), Path(__file__).parents[1]
    main = Path(sys.prefix).parent
    command = [main / "bin/python", "-I", tests / "support/makers.py", folder, main / "makers"]
    subprocess.run(command, check=True)
    return folder


@exhaustive
@pytest.mark.parametrize(
    "case",
    [
        *("gptq", "gptq_act_order", "gptq_8", "awq", "fp8_block", "gpt_oss", "nvfp4", "FP8"),
        *("FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "MXFP4A16"),
        "NVFP4",
    ],
)
def test_each_makers_checkpoint_matches(made, case):
    family = "GptOssForCausalLM" if case == "gpt_oss" else "LlamaForCausalLM"
    with engine(made / case, hf_overrides={"architectures": [family]}) as llm:
        tokens, logits, ran = served(llm)
    assert ran & {"dequantized_linear", "dequantized_experts"}
    config = transformers.AutoConfig.from_pretrained(made / case)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    state = {
        k: v for file in (made / case).glob("*.safetensors") for k, v in load_file(file).items()
    }
    expected = torch.load(made / case / "expected.pt")
    if case == "NVFP4":  # Its maker reads it back in bf16.
        layers = dict(ops.from_pretrained(made / case).named_modules())
        expected = {k: layers[k.removesuffix(".weight")].quantized().dequantize() for k in expected}
    state |= expected
    model.load_state_dict({key: state[key] for key in model.state_dict()})
    assert_matches(model, tokens, logits)


def rounding_cache(*scales):
    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *args, **keywords):
            pairs = zip((keys, values), scales, strict=True)
            rounded = ((t / s).to(torch.float8_e4m3fn).to(t.dtype) * s for t, s in pairs)
            return super().update(*rounded, *args, **keywords)

    return Rounding


def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path):
    """Scales that are no powers of two change how each value is rounded."""
    scales = {"k": 0.3, "v": 0.7}
    extra = {
        f"model.layers.{layer}.self_attn.{name}_proj.{name}_scale": torch.tensor(scale)
        for layer in range(2)
        for name, scale in scales.items()
    }
    model = save_quantized(tmp_path, "llama", "fp8", extra=extra)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        tokens, logits, _ = served(llm)
    right, *wrong = (
        errors(logits, logits_of(model, tokens, cache)).median()
        for cache in (rounding_cache(*scales.values()), rounding_cache(1, 1), lambda: None)
    )
    print(f"Errors: {right:.4f}, and {wrong}")
    assert right < (1e-4 if DTYPE is torch.float32 else min(wrong))


@exhaustive
def test_an_fp8_cache_of_latents(tmp_path):
    """Each cached value is off by up to 1 part in 16, and a wrong read by all of itself."""
    model = save(tmp_path, "deepseek_v2", first_k_dense_replace=2, num_hidden_layers=2)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        tokens, logits, _ = served(llm)
    assert 1e-3 < errors(logits, logits_of(model, tokens)).median() < 1 / 8


@exhaustive
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_weights_that_are_loaded_later_take_effect(tmp_path, family):
    save(tmp_path / "first", family)
    model = save(tmp_path / "second", family, seed=1)
    with engine(tmp_path / "first") as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "second")})
        tokens, logits, _ = served(llm)
    assert_matches(model, tokens, logits)
