"""An operator: the native dispatcher, and the Python that it falls back on."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

import infini.ops as ops
from infini.ops import _native, _torch_probes
from infini.ops._config import Config, resolve_config
from infini.ops._dispatch.autograd import Recipe, excluded, needs_gradient
from infini.ops._dispatch.planning import on_stream, planner
from infini.ops._dispatch.torch_library import as_returned, call_through_torch
from infini.ops.declare._autocast import autocast
from infini.ops.declare._binding import (
    CONTROLS,
    SYMBOLIC_TYPES,
    Source,
    bind,
    locate,
)
from infini.ops.declare._checking import (
    check,
    check_memory,
    check_storage,
    device_of,
    require_own_pages,
)
from infini.ops.declare._declaration import Declaration

if TYPE_CHECKING:
    from infini.ops._registry.platform import Platform


def _declared_in(module: str, name: str) -> Any:
    importlib.import_module(module)
    return getattr(sys.modules["infini.ops"], name)


class Operator(_native.Operator):
    _home: str | None = None

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        self._recipes: dict[int, Recipe] = {}
        self.__name__ = self.__qualname__ = declaration.name
        self.__module__ = "infini.ops"
        text = f"{declaration.usage}\n\nComputes {declaration.summary}. {declaration.details}"
        self.__doc__ = text.rstrip()

    def _take_place_of(self, function: Any) -> None:
        """Pickling then imports the module that declares it."""
        module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
        if module in sys.modules and name == getattr(function, "__qualname__", None):
            self._home = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What `torch.compile` traces. An eager call enters C instead."""
        if other := self._forwarded(args, kwargs):
            return other[0](*other[1], **other[2])
        return call_through_torch(self._declaration, bind(self._declaration, args, kwargs), kwargs)

    def _forwarded(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The operator that takes this call in its place, and its arguments; or `None`."""
        forwards = self._declaration.forwards
        if forwards is None or (found := forwards(args, kwargs)) is None:
            return None
        return getattr(ops, found[0]), found[1], found[2]

    def __repr__(self) -> str:
        return f"<operator {'' if '::' in self.__name__ else 'infini.ops.'}{self.__name__}>"

    def __reduce__(self) -> Any:
        if self._home is None:
            return self.__name__
        return _declared_in, (self._home, self.__name__)

    @property
    def __signature__(self) -> inspect.Signature:
        kinds = inspect.Parameter
        parameters, missing = [], kinds.empty
        for p in sorted(self._declaration.parameters, key=lambda p: p.keyword_only):
            kind = kinds.KEYWORD_ONLY if p.keyword_only else kinds.POSITIONAL_OR_KEYWORD
            parameters.append(kinds(p.name, kind, default=missing if p.is_required else p.default))
            if not p.is_required:
                missing = ...  # type: ignore[assignment]  # No later one may lack a default.
        controls = [kinds(name, kinds.KEYWORD_ONLY, default=None) for name in CONTROLS]
        return inspect.Signature(parameters + controls)

    # Its class calls these.

    def _check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Config:
        if other := self._forwarded(args, kwargs):
            return Operator._check(*other)
        declaration = self._declaration
        check(declaration, autocast(declaration, bind(declaration, args, kwargs)))
        return self._resolve_config(kwargs.get("config"), kwargs.get("implementation_index"))

    def _slots(self, platform: Platform) -> list[int]:
        return list(platform.slots[self.__name__])

    def _clear_cache(self) -> None:
        _native.drop_plans(self)

    # The native dispatcher calls the rest.

    def _locate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Source]:
        if any(isinstance(value, SYMBOLIC_TYPES) for value in (*args, *kwargs.values())):
            return []
        if self._forwarded(args, kwargs):
            return []
        return locate(self._declaration, args, kwargs)

    def _resolve_config(self, config: Any, implementation_index: Any) -> Config:
        return resolve_config(self.__name__, config, implementation_index)

    def _autocast(self, values: tuple[Any, ...], stream: Any) -> list[Any] | None:
        """`None` diverts the call, whose conversions must run on its stream."""
        device = self._declaration.tensors(values)[0][1].device
        if stream is not None and _torch_probes.autocast_dtype(device.type):
            return None
        return autocast(self._declaration, values)

    def _record(self, values: tuple[Any, ...], form: int, config: Any, pin: Any) -> Any:
        """A call of plain tensors that needs a gradient. `form` tells which, and `None` diverts."""
        declaration = self._declaration
        if (recipe := self._recipes.get(form)) is None:
            if any(parameter.is_output for parameter, _ in declaration.tensors(values)):
                return None
            needs_gradient(declaration, values, allocates=True)
            recipe = Recipe(declaration, values)
            if recipe.follows_from_tensors:
                self._recipes[form] = recipe
        if declaration.gradient_excludes and excluded(declaration, values):
            return None
        if pin is not None:
            config = self._resolve_config(config, pin)
        inputs = map(values.__getitem__, recipe.given)
        return recipe.record(_native.call_below_torch, self, values, config, inputs)

    def _check_memory(self, values: tuple[Any, ...]) -> None:
        check_memory(self._declaration, values)

    def _require_own_pages(self, values: tuple[Any, ...], shift: int) -> None:
        require_own_pages(self._declaration, values, shift)

    def _build_plan(self, *request: Any) -> _native.Plan:
        return planner()(self._declaration, *request)

    def _divert(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An eager call that cannot run natively."""
        if self._declaration.forwards and (other := self._forwarded(args, kwargs)):
            return other[0](*other[1], **other[2])
        declaration = self._declaration
        given = bind(declaration, args, kwargs)
        check_storage(declaration, given)
        values = [_resolve_lazy_bits(value) for value in given]
        controls = {**kwargs, "stream": None}
        stream, device = kwargs.get("stream"), None
        if stream is not None:  # Before autocast, the dtypes may not pass the check.
            device = device_of(declaration, values) if declaration.autocast else None
            device = device or check(declaration, values)[0]
        if device is None or device.type == "meta":
            result = call_through_torch(declaration, values, controls)
        else:
            with on_stream(declaration, device, stream):
                result = call_through_torch(declaration, values, controls)
        for position in declaration.written(values):
            if values[position] is not given[position]:
                given[position].copy_(values[position])
        made = result if isinstance(result, tuple) else (result,)
        return as_returned(
            [
                tensor if given[position] is None else given[position]
                for position, tensor in zip(declaration.outputs(values), made, strict=False)
            ]
        )


_native.call_natively(Operator)


def _resolve_lazy_bits(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_resolve_lazy_bits(item) for item in value]
    if isinstance(value, torch.Tensor) and (value.is_neg() or value.is_conj()):
        return value.resolve_conj().resolve_neg()
    return value
