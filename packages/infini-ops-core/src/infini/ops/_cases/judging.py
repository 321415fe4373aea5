"""Whether what a call wrote is right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops._cases.accuracy import Expected, comparable, is_coarse, tolerance
from infini.ops._errors import ArgumentValueError
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Accuracy
from infini.ops.declare._dtypes import FLOATS, SIGNED_TWINS, is_integral, is_packed
from infini.ops.declare._inference import map_tensors

# Pairs of nearby inputs. Each leaves an element that is at a boundary unexplained at most 3 in 4.
_PAIRS = 24
_PAIRS_FOR_HALF = 4
_MANY = 64
_INDEX_DTYPES = (torch.int32, torch.int64)


def poison(output: Tensor, expected: Tensor) -> None:
    """Makes every element of it wrong."""
    if is_integral(output.dtype) or is_packed(output.dtype):
        dtype = torch.uint8 if is_packed(output.dtype) else output.dtype
        dtype = SIGNED_TWINS.get(dtype, dtype)
        output.view(dtype).copy_(~expected.view(dtype))
    else:
        output.fill_(float("nan"))


def are_distinct(indices: Tensor, dim: int) -> bool:
    return indices.dim() == 0 or bool(indices.sort(dim).values.diff(dim=dim).all())


def _tied(actual: Tensor, expected: Tensor, source: Tensor) -> Iterator[Tensor]:
    """For each dimension of `source` that both could index: where they find equal values."""
    for dim in range(source.dim()):
        both = [t.unsqueeze(dim) if t.dim() < source.dim() else t for t in (actual, expected)]
        shape, size = both[0].shape, source.shape[dim]
        if (
            shape[:dim] + shape[dim + 1 :] == source.shape[:dim] + source.shape[dim + 1 :]
            and len(shape) == source.dim()
            and all(((t >= 0) & (t < size)).all() for t in both)
            and (are_distinct(both[0], dim) or not are_distinct(both[1], dim))
        ):
            got, wanted = (comparable(source).gather(dim, t.long()) for t in both)
            yield ((got == wanted) | (got.isnan() & wanted.isnan())).view(actual.shape)


class Judge:
    """Runs the reference on a call's tensors, and holds any number of results to it.

    An 8-bit or integer result may fall on either side of a boundary. It is right if the reference
    gives it for inputs that are within tolerance of the call's.
    """

    def __init__(self, call: Call, rounding: str | None = None) -> None:
        """`rounding` is that of the device which is judged, if it is not the call's."""
        self._call, declaration = call, call.declaration
        self._rounding = call._rounding if rounding is None else rounding
        self._parameters = [declaration.parameters[position] for position in call.written]
        self._arguments: Sequence[Any] = call.arguments
        results = declaration.reference(*call.arguments)
        computed = dict(zip(call._returned, call.results, strict=True))
        self.expected: list[Expected] = []
        for position, result in zip(call.written, results, strict=True):
            tensor = call.arguments[position]
            if result.shape != tensor.shape:
                raise ArgumentValueError(
                    f"`{call.operator}`: its reference gives shape {list(result.shape)} for "
                    f"`{declaration.parameters[position].name}` of {list(tensor.shape)}"
                )
            dtypes = computed.get(position, tensor).dtype, tensor.dtype
            allowed = tolerance(declaration.accuracy, *dtypes, rounding=self._rounding)
            by_row = declaration.accuracy is Accuracy.ATTENTION
            self.expected.append(Expected(result.to(tensor.dtype), allowed, by_row))
        if any(map(self._has_leeway, range(len(results)))):
            changed = [call.arguments[i] for i in call.written if i not in call._returned]
            self._arguments = map_tensors(
                lambda t: t.clone() if any(t is other for other in changed) else t, call.arguments
            )

    def _is_near_enough(self, index: int) -> bool:
        """Whether the results of nearby inputs count."""
        dtype = self.expected[index].values.dtype
        if dtype in _INDEX_DTYPES:
            return self._parameters[index].any_tie
        return is_coarse(dtype) and self._call.declaration.accuracy is not Accuracy.EXACT

    def _has_leeway(self, index: int) -> bool:
        is_float = self.expected[index].values.dtype in FLOATS
        return self._is_near_enough(index) or (is_float and self._call.declaration.rounds_midway)

    def fault(self, written: Sequence[Tensor]) -> tuple[str, str] | None:
        """The name of the first that is wrong, and how."""
        for index, (parameter, actual) in enumerate(zip(self._parameters, written, strict=True)):
            if parameter.judge is not None:
                arguments = list(self._call.arguments)
                for position, tensor in zip(self._call.written, written, strict=True):
                    arguments[position] = tensor
                finished = self._call._with(arguments)
                if problem := parameter.judge(finished, actual, self.expected[index].values):
                    return parameter.name, f"wrong result: {problem}"
                continue
            count = self.expected[index].count_wrong(actual)
            if count and self._has_leeway(index):
                count = self._count_unexplained(index, actual)
            if count:
                total = actual.numel()
                problem = f"{count} of {total} elements differ from the reference"
                return parameter.name, f"wrong result: {problem}"
        return None

    def _inputs(self) -> list[Tensor]:
        tensors = self._call.declaration.tensors(self._arguments)
        return [tensor for parameter, tensor in tensors if not parameter.is_output]

    def _rerun(self, index: int, change: float, seed: int) -> Tensor | None:
        """In at least fp32, with each input's elements changed by up to that share."""
        inputs, generator = self._inputs(), torch.Generator().manual_seed(seed)

        def moved(tensor: Tensor) -> Tensor:
            if tensor.dtype not in FLOATS or not any(tensor is other for other in inputs):
                return tensor
            if not change:
                return tensor.float()
            noise = torch.rand(tensor.shape, generator=generator, device="cpu").mul_(2).sub_(1)
            return tensor.float() * noise.mul_(change).add_(1).to(tensor.device)

        try:
            result = self._call.declaration.reference(*map_tensors(moved, self._arguments))[index]
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None  # It takes only the dtypes that it was given.
        expected = self.expected[index].values
        return result.to(expected.dtype) if result.shape == expected.shape else None

    def _count_unexplained(self, index: int, actual: Tensor) -> int:
        expected = self.expected[index]
        wrong = expected.wrong(actual)
        if (widened := self._rerun(index, 0, 0)) is not None:
            wrong &= expected.like(widened).wrong(actual)
        if not self._is_near_enough(index):
            return int(wrong.sum())
        if actual.dtype in _INDEX_DTYPES:
            if are_distinct(expected.values, -1) and not are_distinct(actual, -1):
                return int(expected.wrong(actual).sum())
            for source in self._inputs():
                for is_tied in _tied(actual, expected.values, source.to(actual.device)):
                    wrong &= ~is_tied
        return self._count_far(index, actual, wrong)

    def _count_far(self, index: int, actual: Tensor, wrong: Tensor) -> int:
        """Of `wrong`, those that no nearby input gives."""
        floats = [tensor.dtype for tensor in self._inputs() if tensor.dtype in FLOATS]
        accuracy, expected = self._call.declaration.accuracy, self.expected[index].values
        change = tolerance(accuracy, torch.float32, *floats, rounding=self._rounding)
        if actual.is_floating_point() and not is_packed(actual.dtype):
            wrong &= Expected(expected.float(), change).wrong(actual.float())
        got, at_first = comparable(actual), int(wrong.sum())
        least = most = comparable(expected)
        for pair in range(_PAIRS if floats else 0):
            count = int(wrong.sum())
            if count == 0 or (pair >= _PAIRS_FOR_HALF and count > max(_MANY, at_first / 2)):
                break
            for sign in (1, -1):
                if (nearby := self._rerun(index, sign * change, pair)) is None:
                    return count
                nearby = comparable(nearby)
                if actual.dtype in _INDEX_DTYPES:
                    wrong &= got != nearby
                else:
                    least, most = least.minimum(nearby), most.maximum(nearby)
                    wrong &= ~((got >= least) & (got <= most))
        return int(wrong.sum())
