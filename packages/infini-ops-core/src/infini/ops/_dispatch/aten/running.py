"""Runs an ATen overload under our rules for outputs. Dynamo traces this module.

Torch's `out=` overloads resize an output of the wrong shape, or overrun it, and a few
(`fft_ihfft2`, `binary_cross_entropy`) leave wrong values in a right one. So the allocating twin
runs, and its result is copied, unless the operator is pointwise. Once that has shown a call's
outputs to fit, the router lets any sound overload write them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops import _native, _torch_probes
from infini.ops._dispatch.aten.schemas import Argument, Overload
from infini.ops._dispatch.torch_library import as_returned
from infini.ops._errors import ArgumentValueError, UnsupportedError
from infini.ops.declare._checking import check_output
from infini.ops.declare._declaration import Result

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _call(
    operator: Any, arguments: Sequence[Argument], values: Sequence[Any], **kwargs: Any
) -> Any:
    args = []
    for argument, value in zip(arguments, values):  # noqa: B905
        if argument.keyword is None:
            args.append(value)
        else:
            kwargs[argument.keyword] = value
    return operator(*args, **kwargs)


def allocate(overload: Overload, inputs: list[Any]) -> Any:
    return _call(overload.allocating, overload.twin_inputs, inputs)


def may_write(overload: Overload, outputs: Sequence[Tensor], dtypes: Sequence[Any]) -> bool:
    """Whether its `out=` overload may, given outputs of the right shapes for these results."""
    if overload.is_pointwise or not overload.writes_on:
        return overload.is_pointwise
    return [output.dtype for output in outputs] == list(dtypes) and all(
        output.is_contiguous() and output.device.type in overload.writes_on for output in outputs
    )


def run(
    overload: Overload,
    inputs: list[Any],
    outputs: list[Any],
    is_traced: bool,
    compute: Callable[[], Any] | None = None,
    dtypes: list[Any] | None = None,
) -> Any:
    """`compute` stands in for the twin. `dtypes` gets those of the results that are copied."""
    given = [output for output in outputs if output is not None]
    if not given:
        return allocate(overload, inputs) if compute is None else compute()
    read, written = tensors_in(inputs), tensors_in(given)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in read + written):
        raise UnsupportedError(
            "it is not differentiable with an output given, but a tensor requires grad; omit "
            "that, or call it under `torch.no_grad()`"
        )
    if (
        not is_traced
        and has_own_memory(read + written)
        and _is_apart(written, read)
        and overload.is_pointwise
        and compute is None
        and len(given) == len(outputs)
        and _is_broadcast_of(read, written)
    ):
        _call(overload.writing, overload.inputs + overload.outputs, inputs + outputs)
        return as_returned(outputs)
    with _without_autocast(written[0].device, is_traced) if written else contextlib.nullcontext():
        if compute is None:
            results = compute_aside(overload, inputs, outputs)
        else:
            results = list(compute()) if len(outputs) > 1 else [compute()]
    sources = []
    for index, output in enumerate(outputs):
        if output is not None:
            made = tensors_in([results[index]])
            _check_outputs(overload.outputs[index].name, tensors_in([output]), made)
            sources += made
    for target, source in zip(written, sources):  # noqa: B905
        target.copy_(source)
        if dtypes is not None:
            dtypes.append(source.dtype)
    return as_returned([results[i] if out is None else out for i, out in enumerate(outputs)])


def has_own_memory(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.is_meta:
            return False
    return not any(probe() for probe in _torch_probes.interception_probes)


def _is_apart(written: list[Tensor], read: list[Tensor]) -> bool:
    """False if an output is exactly an input."""
    overlap = _native.overlap(written, read)
    if overlap == "partial":
        raise ArgumentValueError(
            "an output overlaps itself or another argument in memory; pass a separate tensor"
        )
    return overlap == "none"


def _is_broadcast_of(read: Sequence[Tensor], written: Sequence[Tensor]) -> bool:
    """Whether every output surely has the shape that the inputs broadcast to."""
    shape = written[0].shape
    if any(tensor.shape != shape for tensor in written[1:]):
        return False
    others = [tensor.shape for tensor in read if tensor.shape != shape]
    return len(others) < len(read) and all(
        len(other) <= len(shape)
        and all(size in (1, full) for size, full in zip(other[::-1], shape[::-1], strict=False))
        for other in others
    )


def _without_autocast(device: torch.device, is_traced: bool) -> Any:
    if not is_traced:
        return _torch_probes.without_autocast()
    is_on = torch._C._is_any_autocast_enabled()
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def compute_aside(overload: Overload, inputs: list[Any], outputs: list[Any]) -> list[Any]:
    first = outputs[0]
    options = {"dtype": first.dtype, "device": first.device} if overload.is_factory else {}
    made = _call(overload.allocating, overload.twin_inputs, inputs, **options)
    if len(outputs) > 1:
        return list(made)
    for position, argument in enumerate(overload.inputs):
        # A reduction with no `dtype` of its own computes in its output's.
        if argument.name == "dtype" and inputs[position] is None and made.dtype != first.dtype:
            inputs = [*inputs[:position], first.dtype, *inputs[position + 1 :]]
            made = _call(overload.allocating, overload.twin_inputs, inputs)
    return [made]


def _check_outputs(name: str, given: Sequence[Tensor], made: Sequence[Tensor]) -> None:
    if len(given) != len(made):
        raise ArgumentValueError(
            f"`{name}` has {len(given)} tensors, but the result has {len(made)}; pass that many, "
            f"or omit `{name}`"
        )
    for target, source in zip(given, made):  # noqa: B905
        check_output(name, target, Result(source.shape, source.dtype, convertible=True))
        if target.device != source.device:
            raise ArgumentValueError(
                f"`{name}` is on device {target.device}, but the result is on {source.device}; "
                "move it there"
            )
