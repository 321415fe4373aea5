"""One tuning: gathers the candidates, checks them, and times those that are right."""

from __future__ import annotations

import itertools
import time

import torch

from infini.ops import _torch_probes
from infini.ops._cases.operands import Operands, compacted, copies_values, with_cold_weights
from infini.ops._config import TORCH_SLOT
from infini.ops._registry.platform import Platform
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Parameter
from infini.ops.declare._inference import map_tensors
from infini.ops.declare._sizes import span_bytes
from infini.ops.tuning import _replay
from infini.ops.tuning._candidates import offered, requested
from infini.ops.tuning._entry import Entry, name_of
from infini.ops.tuning._race import race
from infini.ops.tuning._sampler import Runs, Sampler
from infini.ops.tuning._stalls import find_stalls
from infini.ops.tuning._verification import find_faults

MEMORY_BUDGET = 4 << 30

# Smaller weights take less time to read than a launch does, cached or not.
_MIN_COLD_BYTES = 1 << 20


def _weight_copies(call: Call, platform: Platform) -> tuple[int, int]:
    """How many copies of the weights overflow the cache, and the bytes in each."""
    tensors = call.declaration.tensors(call.arguments)
    size = sum(span_bytes(tensor) for parameter, tensor in tensors if parameter.is_weight)
    if size < _MIN_COLD_BYTES:
        return 1, size
    return -(-2 * platform.runtime.cache_bytes(call.device) // size), size


def measurable(call: Call) -> Call | None:
    """The call as it is tuned, with no more memory than that needs, if it can be."""
    declaration = call.declaration
    substitutes = declaration.substitutes(*call.arguments)
    if substitutes is None:
        return None

    def compact(parameter: Parameter, value: object) -> object:
        return map_tensors(
            lambda t: t if copies_values(call, parameter, t) else compacted(t), [value]
        )[0]

    given = zip(declaration.canonical, call.arguments, strict=True)
    return call._with([compact(p, substitutes.get(p.name, value)) for p, value in given])


def memory_needed(call: Call, platform: Platform) -> int:
    """The stand-ins, the reference's fp32 copy of each, and its result."""
    total = 0
    for parameter, tensor in call.declaration.tensors(call.arguments):
        widened = tensor.numel() * max(4, tensor.element_size())
        total += span_bytes(tensor) + widened * (2 if call._writes(parameter) else 1)
    copies, size = _weight_copies(call, platform)
    return total + (copies - 1) * size


def tune(call: Call, platform: Platform, runs: Runs, thorough: bool) -> Entry:
    """Takes a `measurable` call. Never touches the caller's tensors or torch's generators."""
    with (
        platform.runtime.measuring(call.device),
        torch.no_grad(),
        _torch_probes.without_autocast(),
    ):
        needed = 2 * memory_needed(call, platform)
        if not platform.runtime.has_memory(call.device, needed):
            raise MemoryError(f"tuning needs {needed / 2**30:.1f} GiB free on {call.device}")
        operands = Operands(call)
        stand_in = call._with(operands.trials()[0])
        if found := platform.search(call):
            field, runs = requested(stand_in, *found), runs.under(found[1])
        else:
            field = offered(stand_in, platform, thorough)
        candidates = field.candidates
        faults = field.failures | find_faults(stand_in, operands, candidates, platform.placement)
        sets = with_cold_weights(call, stand_in.arguments, _weight_copies(call, platform)[0])
        operand_sets = itertools.cycle(sets)
        # Allocating slows a candidate that the host limits, and none that the device does.
        timed = stand_in._allocating()
        is_apart = platform.runtime.hold(call.device, 0)
        samplers = {
            name: Sampler(
                candidate.plan(timed, platform.placement),
                operand_sets,
                platform,
                runs,
                is_apart and not candidate.slot.implementation.synchronizes,
            )
            for name, candidate in candidates.items()
            if name not in faults
        }
        trusted = map(
            name_of, [*platform.defaults(call.operator), platform.slot(call.operator, TORCH_SLOT)]
        )
        favourite = next((name for name in trusted if name in samplers), None)
        eager, in_graph = race(samplers, favourite, runs.samples) if samplers else ({}, {})
        faults |= {name: sampler.fault for name, sampler in samplers.items() if sampler.fault}
        ranked = {name: candidates[name] for name in eager if name not in faults}
        in_graph = {name: in_graph[name] for name in in_graph if is_apart and name in ranked}
        if _replay.is_alone():
            in_graph = _replay.settled(in_graph, samplers, len(sets))
        else:
            field.is_partial |= bool(_replay.contenders(in_graph)) and not thorough
        stalls = dict(find_stalls(stand_in, ranked, platform))
    ranking = [
        name._replace(seconds=_rounded(eager[name]), shape_seconds=_rounded(stalls.get(name)))
        for name in sorted(ranked, key=stalls.__contains__)
    ]
    return Entry(
        round(time.time(), 3),
        tuple(ranking),
        tuple(name._replace(reason=reason[:300]) for name, reason in faults.items()),
        field.is_partial,
        tuple(name._replace(seconds=_rounded(seconds)) for name, seconds in in_graph.items()),
    )


def _rounded(seconds: float | None) -> float | None:
    return seconds and float(f"{seconds:.4g}")
