"""Each causal language model keeps its logits. `pytest -s` prints the counts of the docs."""

import collections

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from support.every_model import build
from support.models import PROMPTS, transformers

TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PARTS = ("linear", "norm", "activation", "gated MLP", "rotary embedding", "attention", "decoding")
PARTS += ("router", "experts")
MASK = (torch.arange(9) >= torch.tensor([[4], [0]])).long()


@torch.no_grad()
def logits_of(model):
    """Of the prompts, and of 5 steps that are made to choose the same tokens."""

    def forced(tokens, scores):
        return torch.zeros_like(scores).index_fill_(1, torch.tensor(tokens.shape[1]), 1)

    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    steps = model.generate(
        PROMPTS, attention_mask=MASK, max_new_tokens=5, logits_processor=[forced], **options
    )
    return model(input_ids=PROMPTS, attention_mask=MASK).logits, torch.stack(steps.logits)


@pytest.fixture(scope="module")
def counts():
    counted = collections.Counter()
    yield counted
    print(f"\ntransformers {transformers.__version__}, {len(TYPES)} types: {dict(counted)}")


@pytest.mark.parametrize("model_type", TYPES)
def test_it_keeps_its_logits_with_a_padded_batch(counts, monkeypatch, model_type):
    monkeypatch.setenv("INFINI_OPS_TUNING", "off")
    built = build(model_type, transformers.AutoModelForCausalLM, logits_of)
    if built is None:
        pytest.skip("transformers cannot build and run it small")
    model, expected = built
    done = ops.accelerate(model)
    for _ in ("recorded", "reused"):
        with ops.profile() as profile:
            actual = logits_of(model)
        for ours, theirs in zip(actual, expected, strict=True):
            scale = float(theirs.nan_to_num(0, 0, 0).abs().max())
            assert_close(ours, theirs, atol=1e-4 * scale, rtol=0, equal_nan=True)
    ran = {name.removeprefix("infini::") for name in profile.counts}
    assert ("decoding" in done.swapped) != ("decoding" in done.left)
    assert "linear" in ran or "linear" not in done.swapped.values()
    assert "fused_experts" in ran or "experts" not in done.swapped.values()
    roles = {part for role in done.swapped.values() for part in role.split(" and ")}
    counts.update(["built", *(part for part in PARTS if part in roles or part in done.swapped)])
