"""`infini-ops bench`."""

import json
import re

import pytest
import torch
from typer.testing import CliRunner

from infini.ops._bench.declared import declared_cases
from infini.ops._bench.model import Model, read_model
from infini.ops._cli import app
from infini.ops._registry.operators import DECLARATIONS

LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "torch_dtype": "bfloat16",
}
LLAMA_MODEL = Model(64, 96, 64, 32, 16, 100, torch.bfloat16)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(LLAMA))
    return path


@pytest.mark.parametrize(
    "arguments", [["--device", "cpu"], pytest.param([], marks=pytest.mark.gpu)], ids=["cpu", "best"]
)
def test_built_in_workload(arguments):
    result = bench(*arguments, "--no-generate")
    assert result.exit_code == 0, result.output
    cases = declared_cases(
        list(DECLARATIONS.values()), torch.device("cpu" if arguments else "cuda")
    )
    assert len(re.findall(r" \* +PASS", result.output)) == len(cases) >= 15
    assert ("(cpu)" if arguments else "(cuda:0)") in result.output


@pytest.mark.exhaustive
def test_shapes_come_from_the_model_and_what_is_too_large_is_refused(config):
    config.write_text(
        json.dumps(LLAMA | {"vocab_size": 2**24, "hidden_size": 2**14, "head_dim": 16})
    )
    result = bench("--model", config.parent, "--device", "cpu", "--json", "--operator", "linear")
    codes = {case["run_id"]: case["result_code"] for case in json.loads(result.stdout)}
    assert (result.exit_code, sorted(codes.values())) == (1, [0] * (len(codes) - 1) + [1])
    assert (
        codes["linear qkv bf16 1x16384 128x16384"] == codes["linear down bf16 16x96 16384x96"] == 0
    )
    assert codes[f"linear lm_head bf16 1x16384 {2**24}x16384"] == 1
    assert "more than cpu has free" in result.stderr


@pytest.mark.parametrize(
    ("content", "model"),
    [
        (json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode("utf-8-sig"), LLAMA_MODEL),
        (json.dumps(LLAMA).encode("utf-16"), LLAMA_MODEL),
        (json.dumps({"text_config": LLAMA, "hidden_size": 7}).encode(), LLAMA_MODEL),
        (json.dumps(LLAMA | {"hidden_size": "64", "torch_dtype": "BF16"}).encode(), LLAMA_MODEL),
        (
            json.dumps(LLAMA | {"head_dim": 32}).encode(),
            Model(64, 96, 128, 64, 32, 100, torch.bfloat16),
        ),
        (
            b'{"n_embd": 8, "n_head": 2, "n_inner": null}',
            Model(8, 32, 8, 8, 4, None, torch.float32),
        ),
    ],
)
def test_configs_as_they_are_saved(config, content, model):
    config.write_bytes(content)
    assert read_model(config).dense == model


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("{", "not valid JSON"),
        ("[]", "expected a JSON object"),
        ("{}", "`hidden_size` is missing"),
        (json.dumps(LLAMA | {"intermediate_size": -1}), "`intermediate_size` must be"),
        (json.dumps(LLAMA | {"torch_dtype": "int4"}), "`torch_dtype` must be"),
    ],
)
def test_a_bad_config_gets_a_message(config, content, message):
    config.unlink() if content is None else config.write_text(content)
    result = bench("--model", config)
    assert result.exit_code == 2
    assert message in result.output
    assert str(config) in result.output


def test_an_unknown_device_gets_a_message():
    result = bench("--device", "abacus")
    assert (result.exit_code, "no device `abacus`" in result.output) == (2, True)
