"""`examples/generate.py`, held to transformers on random weights."""

import copy
import json
import sys

import checkpoint
import generate
import pytest
import torch
from torch.testing import assert_close

from support import DEVICES
from support.models import FAMILIES, relative_error, small_model

pytestmark = pytest.mark.usefixtures("untuned")
# They end before, on and after the edge of a block.
PROMPTS = [[5], list(range(10, 26)), list(range(40, 75)), [7] * 14]


@pytest.fixture
def saved(tmp_path):
    def load(model):
        model.save_pretrained(tmp_path, max_shard_size="300KB")
        return checkpoint.load(str(tmp_path), model.device.type, model.dtype)

    return load


def our_logits(model, more):
    batch = generate.Batch(model, PROMPTS, len(more))
    steps = [batch.prefill(), *(batch.decode(torch.full_like(batch.lengths, t)) for t in more)]
    return torch.stack(steps, 1)


@torch.no_grad()
def their_logits(model, more):
    sequences = (torch.tensor([prompt + more], device=model.device) for prompt in PROMPTS)
    return torch.cat([model(tokens).logits[:, -1 - len(more) :] for tokens in sequences])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_of_uneven_prompts(saved, device, family):
    model, more = small_model(family, device, torch.bfloat16), [3, 150, 9, 77]
    wide = copy.deepcopy(model).float()
    exact = their_logits(wide, more)
    assert_close(our_logits(saved(wide), more), exact, atol=1e-4, rtol=1e-4)
    allowed = 1.25 * relative_error(their_logits(model, more), exact)
    assert relative_error(our_logits(saved(model), more), exact) < allowed


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_tokens_end_at_a_stop(saved, device):
    model = small_model("llama", device)
    expected = [
        model.generate(torch.tensor([p], device=device), max_new_tokens=20)[0, len(p) :].tolist()
        for p in PROMPTS
    ]
    ours, stop = saved(model), expected[1][3]
    assert generate.generate(ours, PROMPTS, 20) == expected
    ended = [tokens[: [*tokens, stop].index(stop) + 1] for tokens in expected]
    assert generate.generate(ours, PROMPTS, 20, {stop}) == ended


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_fixes_the_draws_and_each_step_has_its_own(saved, device):
    ours = saved(small_model("qwen3", device))
    draws = [generate.generate(ours, [[5]], 12, temperature=1e6, seed=s)[0] for s in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert len(set(draws[0][2:])) > 5


@pytest.fixture
def main(tmp_path, monkeypatch):
    def run(prompt, **changes):
        config = small_model("mistral").config.to_dict() | changes
        text = json.dumps({name: value for name, value in config.items() if value is not None})
        (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "config.json"), prompt, "--tokens=3"])
        generate.main()

    return run


def test_a_config_alone_gives_random_weights(main, capsys):
    main("4 5")
    tokens = capsys.readouterr().out.split()
    assert (tokens[:2], len(tokens)) == (["4", "5"], 5)


@pytest.mark.parametrize(
    ("prompt", "changes", "message"),
    [
        ("", {}, "each prompt needs tokens"),
        ("200", {}, "from 0 to 199"),
        ("1", {"model_type": "gpt2"}, "`model_type` must be"),
        ("1", {"rope_parameters": {"rope_type": "yarn"}}, "not 'yarn'"),
        ("1", {"vocab_size": None}, "lacks 'vocab_size'"),
    ],
)
def test_bad_input_gets_a_message(main, capsys, prompt, changes, message):
    with pytest.raises(SystemExit):
        main(prompt, **changes)
    assert message in capsys.readouterr().err
