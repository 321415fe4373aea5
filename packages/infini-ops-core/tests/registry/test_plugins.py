"""The registry: entry points, broken backends and claims on slots."""

import json
import re
from pathlib import Path

import pytest
import torch

import infini.ops as ops
from infini.ops import plugin
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin import Implementation
from support import run_cli, run_python
from support.backends import compile_native_backend, install_distribution, make_backend, plain_add

TEMPLATE = """
from infini.ops.plugin import Backend, Implementation, Library, hookimpl

@hookimpl
def infini_ops_backend():
    return Backend(name=__name__, version="1.0", device_type="cpu", {fields})

@hookimpl
def infini_ops_implementations():
    return [{implementations}]

def add(input, other, alpha, out):
    out.copy_(input + alpha * other)
"""


def source(implementations='Implementation("add", index=21, run=add)', fields=""):
    return TEMPLATE.format(implementations=implementations, fields=fields)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    future = compile_native_backend(folder / "libfuture.so", "-DABI_VERSION=99")
    for name, text in {
        "a_raises": "raise ImportError('libacme.so is missing')",
        "b_exits": "raise SystemExit('no licence')",
        "c_no_hooks": "",
        "d_future_abi": source(f'Implementation("add", 22, library=Library("{future}"))'),
        "e_future_api": source(fields="api_version=99"),
        "f_bad_list": source("1 / 0"),
        "g_no_device": source(fields="unavailable=lambda: 'plug the card in'"),
        "h_good": source(),
        "i_clash": source('Implementation("add", 21, add), Implementation("add", 23, add)'),
    }.items():
        install_distribution(folder, name, text)
    return folder


def test_list_backends_names_each_problem(site):
    listed = json.loads(run_cli("list-backends", "--json", path=[site]).stdout)
    status = {backend["name"]: backend for backend in listed}
    for name, reason in {
        "a_raises": "ImportError: libacme.so is missing",
        "b_exits": "no licence",
        "c_no_hooks": "infini_ops_backend",
        "d_future_abi": "built for ABI version 99, but this infini-ops-core has ABI version 1",
        "e_future_api": "plugin API version 99",
        "f_bad_list": "ZeroDivisionError",
        "g_no_device": "plug the card in",
    }.items():
        assert status[name]["available"] is False
        assert reason in status[name]["reason"]
    assert status["a_raises"]["version"] == "1.2"
    assert (status["h_good"]["available"], status["h_good"]["reason"]) == (True, None)
    assert status["h_good"]["slots"] == {"21": ["add"]}
    assert status["i_clash"]["slots"] == {"23": ["add"]}
    assert status["i_clash"]["refused"] == [
        "`add` in slot 21: the slot is already taken by `h_good`"
    ]
    assert "rms_norm" in status["torch"]["slots"]["8"]


def test_the_table_shows_the_same(site):
    table = run_cli("list-backends", path=[site]).stdout
    for text in ("libacme.so is missing", "already taken by `h_good`", "21: add", "unavailable"):
        assert text in table


def test_the_rest_work_beside_broken_backends(site):
    code = """
    import torch, infini.ops as ops
    x = torch.ones(2)
    print(ops.add(x, x).tolist(), ops.Add.active_implementation_indices("cpu"))
    print(ops.explain(ops.add, x, x, implementation_index=21).backend)
    """
    finished = run_python(code, path=[site])
    assert finished.stdout == "[2.0, 2.0] [0, 8, 21, 23]\nh_good\n"
    assert finished.stderr.count("libacme.so is missing") == 1
    assert "plug the card in" not in finished.stderr


def test_the_first_by_name_keeps_a_slot_whatever_the_order(install):
    install("zeta", Implementation("add", 21, plain_add))
    x = torch.ones(2)
    assert ops.explain(ops.add, x, x, implementation_index=21).backend == "zeta"
    install("alpha", Implementation("add", 21, plain_add))
    assert ops.explain(ops.add, x, x, implementation_index=21).backend == "alpha"


@pytest.mark.parametrize(
    ("implementation", "reason"),
    [
        (Implementation("add", 0, plain_add), "belong to the device's owner, `cpu`"),
        (Implementation("add", 8, plain_add), "reserved for `torch`"),
        (Implementation("add", 10, plain_add), "reserved for `triton`"),
        (Implementation("add", 21, plain_add, schema_version=2), "schema version 2"),
    ],
)
def test_refused_implementations(install, implementation, reason):
    module = install("acme", implementation, Implementation("add", 30, plain_add))
    assert ops.Add.active_implementation_indices("cpu") == [0, 8, 30]
    (backend,) = (p.backend for p in REGISTRY.plugins() if p.module is module)
    (refusal,) = REGISTRY.platform(torch.device("cpu")).refusals(backend)
    assert reason in refusal


def test_a_wheel_for_a_later_core_keeps_its_other_slots(tmp_path):
    slots = 'Implementation("conjure", 21, add), Implementation("add", 21, add)'
    install_distribution(tmp_path, "later", source(slots))
    listed = json.loads(run_cli("list-backends", "--json", path=[tmp_path]).stdout)
    (later,) = (backend for backend in listed if backend["name"] == "later")
    assert later["slots"] == {"21": ["add"]}
    assert "no such operator" in later["refused"][0]


def test_a_backend_retunes_only_the_operators_that_it_serves(install):
    x = torch.ones(4)

    def sources():
        return ops.explain(ops.add, x, x).source, ops.explain(ops.gelu, x).source

    def gelu(input, approximate):
        return torch.nn.functional.gelu(input, approximate=approximate)

    assert sources() == ("tuned", "tuned")
    first = install("acme", Implementation("gelu", 21, gelu))
    assert sources() == ("stored", "tuned")
    assert ops.tuning.lookup(ops.add, x, x) is not None
    REGISTRY.unregister(first)
    install("acme", Implementation("gelu", 21, gelu), version="2.0")
    assert sources() == ("stored", "tuned")


def test_built_in_backends_use_only_what_any_backend_can():
    for path in Path(ops.__file__).with_name("_backends").rglob("*.py"):
        assert not re.search(r"call\._|_native", path.read_text()), path


def test_implementations_are_listed_only_when_their_device_is_used(install):
    asked = []
    install("elsewhere", device_type="xpu", unavailable=lambda: asked.append("unavailable"))
    assert ops.add(torch.ones(1), 1).item() == 2
    assert asked == []


def test_register_reports_a_bad_backend(install):
    with pytest.raises(ValueError, match="infini_ops_backend"):
        plugin.register(json)
    with pytest.raises(ValueError, match="already named `torch`"):
        plugin.register(make_backend("torch"))
    with pytest.raises(ValueError, match="implements `conjure`, but there is no such operator"):
        plugin.register(make_backend("acme", Implementation("conjure", 21, plain_add)))
    with pytest.raises(TypeError, match="exactly one of"):
        Implementation("add", 21)
    plugin.register(install("acme", Implementation("add", 21, plain_add)))  # Twice is harmless.
    assert ops.Add.active_implementation_indices("cpu") == [0, 8, 21]
