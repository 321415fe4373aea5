"""`torch.ops.infini`: the way in for tracers, modes and tensor subclasses.

`name` is functional. `name.out` mutates and returns nothing, since an aliased return does not
compile. Where an operand may be a number, `Scalar` and `Scalar_out` take that case.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from infini.ops import _native
from infini.ops._config import Config, resolve_config
from infini.ops._errors import ArgumentValueError, UnsupportedError
from infini.ops._operators.checking import allocate, check, check_storage
from infini.ops._operators.declaration import REQUIRED, Declaration, Kind, Parameter

_LIBRARY = torch.library.Library("infini", "DEF")  # type: ignore[no-untyped-call,unused-ignore]
_CONTROLS = "*, bool auto_select=True, int? implementation_index=None, bool strict=False"
_TYPES = {
    Kind.TENSOR: "Tensor",
    Kind.TENSORS: "Tensor[]",
    Kind.OPERAND: "Tensor",
    Kind.NUMBER: "Scalar",
    Kind.INTEGER: "int",
    Kind.FLAG: "bool",
    Kind.TEXT: "str",
    Kind.DTYPE: "ScalarType",
}


def _overload_name(scalar: bool, mutating: bool) -> str:
    if scalar:
        return "Scalar_out" if mutating else "Scalar"
    return "out" if mutating else "default"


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
    scalar = False
    inputs: list[Any] = []
    outputs: list[Any] = []
    for index, parameter in enumerate(declaration.parameters):
        (outputs if parameter.kind is Kind.OUTPUT else inputs).append(values[index])
        if parameter.kind is Kind.OPERAND and not isinstance(values[index], torch.Tensor):
            scalar = True
    mutating = outputs[0] is not None
    overload = getattr(getattr(torch.ops.infini, name), _overload_name(scalar, mutating))
    keywords = {
        "auto_select": bool(config.auto_select),
        "implementation_index": config.implementation_index,
        "strict": bool(config.strict),
    }
    if not mutating:
        return overload(*inputs, **keywords)
    overload(*values, **keywords)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Overload:
    def __init__(
        self, declaration: Declaration, operator: _native.Operator, scalar: bool, mutating: bool
    ) -> None:
        self._declaration, self._operator = declaration, operator
        self._scalar, self._mutating = scalar, mutating
        self._name = _overload_name(scalar, mutating)
        self._parameters = [p for p in declaration.parameters if mutating or not p.is_output]

    def register(self) -> None:
        declaration = self._declaration
        name = declaration.name + ("" if self._name == "default" else f".{self._name}")
        arguments = ", ".join(map(self._argument, self._parameters))
        returns = ", ".join("Tensor" for _ in declaration.output_positions if not self._mutating)
        library: Any = _LIBRARY
        library.define(f"{name}({arguments}, {_CONTROLS}) -> ({returns})")
        library.impl(name, self._run, "CompositeExplicitAutograd")
        library.impl(name, self._infer, "Meta")
        library.impl(name, self._refuse_gradients, "Autograd")

    def _argument(self, parameter: Parameter) -> str:
        if parameter.is_output:
            return f"Tensor({parameter.name}!) {parameter.name}"
        is_number = self._scalar and parameter.kind is Kind.OPERAND
        type_name = "Scalar" if is_number else _TYPES[parameter.kind]
        text = f"{type_name}{'?' if parameter.default is None else ''} {parameter.name}"
        if self._mutating or parameter.default is REQUIRED:
            return text
        return f"{text}={parameter.default!r}"

    def _values(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Torch leaves out trailing arguments that have their default."""
        given = {p.name: value for p, value in zip(self._parameters, args, strict=False)}
        return tuple(given.get(p.name, p.default) for p in self._declaration.parameters)

    def _run(self, *args: Any, **controls: Any) -> Any:
        values = self._values(args)
        check_storage(self._declaration, values)
        config = Config(**controls) if controls else None
        result = _native.call_below_torch(self._operator, values, config)
        return None if self._mutating else result

    def _infer(self, *args: Any, **controls: Any) -> Any:
        device, results = check(self._declaration, self._values(args))
        if self._mutating:
            return None
        outputs = tuple(allocate(result, device) for result in results)
        return outputs[0] if len(outputs) == 1 else outputs

    def _refuse_gradients(self, *args: Any, **controls: Any) -> Any:
        name = self._declaration.name
        for parameter, tensor in self._declaration.tensors(self._values(args)):
            if tensor.requires_grad and torch.is_grad_enabled():
                raise UnsupportedError(
                    f"`{name}` is not differentiable, but `{parameter.name}` requires grad; call "
                    "it under `torch.no_grad()`, or detach the tensor"
                )
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise UnsupportedError(
                    f"`{name}` is not differentiable, but `{parameter.name}` has a forward-mode "
                    "tangent; pass its primal"
                )
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(getattr(torch.ops.infini, name), self._name)(*args, **controls)


def define(declaration: Declaration, operator: _native.Operator) -> None:
    has_operand = any(parameter.kind is Kind.OPERAND for parameter in declaration.parameters)
    for scalar in (False, True) if has_operand else (False,):
        for mutating in (False, True):
            _Overload(declaration, operator, scalar, mutating).register()
