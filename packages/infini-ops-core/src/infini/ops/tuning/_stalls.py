"""What a new shape costs a candidate that builds something for each, as cuDNN's attention does."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

import torch

from infini.ops._cases.operands import copies_values, with_valid_values
from infini.ops._errors import InfiniOpsError
from infini.ops._registry.platform import Platform
from infini.ops._registry.slot import Candidate
from infini.ops.declare._call import Call
from infini.ops.declare._checking import check
from infini.ops.declare._inference import map_tensors
from infini.ops.declare._sizes import span_bytes
from infini.ops.tuning._entry import Outcome
from infini.ops.tuning._signature import signature

# A shorter wait is noise, or is made up for within a few calls.
_LEAST_SECONDS = 1e-3

_tried: set[int] = set()


def _shortened(tensor: torch.Tensor, dims: Sequence[int], by: int) -> torch.Tensor:
    """In the same memory. It is dense if `tensor` is."""
    shape, strides = list(tensor.shape), list(tensor.stride())
    for dim in dims:
        shape[dim] -= by
    if span_bytes(tensor) == tensor.numel() * tensor.element_size() and 0 not in strides:
        step = 1
        for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)):
            strides[dim], step = step, step * shape[dim]
    return tensor.as_strided(shape, strides)


def _resized(call: Call, size: int, place: int | None, by: int) -> Call:
    """With `by` fewer wherever a tensor has that size: at `place` from its end, or anywhere."""

    def shorten(value: torch.Tensor) -> torch.Tensor:
        dims = [d for d in range(-value.dim(), 0) if value.shape[d] == size and place in (None, d)]
        return _shortened(value, dims, by) if dims else value

    declaration = call.declaration
    arguments = tuple(
        value if parameter.is_weight else map_tensors(shorten, [value])[0]
        for parameter, value in zip(declaration.canonical, call.arguments, strict=True)
    )
    allocating_only = [None] * (len(declaration.parameters) - len(arguments))
    return call._resized(arguments, check(declaration, [*arguments, *allocating_only])[1])


def _varying_size(call: Call) -> tuple[int, int | None] | None:
    """The first size that varies at run time, and where it lies."""
    places: dict[tuple[int, int], None] = {}
    for parameter, tensor in call.declaration.tensors(call.arguments):
        dims = () if parameter.is_weight else range(parameter.is_paged - tensor.dim(), 0)
        sizes = [(tensor.shape[dim], dim) for dim in dims if tensor.shape[dim] > 2]
        places |= dict.fromkeys(sorted(sizes, key=lambda pair: -pair[0]))
    for size, place in places:
        for where in (place, None):
            with contextlib.suppress(InfiniOpsError):
                near, far = (signature(_resized(call, size, where, by)) for by in (1, 2))
                if near in (signature(call), far):
                    return size, where
    return None


def _new_shapes(call: Call) -> Iterator[Call]:
    """Shorter calls on its tensors that no tuning has run: candidates may share what they build."""
    if any(copies_values(call, *pair) for pair in call.declaration.tensors(call.arguments)):
        return
    size, place = _varying_size(call) or (1, None)
    for by in range(size):
        try:
            other = _resized(call, size, place, by) if by else call
        except InfiniOpsError:
            continue
        tensors = call.declaration.tensors(other.arguments)
        key = hash((call.operator, *((t.shape, t.dtype, t.device) for _, t in tensors)))
        if key not in _tried:
            _tried.add(key)
            if by:
                yield other


def _stall(candidate: Candidate, call: Call, platform: Platform) -> float | None:
    """How much longer the host takes the first time. `None` if it does not take the call."""
    call, times = with_valid_values(call), []
    for _ in ("first", "again"):
        started = time.perf_counter()
        prepared = candidate.slot.prepare(call, candidate.variant)
        if isinstance(prepared, str):
            return None
        try:
            prepared.plan(call, platform.placement).repeat([call.arguments], 1)
        except Exception:
            return None  # The call itself would say so.
        times.append(time.perf_counter() - started)
    extra = times[0] - times[1]
    return extra if extra > max(_LEAST_SECONDS, times[1]) else 0.0


def find_stalls(
    call: Call, candidates: Mapping[Outcome, Candidate], platform: Platform
) -> Iterator[tuple[Outcome, float]]:
    """Of `candidates`, best first, until one has none. It spoils the call's tensors.

    What is loaded only once delays one of two new shapes, and a stall delays both.
    """
    shapes = _new_shapes(call)
    for name, candidate in candidates.items() if len(candidates) > 1 else ():
        if candidate.slot.compiles:  # For the kind of a shape, never for its sizes.
            return
        stalls = (_stall(candidate, other, platform) for other in itertools.islice(shapes, 2))
        first = next(stalls, 0.0)
        if first is None:  # A variant for these sizes alone.
            continue
        if not (least := first and min(first, next(stalls, first) or 0)):
            return
        yield name, least
