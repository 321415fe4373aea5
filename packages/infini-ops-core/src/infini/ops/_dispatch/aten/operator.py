"""One of ATen's operators."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from infini.ops import _native, _settings, _torch_probes
from infini.ops._config import TORCH_SLOT, Config, resolve_config
from infini.ops._dispatch.aten.forms import Binding, Form, converted, find_binding, forms_of
from infini.ops._dispatch.aten.implemented import (
    ONLY_TORCH,
    Planned,
    refuse_if_strict,
    run_unplanned,
    unplanned_slot,
)
from infini.ops._dispatch.aten.routes import Route, Routing
from infini.ops._dispatch.aten.running import has_own_memory, may_write, run, tensors_in
from infini.ops._dispatch.aten.schemas import Overload
from infini.ops._dispatch.declaring import OPERATORS
from infini.ops._dispatch.operator import Operator
from infini.ops._errors import ArgumentTypeError, ArgumentValueError, InfiniOpsError, raise_as_own
from infini.ops._registry.platform import Platform
from infini.ops._registry.registry import REGISTRY
from infini.ops._registry.slot import Slot, trace_line
from infini.ops.declare._binding import CONTROLS
from infini.ops.declare._declaration import Declaration


def _type_of(value: Any) -> object:
    return frozenset(map(type, value)) if isinstance(value, (list, tuple)) else type(value)


def form_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[object, ...]:
    """All that a call's binding depends on."""
    return (*kwargs, *map(_type_of, (*args, *kwargs.values())))


def _device_of(values: Sequence[Any]) -> torch.device:
    devices = [tensor.device for tensor in tensors_in(values)] or [torch.empty(0).device]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def by_name(overload: Overload, values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip((a.name for a in (*overload.inputs, *overload.outputs)), values, strict=True))


def controls_in(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in CONTROLS if name in kwargs}


def _names_for_backends(name: str, forms: Sequence[Form]) -> dict[str, Form]:
    """ATen's, but the first overload has the plain name if no other does."""
    found: dict[str, Form] = {}
    suffixes = [form.overload.allocating._schema.overload_name for form in forms]
    for form, suffix in zip(forms, suffixes, strict=True):
        is_plain = suffix == ("" if "" in suffixes else suffixes[0])
        found.setdefault(name if is_plain else f"{name}.{suffix}", form)
    return found


