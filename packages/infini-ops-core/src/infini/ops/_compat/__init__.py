"""The C++ InfiniOps's operators that are other spellings of ours, made on first use."""

from __future__ import annotations

import infini.ops as ops
from infini.ops._compat import caches, convolutions, pointwise, sampling
from infini.ops._compat.adapter import Adapter
from infini.ops._dispatch.operator_class import make_class
from infini.ops.declare._declaration import class_name_of

_ALIASES = {
    f"{name}_infinilm": name
    for name in (
        *("relu", "sigmoid", "gelu", "silu_and_mul"),
        *("softmax", "scaled_softmax", "causal_softmax"),
    )
}
_ADAPTED = {
    function.__name__: (function, target)
    for module in (caches, convolutions, pointwise, sampling)
    for function, target in module.TARGETS.items()
}
# An operator's name, by that and by its class's.
NAMES = {key: name for name in (*_ALIASES, *_ADAPTED) for key in (name, class_name_of(name))}

_built: dict[str, dict[str, object]] = {}


def _build(name: str) -> dict[str, object]:
    class_name = class_name_of(name)
    if original := _ALIASES.get(name):
        base = getattr(ops, class_name_of(original))
        namespace = {"__module__": "infini.ops", "__doc__": base.__doc__}
        return {name: getattr(ops, original), class_name: type(class_name, (base,), namespace)}
    function, target = _ADAPTED[name]
    adapter = Adapter(function, getattr(ops, target))
    return {name: adapter, class_name: make_class(adapter)}


def find(wanted: str) -> object | None:
    """An operator or a class."""
    if (name := NAMES.get(wanted)) is None:
        return None
    return (_built.get(name) or _built.setdefault(name, _build(name)))[wanted]
