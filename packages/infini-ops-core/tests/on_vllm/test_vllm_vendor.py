"""A vendor's wheel is enough for a server: Cambricon's, on its stand-in device."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STAND_IN = HERE.parents[2] / "infini-ops-cambricon/tests/stand_in"


@pytest.mark.exhaustive
def test_small_models_match_on_a_vendors_device(tmp_path):
    sdk, tuning = STAND_IN / "neuware", tmp_path / "tuning.json"
    build = ["cc", "-shared", "-fPIC", f"-I{sdk}/include", sdk / "cnrt.c"]
    subprocess.run([*build, "-o", tmp_path / "libcnrt.so"], check=True)
    paths = {"PYTHONPATH": STAND_IN / "python", "LD_LIBRARY_PATH": tmp_path}
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--confcutdir", HERE]
    command += [HERE / "test_vllm_models.py", "-k", "family and (llama or qwen3_moe or v3)"]
    environment = os.environ | paths | {"INFINI_OPS_TUNING_PATH": tuning}
    subprocess.run(command, env=environment, check=True)
    (found,) = json.loads(tuning.read_text())["environments"]
    assert found["environment"]["device_type"] == "mlu"
    passed = {
        entry["operator"]
        for entry in found["entries"]
        if any(outcome["backend"] == "cambricon" for outcome in entry["ranking"])
    }
    assert passed >= {"rms_norm", "add_rms_norm", "silu_and_mul"}
    if importlib.metadata.version("vllm") == "0.26.0":  # Later caches are not dense.
        assert {
            "flash_attn_varlen_func",
            "flash_attn_with_kvcache",
            "reshape_and_cache_flash",
        } <= passed
