"""Holds each way of running a case to the reference, from the same starting state."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from infini.ops._bench.job import Tolerance
from infini.ops._cases import judging
from infini.ops._cases.accuracy import comparable
from infini.ops.declare._call import Call
from infini.ops.declare._dtypes import is_integral


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if is_integral(tensor.dtype):
        return tensor.cpu().double()
    return tensor if tensor.element_size() >= 4 else comparable(tensor).float()


class Judge:
    def __init__(self, call: Call, tolerance: Tolerance | None) -> None:
        self._call, self._tolerance = call, tolerance
        self._judge = judging.Judge(call)
        self._expected = self._judge.expected
        # What the call also reads must be put back before each run.
        self._saved = {
            position: tensor.clone()
            for position, tensor in zip(call.written, call._written_tensors, strict=True)
            if position not in call._returned
            or sum(argument is tensor for argument in call.arguments) > 1
        }

    def reset(self) -> None:
        for position, expected in zip(self._call.written, self._expected, strict=True):
            if position in self._saved:
                self._call.arguments[position].copy_(self._saved[position])
            else:
                judging.poison(self._call.arguments[position], expected.values)

    def check(self, run: Callable[[], object]) -> tuple[str | None, float | None]:
        """What is wrong, if anything, and the highest relative error if that is finite."""
        self.reset()
        run()
        found = None if self._tolerance else self._judge.fault(self._call._written_tensors)
        fault, errors = found and found[1], []
        for written, expected in zip(self._call._written_tensors, self._expected, strict=True):
            actual, wanted = _widened(written), _widened(expected.values)
            difference = torch.where(actual == wanted, 0, actual - wanted)
            size = wanted.abs().nan_to_num_(0, 0).norm().clamp_min(1e-30)
            errors.append(float(difference.norm() / size))
            if self._tolerance and not fault:
                fault = self._outside_tolerance(actual, wanted, *self._tolerance)
        return fault, max(errors, default=0.0) if all(map(math.isfinite, errors)) else None

    @staticmethod
    def _outside_tolerance(
        actual: torch.Tensor, wanted: torch.Tensor, atol: float, rtol: float
    ) -> str | None:
        wrong = int((~torch.isclose(actual, wanted, rtol, atol, equal_nan=True)).sum())
        if wrong == 0:
            return None
        return (
            f"wrong result: {wrong} of {actual.numel()} elements are outside the case's "
            f"`tolerance` (atol {atol:g}, rtol {rtol:g})"
        )
