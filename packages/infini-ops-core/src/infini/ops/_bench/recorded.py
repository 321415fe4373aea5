"""The jobs that `bench` makes from recorded calls."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from infini.ops._bench.files.workload import RecordedCall, TensorLayout, read_workload
from infini.ops._bench.job import Job, Tensors
from infini.ops._bench.workloads import completed, label_of
from infini.ops._cases.operands import with_valid_values
from infini.ops._config import Config
from infini.ops._errors import ArgumentValueError
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._binding import bind
from infini.ops.declare._call import Call


def random_like(call: RecordedCall, tensors: Tensors) -> list[Any]:
    """Of every parameter."""

    def build(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(build, value))
        if not isinstance(value, TensorLayout):
            return value
        buffer = tensors.random((value.elements,), value.dtype)
        buffer = buffer.cpu() if value.on_host and tensors.are_real else buffer
        return buffer.as_strided(value.shape, value.strides, value.offset)

    given = {name: build(value) for name, value in call.arguments.items()}
    values = completed(call.declaration, bind(call.declaration, (), given), tensors.device)
    if not tensors.are_real:
        return values
    canonical = with_valid_values(Call(call.declaration, values, Config())).arguments
    return [*canonical, *values[len(canonical) :]]


def _job(call: RecordedCall, device: str) -> Job:
    name, layouts = call.declaration.name, []
    for parameter in call.declaration.parameters:
        value = None if parameter.is_output else call.arguments.get(parameter.name)
        items = value if isinstance(value, list) else [value]
        layouts += [item for item in items if isinstance(item, TensorLayout)]
    label = label_of(name, layouts[0].dtype, [each.shape for each in layouts]) if layouts else name
    document = {"run_id": label, "config": {"operator": name, "device": device}}
    job = Job(label, document, call.label, operator=name, device=device, slot=call.slot)
    return dataclasses.replace(
        job, values=functools.partial(random_like, call), switches=call.switches
    )


def recorded_jobs(path: Path, operators: Sequence[str], device: str | None) -> list[Job]:
    """`device` replaces the calls' own."""
    calls, problems = read_workload(path)
    wanted = {declaration.name for declaration in REGISTRY.declarations(operators)}
    calls = [call for call in calls if not operators or call.declaration.name in wanted]
    if not calls:
        raise ArgumentValueError(f"{path} holds no call of {', '.join(operators)}")
    bad = [Job(path.name, {"run_id": path.stem}, "Not timed", problem) for problem in problems]
    return [_job(call, device or call.device_type) for call in calls] + bad