class AtenOperator(_native.Router):
    def __init__(self, name: str, aten_name: str, overloads: Sequence[Overload]) -> None:
        self._forms = forms_of(overloads)
        self._bindings: dict[tuple[object, ...], Binding] = {}
        canonical = [form for form in self._forms if form.is_canonical]
        self._usages = list(dict.fromkeys(form.usage(name) for form in canonical))
        self._named = _names_for_backends(name, canonical)
        self._names = {form.overload.writing: own for own, form in self._named.items()}
        self._declarations: dict[str, Declaration] = {}
        self.__name__ = self.__qualname__ = name
        self.__module__ = "infini.ops"
        lines = [*self._usages, "", f"Computes `torch.ops.aten.{aten_name}`."]
        if len(self._named) > 1:
            lines += ["", "A backend implements one form at a time:"]
            lines += [f"    {form.usage(own)}" for own, form in self._named.items()]
        self.__doc__ = "\n".join(lines)

    def __repr__(self) -> str:
        return f"<operator infini.ops.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What `torch.compile` traces. An eager call enters C instead."""
        overload, values = self._bind(args, kwargs, is_traced=True)
        name, count = self.__name__, len(overload.inputs)
        config = resolve_config(name, kwargs.get("config"), kwargs.get("implementation_index"))
        refuse_if_strict(config, ONLY_TORCH)
        if kwargs.get("stream") is not None:
            raise ArgumentValueError(f"`{name}`: `stream` cannot be traced")
        return run(overload, values[:count], values[count:], True)

    def _declared(self, name: str) -> Declaration | None:
        if name in self._named and name not in self._declarations:
            from infini.ops._dispatch.aten.declarations import declare  # Few processes need it.

            form = self._named[name]
            declaration = declare(name, form)
            if declaration.writable:
                planned = OPERATORS[declaration] = Planned(declaration)
                planned.in_torch = functools.partial(self._divert_to_torch, form.overload)
            self._declarations.setdefault(name, declaration)
        return self._declarations.get(name)

    def _implemented(self, overload: Overload, values: Sequence[Any]) -> Declaration | None:
        """If a backend serves the overload on the call's device."""
        name, device = self._names.get(overload.writing), _device_of(values)
        if name is None or device.type == "meta" or not REGISTRY.platform(device).is_offered(name):
            return None
        return self._declared(name)

    def _with_slots(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Operator, dict[str, Any]] | None:
        """The operator that plans the call, if one does, and the keywords for it."""
        overload, values = self._bind(args, kwargs)
        declaration = self._implemented(overload, values)
        if declaration is None or not declaration.writable:
            return None
        keywords = by_name(overload, values)
        if any(a.takes_number and not torch.is_tensor(keywords[a.name]) for a in overload.inputs):
            return None
        return OPERATORS[declaration], keywords | controls_in(kwargs)

    # The native router calls these.

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Route:
        binding = self._find_binding(args, kwargs)
        routing = Routing(self._forms, binding, args, kwargs)
        values = self._bind(args, kwargs)[1]
        if not (tensors := tensors_in(values)) or not has_own_memory(tensors):
            return routing.closed
        if declaration := self._implemented(binding.overload, values):
            if not declaration.writable:
                return routing.closed
            return routing.to_operator(OPERATORS[declaration], list(declaration.positions))
        return routing.closed if _settings.trace_calls() else routing.to_torch()

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        overload, values = self._bind(args, kwargs)
        tensors, written = tensors_in(values), tensors_in(values[len(overload.inputs) :])
        if not has_own_memory(tensors) or not self._implemented(overload, values):
            return self._run(overload, values, controls_in(kwargs))
        read = tensors_in(values[: len(overload.inputs)])
        is_strided = all(tensor.layout is torch.strided for tensor in tensors)
        is_apart = is_strided and (not written or _native.overlap(written, read) == "none")
        if is_apart and (found := self._with_slots(args, kwargs)):
            return found[0](**found[1])
        return self._run(overload, values, controls_in(kwargs), may_use_slots=is_strided)

    def _call_and_approve(self, /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        """The result, and whether torch may write the outputs of such a call from now on."""
        overload, values = self._bind(args, kwargs)
        dtypes: list[Any] = []
        result = self._run(overload, values, {}, dtypes=dtypes)
        return result, may_write(overload, values[len(overload.inputs) :], dtypes)

    def _raise_as_own(self, error: BaseException) -> None:
        raise_as_own(f"`{self.__name__}`", error)

    def _divert_to_torch(
        self, overload: Overload, values: Mapping[str, Any], controls: Mapping[str, Any]
    ) -> Any:
        given = [values[argument.name] for argument in (*overload.inputs, *overload.outputs)]
        return self._run(overload, [list(v) if type(v) is tuple else v for v in given], controls)

    def _run(
        self,
        overload: Overload,
        values: list[Any],
        controls: Mapping[str, Any],
        may_use_slots: bool = False,
        dtypes: list[Any] | None = None,
    ) -> Any:
        """In torch, or in a slot that needs no plan."""
        inputs, outputs = values[: len(overload.inputs)], values[len(overload.inputs) :]
        config = self._config(overload, values, controls)
        stream, compute = controls.get("stream"), None
        try:
            slot = self._unplanned_slot(overload, values, config) if may_use_slots else None
            if slot is not None:
                names = self._declarations[slot.implementation.operator].positions
                given = by_name(overload, values)
                compute = functools.partial(
                    run_unplanned, slot, [given[name] for name in names], len(outputs)
                )
            else:
                refuse_if_strict(config, ONLY_TORCH)
            if _settings.trace_calls():
                ran = (slot.index, slot.backend.name) if slot else (TORCH_SLOT, "torch")
                sys.stderr.write(trace_line(self.__name__, _device_of(values), *ran, ""))
            if (stream is None and slot is None) or (device := _device_of(values)).type == "meta":
                return run(overload, inputs, outputs, False, compute, dtypes)
            with REGISTRY.platform(device).placement.on(stream):
                return run(overload, inputs, outputs, False, compute, dtypes)
        except InfiniOpsError as error:
            raise type(error)(f"`{self.__name__}`: {error}") from None
        except Exception as error:
            self._raise_as_own(error)
            raise

    def _unplanned_slot(self, overload: Overload, values: list[Any], config: Config) -> Slot | None:
        declaration, given = self._implemented(overload, values), by_name(overload, values)
        tensors, device = tensors_in(values), _device_of(values)
        if (
            declaration is None
            or declaration.writable
            or given.get("generator") is not None
            or (overload.is_factory and values[-1] is not None)
            or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
            or _torch_probes.autocast_dtype(device.type)
        ):
            return None
        inputs = [given[name] for name in declaration.positions]
        return unplanned_slot(declaration, inputs, REGISTRY.platform(device), config)

    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_traced: bool = False
    ) -> tuple[Overload, list[Any]]:
        given = [*args, *kwargs.values()]
        if is_traced:
            binding = self._find_binding(args, kwargs)
        elif known := self._bindings.get(key := form_of(args, kwargs)):
            binding = known
        else:
            binding = self._bindings[key] = self._find_binding(args, kwargs)
        values = []
        for argument, position, converts in binding.sources:
            value = argument.default if position < 0 else given[position]
            values.append(converted(argument, value) if converts else value)
        return binding.overload, values

    def _find_binding(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        binding = find_binding(self._forms, args, kwargs)
        if binding is not None:
            return binding
        words = [type(value).__name__ for value in args]
        words += [f"{name}={type(value).__name__}" for name, value in kwargs.items()]
        raise ArgumentTypeError(
            f"`{self.__name__}`: no form takes ({', '.join(words)}); call it as "
            + " or ".join(f"`{usage}`" for usage in self._usages)
        )

    def _config(self, overload: Overload, values: list[Any], kwargs: Mapping[str, Any]) -> Config:
        name = self.__name__
        config = resolve_config(name, kwargs.get("config"), kwargs.get("implementation_index"))
        if (pin := config.implementation_index) not in (None, TORCH_SLOT):
            if (declaration := self._implemented(overload, values)) is None:
                raise ArgumentValueError(
                    f"`{name}`: `implementation_index` {pin} is not a registered slot; this call "
                    "has only slot 8"
                )
            REGISTRY.platform(_device_of(values)).slot(declaration.name, pin)
        return config

    # Its class calls the rest.

    def _check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Config:
        return self._config(*self._bind(args, kwargs), kwargs)

    def _slots(self, platform: Platform) -> list[int]:
        offered = (platform.slots[name] for name in self._named if platform.is_offered(name))
        return sorted({TORCH_SLOT}.union(*offered))

    def _clear_cache(self) -> None:
        self._bindings.clear()
        _native.drop_plans(self)
        for declaration in self._declarations.values():
            if declaration.writable:
                _native.drop_plans(OPERATORS[declaration])


_native.call_natively(AtenOperator)
