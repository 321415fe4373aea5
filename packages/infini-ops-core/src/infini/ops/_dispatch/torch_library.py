"""`torch.ops.infini`: the way in for tracers, modes and tensor subclasses.

`name` allocates the outputs, with an empty tensor for one that does not exist. `name.out` writes
them and returns nothing, since an aliased return does not compile. Other overloads put a prefix
before those two: `Scalar` where the one operand is a number, and `update` where the call changes a
tensor that is otherwise only read. Any other operand takes two arguments, a tensor and a number.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from infini.ops import _native, _torch_probes
from infini.ops._config import TORCH_SLOT, Config, resolve_config
from infini.ops._dispatch import written_views
from infini.ops._dispatch.autograd import needs_gradient, record
from infini.ops._errors import ArgumentValueError, UnsupportedError
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._autocast import autocast
from infini.ops.declare._checking import allocate, check, check_memory, check_storage, device_of
from infini.ops.declare._declaration import Declaration, Kind, Parameter

_LIBRARY = torch.library.Library("infini", "DEF")  # type: ignore[no-untyped-call,unused-ignore]
written_views.define(_LIBRARY)
# From torch 2.5, as is the functionalization that gets views wrong.
_HAS_DISPATCH_RULES = hasattr(torch.library, "register_torch_dispatch")
_CANNOT_COMPILE_WRITES = _HAS_DISPATCH_RULES and _torch_probes.FunctionalTensorMode is None
_CONTROLS = "*, bool auto_select=True, int? implementation_index=None, bool strict=False"
_TYPES = {
    Kind.TENSOR: "Tensor",
    Kind.TENSORS: "Tensor[]",
    Kind.OPERAND: "Tensor",
    Kind.NUMBER: "Scalar",
    Kind.SETTING: "float",
    Kind.INTEGER: "int",
    Kind.COUNT: "SymInt",
    Kind.PAIR: "int[2]",
    Kind.INTEGERS: "SymInt[]",
    Kind.FLAG: "bool",
    Kind.TEXT: "str",
    Kind.DTYPE: "ScalarType",
}


def as_returned(outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def _overload_name(prefix: str, takes_outputs: bool) -> str:
    if prefix:
        return prefix + "_out" if takes_outputs else prefix
    return "out" if takes_outputs else "default"


def _lone_operand(declaration: Declaration) -> int:
    """The position of the operand that `Scalar` is for, or -1."""
    found = [i for i, p in enumerate(declaration.parameters) if p.kind is Kind.OPERAND]
    is_lone = len(found) == 1 and declaration.parameters[found[0]].is_required
    return found[0] if is_lone else -1


def _prefix(declaration: Declaration, values: Sequence[Any]) -> str:
    operand = _lone_operand(declaration)
    if operand >= 0 and not isinstance(values[operand], torch.Tensor):
        return "Scalar"
    for position in declaration.written(values):
        if declaration.parameters[position].mutated and declaration.parameters[position].only_with:
            return "update"
    return ""


def call_through_torch(
    declaration: Declaration, values: Sequence[Any], controls: Mapping[str, Any]
) -> Any:
    """Dynamo traces this."""
    name = declaration.name
    config = resolve_config(name, controls.get("config"), controls.get("implementation_index"))
    if controls.get("stream") is not None or config.extension is not None:
        raise ArgumentValueError(
            f"`{name}`: `stream` and `extension` cannot be traced; leave them out here"
        )
    is_unsafe = _CANNOT_COMPILE_WRITES and _torch_probes.is_compiling()
    if is_unsafe and any(values[position] is not None for position in declaration.written(values)):
        # Dynamo then runs the caller uncompiled.
        raise UnsupportedError(f"`{name}`: with this torch, a call that writes cannot be compiled")
    outputs = [values[position] for position in declaration.outputs(values)]
    given = [v for i, v in enumerate(values) if declaration.parameters[i].kind is Kind.OUTPUT]
    takes_outputs = len(outputs) > 0 and all(tensor is not None for tensor in outputs)
    if not takes_outputs and any(tensor is not None for tensor in given):
        device, results = check(declaration, values)
        if not needs_gradient(declaration, values, True):
            # Those that are given may decide the shapes of the rest.
            values, takes_outputs = list(values), True
            for index, position in enumerate(declaration.outputs(values)):
                if outputs[index] is None:
                    outputs[index] = values[position] = allocate(results[index], device)
    splits_operands = _lone_operand(declaration) < 0
    arguments: list[Any] = []
    for parameter, value in zip(declaration.parameters, values):  # noqa: B905
        if parameter.kind is Kind.OPERAND and splits_operands:
            arguments += [value, None] if isinstance(value, torch.Tensor) else [None, value]
        elif takes_outputs or parameter.kind is not Kind.OUTPUT:
            arguments.append(value)
    overload = _overload_name(_prefix(declaration, values), takes_outputs)
    changed: dict[str, Any] = {}
    if not config.auto_select:
        changed["auto_select"] = False
    if config.implementation_index is not None:
        changed["implementation_index"] = config.implementation_index
    if config.strict:
        changed["strict"] = True
    made = getattr(getattr(torch.ops.infini, declaration.torch_name), overload)(
        *arguments, **changed
    )
    if takes_outputs:
        return as_returned(outputs)
    made = made if isinstance(made, tuple) else (made,)
    return as_returned(
        [made[i] if tensor is None else tensor.copy_(made[i]) for i, tensor in enumerate(outputs)]
    )


def _run_below_torch(operator: Any, values: tuple[Any, ...], controls: Mapping[str, Any]) -> Any:
    check_storage(operator._declaration, values)
    return _native.call_below_torch(operator, values, Config(**controls) if controls else None)


def _call_below_autograd(declaration: Declaration, values: Sequence[Any], config: Config) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return call_through_torch(declaration, values, {"config": config})


def _has_rivals(
    declaration: Declaration, values: Sequence[Any], controls: Mapping[str, Any]
) -> bool:
    """Whether the forward pass could run in another slot than 8."""
    device, pin = device_of(declaration, values), controls.get("implementation_index")
    if pin is not None or device.type == "meta":
        return pin not in (None, TORCH_SLOT)
    return REGISTRY.platform(device).is_offered(declaration.name)


def _new_results(declaration: Declaration, values: Sequence[Any]) -> list[torch.Tensor]:
    """The reference's, as a call returns them: in their own dtypes, and none an input's view."""
    check_storage(declaration, values)
    device, results = check(declaration, values)
    arguments = list(values[: len(declaration.canonical)])
    for position, result in zip(declaration.outputs(values), results, strict=True):
        arguments[position] = allocate(result, device)
    inputs = [tensor for _, tensor in declaration.tensors(values)]
    return [
        made.to(result.dtype, copy=made._is_view() or any(made is t for t in inputs)).contiguous()
        for made, result in zip(declaration.reference(*arguments), results, strict=True)
    ]


def _implement(name: str, key: str, function: Any) -> None:
    _LIBRARY.impl(name, function, key)


class _Overload:
    def __init__(
        self, declaration: Declaration, operator: _native.Operator, prefix: str, takes_outputs: bool
    ) -> None:
        self._declaration, self._operator, self._prefix = declaration, operator, prefix
        self._name, self._takes_outputs = _overload_name(prefix, takes_outputs), takes_outputs
        self._parameters = [p for p in declaration.parameters if takes_outputs or not p.is_output]
        self._returns = len(declaration.parameters) - len(self._parameters)
        self._splits_operands = _lone_operand(declaration) < 0
        self._is_ours = "::" not in declaration.name  # Others' defaults may have no spelling there.

    def register(self) -> None:
        name = self._declaration.torch_name + ("" if self._name == "default" else f".{self._name}")
        arguments, has_default = list[str](), self._is_ours
        for parameter in reversed(self._parameters):  # No default may precede a required one.
            has_default &= not (
                parameter.is_required or parameter.kind in (Kind.OUTPUT, Kind.OPERAND)
            )
            default = parameter.default
            default = list(default) if isinstance(default, tuple) else default
            arguments.insert(
                0, self._argument(parameter) + (f"={default!r}" if has_default else "")
            )
        returns = ", ".join(["Tensor"] * self._returns)
        library: Any = _LIBRARY
        schema = f"{name}({', '.join(arguments)}, {_CONTROLS}) -> ({returns})"
        # Before the schema, which torch would otherwise search for script objects.
        mode = _torch_probes.FunctionalTensorMode
        if "!" in "".join(arguments) and _HAS_DISPATCH_RULES and mode is not None:
            torch.library.register_torch_dispatch(
                f"infini::{name}", mode, self._functionalize, lib=library
            )
        if self._is_ours and hasattr(torch.library, "_defs"):
            # As `define` and `impl` do, less their searches, which are a sixth of our import.
            library.m.define(schema, "")
            torch.library._defs.add(f"infini::{name}")
            implement = library.m.impl
        else:
            library.define(schema)
            implement = _implement
        implement(name, "CompositeExplicitAutograd", self._run)
        if self._is_ours or not hasattr(torch.library, "register_fake"):
            implement(name, "Meta", self._infer)
        else:  # Its `infer` may run torch's operators, which then need the fake mode.
            torch.library.register_fake(f"infini::{name}", self._infer, lib=library)
        implement(name, "Autograd", self._differentiate)
        if self._returns and self._declaration.autocast:
            for key in _torch_probes.AUTOCAST_KEYS:
                implement(name, key, self._autocast)

    def _argument(self, parameter: Parameter) -> str:
        name, kind = parameter.name, parameter.kind
        if parameter.is_output:
            return f"Tensor({name}!){'?' if parameter.only_with else ''} {name}"
        if kind is Kind.OPERAND and self._splits_operands:
            return f"Tensor? {name}, Scalar? {name}_number"
        type_name = "Scalar" if kind is Kind.OPERAND and self._prefix == "Scalar" else _TYPES[kind]
        if parameter.mutated and (self._prefix == "update" or not parameter.only_with):
            type_name += f"({name}!)"
        return f"{type_name}{'?' if parameter.default is None or parameter.nullable else ''} {name}"

    def _values(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Torch leaves out trailing arguments that have their default."""
        rest, given = iter(args), {}
        for parameter, value in zip(self._parameters, rest, strict=False):
            if parameter.kind is Kind.OPERAND and self._splits_operands:
                number = next(rest)
                value = number if value is None else value
            given[parameter.name] = value
        declaration = self._declaration
        values = tuple(given.get(p.name, p.default) for p in declaration.parameters)
        if (prefix := _prefix(declaration, values)) != self._prefix:
            overload = _overload_name(prefix, not self._returns)
            raise ArgumentValueError(f"`{declaration.name}`: this call needs overload `{overload}`")
        return values

    def _padded(self, outputs: Sequence[torch.Tensor]) -> Any:
        absent = [outputs[0].new_empty(0) for _ in range(self._returns - len(outputs))]
        return as_returned([*outputs, *absent][: self._returns])

    def _run(self, *args: Any, **controls: Any) -> Any:
        result = _run_below_torch(self._operator, self._values(args), controls)
        return self._padded(result if isinstance(result, tuple) else (result,))

    def _infer(self, *args: Any, **controls: Any) -> Any:
        device, results = check(self._declaration, self._values(args))
        return self._padded([allocate(result, device) for result in results[: self._returns]])

    def _functionalize(
        self, mode: Any, overload: Any, types: Any, args: Sequence[Any], controls: Any
    ) -> Any:
        declaration, values = self._declaration, list(self._values(args))
        written = declaration.written(values)
        given = [values[position] for position in written if values[position] is not None]
        if all(written_views.base_of(tensor) is tensor for tensor in given):
            return mode.__torch_dispatch__(overload, types, args, controls)
        with mode:
            device, results = check(declaration, values)
            made = [allocate(result, device) for result in results[: self._returns]]
            for position, tensor in zip(declaration.outputs(values), made, strict=False):
                values[position] = tensor
            written_views.record(declaration.name, values, written, controls)
            return self._padded(made)

    def _call_again(self, args: Sequence[Any], controls: Mapping[str, Any]) -> Any:
        overload = getattr(getattr(torch.ops.infini, self._declaration.torch_name), self._name)
        return overload(*args, **controls)

    def _autocast(self, *args: Any, **controls: Any) -> Any:
        values = self._values(args)
        cast = autocast(self._declaration, values)
        converted = {id(old): new for old, new in zip(values, cast, strict=True)}
        with _torch_probes.without_autocast():
            return self._call_again([converted.get(id(value), value) for value in args], controls)

    def _differentiate(self, *args: Any, **controls: Any) -> Any:
        declaration, values = self._declaration, self._values(args)

        if not needs_gradient(declaration, values, not self._takes_outputs):
            with torch._C._AutoDispatchBelowAutograd():
                return self._call_again(args, controls)
        if declaration.differentiates_reference and not _has_rivals(declaration, values, controls):
            with _torch_probes.without_autocast():
                return self._padded(_new_results(declaration, values))
        if declaration.recorded is None:
            made = record(declaration, values, _call_below_autograd, Config(**controls))
            return self._padded(made if isinstance(made, tuple) else (made,))
        if controls.get("strict") and controls.get("implementation_index") not in (
            None,
            TORCH_SLOT,
        ):
            raise UnsupportedError(
                f"`{declaration.name}`: only slot 8 gives a gradient; pin it, or drop `strict`"
            )
        check_storage(declaration, values)
        check(declaration, values)
        if all(
            type(t) in (torch.Tensor, torch.nn.Parameter) for _, t in declaration.tensors(values)
        ):
            check_memory(declaration, values)
        with _torch_probes.without_autocast():
            return declaration.recorded(*values)


def define(declaration: Declaration, operator: _native.Operator) -> None:
    written_views.RUNNERS[declaration.name] = functools.partial(_run_below_torch, operator)
    prefixes = [""]
    if _lone_operand(declaration) >= 0:
        prefixes.append("Scalar")
    if any(p.mutated and p.only_with for p in declaration.parameters):
        prefixes.append("update")
    has_outputs = any(parameter.is_output for parameter in declaration.parameters)
    for prefix in prefixes:
        for takes_outputs in (False, True) if has_outputs else (False,):
            _Overload(declaration, operator, prefix, takes_outputs).register()
