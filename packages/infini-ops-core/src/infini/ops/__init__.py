"""Tuned operators for PyTorch on any accelerator."""

import importlib as _importlib
import types as _types

from infini.ops._collector import collections_paused as _collections_paused

with _collections_paused():
    from infini.ops import _catalog, _dispatch, declare
    from infini.ops._backends import BUILT_IN as _BUILT_IN
    from infini.ops._config import Config
    from infini.ops._errors import InfiniOpsError
    from infini.ops._registry import operators as _operators
    from infini.ops._registry.registry import REGISTRY as _REGISTRY
    from infini.ops._registry.registry import kv_cache_layout

__all__ = [
    "Config",
    "InfiniOpsError",
    "QuantizedWeight",
    "accelerate",
    "declare",
    "explain",
    "from_pretrained",
    "kv_cache_layout",
    "linear_cross_entropy",
    "profile",
    "quantize",
    "quantized_linear",
    "tuning",
]
# The modules of those that load on first use.
_LATER = {
    "QuantizedWeight": "_catalog.quantized.weight",
    "accelerate": "_integrations.accelerate",
    "explain": "_dispatch.explain",
    "from_pretrained": "_integrations.pretrained",
    "linear_cross_entropy": "_catalog.training.loss",
    "plugin": "plugin",
    "profile": "_profiling",
    "quantize": "_catalog.quantized.schemes",
    "quantized_linear": "_catalog.quantized.weight",
    "tuning": "tuning",
}


class _Declare(_types.ModuleType):
    __call__ = staticmethod(_dispatch.declare)


def _aten() -> _types.ModuleType:
    from infini.ops._dispatch import aten

    return aten


def _adapted() -> _types.ModuleType:
    return _importlib.import_module(f"{__name__}._compat")


@_collections_paused()
def _publish_catalog() -> None:
    for declaration in _catalog.infini_ops_operators():
        _operators.add(declaration, is_built_in=True)
        operator = globals()[declaration.name] = _dispatch.operator_for(declaration)
        globals()[declaration.class_name] = _dispatch.make_class(operator)
        __all__.extend((declaration.name, declaration.class_name))


declare.__class__ = _Declare
_REGISTRY.built_in = _BUILT_IN
_operators.ON_DEMAND.append(lambda name: _aten().declaration(name))
_publish_catalog()


def __getattr__(name: str) -> object:
    """The rest of PyTorch and of the C++ InfiniOps. In `__all__`, `sum` would hide the builtin."""
    if "::" in name and (declaration := _REGISTRY.declaration(name)):
        return _dispatch.operator_for(declaration)
    if name == "__version__":
        return _importlib.import_module("importlib.metadata").version("infini-ops-core")
    if name in _LATER:
        _importlib.import_module(f"{__name__}.tuning")  # Before its modules, as in a first call.
        module = _importlib.import_module(f"{__name__}.{_LATER[name]}")
        found = getattr(module, name, module)
    elif (found := _adapted().find(name) or _aten().find(name)) is None:
        raise AttributeError(f"module 'infini.ops' has no attribute '{name}'")
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return list({*globals(), *_LATER, *_adapted().NAMES, *_aten().names()})
