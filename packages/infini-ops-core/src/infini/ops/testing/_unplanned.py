"""Checks a slot of an ATen overload that has no plans, and so only returns its results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import infini.ops as ops
from infini.ops._cases.accuracy import Expected, tolerance
from infini.ops._config import Config
from infini.ops._errors import UnsupportedError, describe
from infini.ops.declare._declaration import Declaration
from infini.ops.declare._inference import map_tensors
from infini.ops.testing._subjects import Subject


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, values)
    return found


def _faults(declaration: Declaration, got: Sequence[Any], wanted: Sequence[Any]) -> Iterator[str]:
    actual, expected = _tensors(got), _tensors(wanted)
    if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
        yield "its results have other shapes or dtypes than torch's"
    elif declaration.substitutes() is not None:  # Random draws cannot be compared.
        for one, other in zip(actual, expected, strict=True):
            allowed = tolerance(declaration.accuracy, other.dtype)
            if count := Expected(other, allowed).count_wrong(one.cpu()):
                yield f"wrong result: {count} of {one.numel()} elements differ from torch's"


def fault_of(subject: Subject, declaration: Declaration, values: Sequence[Any]) -> str | None:
    """Raises `UnsupportedError` if the slot declines the call."""
    on_host = map_tensors(torch.Tensor.clone, values)
    on_device = map_tensors(lambda tensor: tensor.to(subject.device, copy=True), values)
    expected = declaration.reference(*on_host)
    operator = getattr(ops, subject.operator.partition(".")[0])
    config = Config(implementation_index=subject.index, strict=True)
    try:
        made = operator(**dict(zip(declaration.positions, on_device, strict=True)), config=config)
    except UnsupportedError:
        raise
    except Exception as error:
        return f"raised {describe(error)}"
    # With the inputs, which some operators change.
    return next(_faults(declaration, [made, on_device], [expected, on_host]), None)
