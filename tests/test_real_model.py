"""Published models give transformers' own outputs. They are downloaded once: 1.4 GB."""

from pathlib import Path

import checkpoint
import generate
import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._bench.model import read_model
from support.models import operators_in, transformers

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Gravity is", "Once upon a time, in a village by the sea, there lived an old"]
COUNT = 16


@pytest.mark.parametrize("name", [SMALL, "openai-community/gpt2"])
def test_a_decoder_gives_the_same_tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def continuations(texts):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return model.generate(**inputs, do_sample=False, max_new_tokens=COUNT)[:, -COUNT:].tolist()

    expected = continuations(TEXTS)
    if name == SMALL:
        ours = checkpoint.load(name, "cpu", torch.float32)
        assert generate.generate(ours, [*map(ours.encode, TEXTS)], COUNT, ours.stop) == expected
    done = ops.accelerate(model)
    assert continuations(TEXTS) == expected
    assert continuations(TEXTS[:1]) == expected[:1]
    assert {"attention", "decoding"} <= done.swapped.keys()


@torch.no_grad()
def test_bert_gives_the_same_states():
    name = "google-bert/bert-base-uncased"
    model, results = transformers.AutoModel.from_pretrained(name), []
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, return_tensors="pt"
    )
    expected = model(**inputs).last_hidden_state
    ops.accelerate(model)
    ran = operators_in(lambda: results.append(model(**inputs).last_hidden_state))
    assert ran == {"linear", "layer_norm", "gelu", "scaled_dot_product_attention"}
    assert_close(results[0], expected, atol=1e-4, rtol=1e-4)


def test_whisper_gives_the_same_tokens_and_scores():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    seconds = torch.arange(32000) / 16000
    sounds = [torch.sin(pitch * seconds**2).numpy() for pitch in (900, 2500)]
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extractor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    options = {"language": "en", "min_new_tokens": 8, "max_new_tokens": 8}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(features, **options)
    done = ops.accelerate(model)
    actual = model.generate(features, **options)
    assert actual.sequences.equal(expected.sequences)
    assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-4)
    assert {"attention", "decoding"} <= done.swapped.keys()


def test_a_model_is_found_by_its_name_on_the_hub():
    source = read_model(Path(SMALL))
    assert (source.dense.hidden, source.dtype, source.is_buildable) == (576, torch.bfloat16, True)


def test_twenty_steps_of_training_follow_the_models_own_loss():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    text = Path(__file__).parents[1].joinpath("docs/architecture.md").read_text()
    batches, curves = torch.tensor(tokenizer(text).input_ids[:320]).view(20, 1, 16), []
    for is_ours in (True, False):
        model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
        if is_ours:
            ops.accelerate(model, training=True)
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), 3e-5, fused=True), []
        with ops.profile() as profile:
            for tokens in batches:
                losses.append(model(tokens, labels=tokens).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
        assert ("infini::linear_cross_entropy_rows" in profile.counts) == is_ours
        curves.append(torch.stack(losses).detach())
    assert_close(*curves, rtol=1e-3, atol=0)
