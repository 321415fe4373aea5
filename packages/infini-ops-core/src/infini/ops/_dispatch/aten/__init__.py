"""Every other ATen operator with an `out=` overload, built from torch's schemas on first use."""

from __future__ import annotations

import functools

import torch

from infini.ops._dispatch.aten.operator import AtenOperator
from infini.ops._dispatch.aten.python_forms import PYTHON_FORMS
from infini.ops._dispatch.aten.respelling import RespellingOperator
from infini.ops._dispatch.aten.schemas import read_overloads
from infini.ops._dispatch.operator_class import make_class
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._declaration import Declaration, class_name_of

_built: dict[str, dict[str, object]] = {}


@functools.cache
def _candidates() -> dict[str, tuple[str, str]]:
    """Our name for an operator and ATen's, by ours and by its class's."""
    found = {}
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, rest = qualified.partition("::")
        aten_name = rest.partition(".")[0]
        name = "internal" + aten_name if aten_name.startswith("_") else aten_name
        if namespace == "aten" and not name.endswith("_") and name not in DECLARATIONS:
            found[name] = found[class_name_of(name)] = (name, aten_name)
    return found


def find(wanted: str) -> object | None:
    """An operator or a class."""
    if wanted.startswith("_") or wanted not in _candidates():
        return None
    name, aten_name = _candidates()[wanted]
    if name not in _built:
        objects: dict[str, object] = {}
        if overloads := read_overloads(aten_name):
            kind = RespellingOperator if name in PYTHON_FORMS else AtenOperator
            operator = kind(name, aten_name, overloads)
            objects = {name: operator, class_name_of(name): make_class(operator)}
        _built.setdefault(name, objects)  # Another thread may have been first.
    return _built[name].get(wanted)


def declaration(name: str) -> Declaration | None:
    """Of the overload that backends know by that name."""
    operator = find(name.partition(".")[0]) if isinstance(name, str) else None
    return operator._declared(name) if isinstance(operator, AtenOperator) else None


def names() -> list[str]:
    return [name for name in _candidates() if find(name)]
