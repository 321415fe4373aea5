"""The jobs that `bench` makes without files: from the declarations, and from a model's sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from infini.ops._bench.devices import choose_platform
from infini.ops._bench.files.workload import RecordedCall, TensorLayout
from infini.ops._bench.job import Job, Tensors
from infini.ops._bench.model import Source
from infini.ops._bench.model_calls import benchmark_calls
from infini.ops._bench.model_cases import model_cases
from infini.ops._bench.workloads import case_label, completed, label_of, values_of
from infini.ops._cases.operands import with_valid_values
from infini.ops._cases.values import sampled_calls
from infini.ops._config import Config
from infini.ops._errors import ArgumentValueError
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._binding import bind
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Case, Declaration
from infini.ops.declare._inference import map_tensors

_MAX_SAMPLES = 8


def _job(
    label: str, operator: str, values: Callable[[Tensors], list[Any]], device: torch.device
) -> Job:
    document = {"run_id": label, "config": {"operator": operator, "device": str(device)}}
    return Job(label, document, operator=operator, values=values, device=str(device))


def _of_case(case: Case, device: torch.device) -> Job:
    return _job(case_label(case), case.operator, functools.partial(values_of, case), device)


def _random_like(call: RecordedCall, tensors: Tensors) -> list[Any]:
    given = {
        name: tensors.random(v.shape, v.dtype, v.strides) if isinstance(v, TensorLayout) else v
        for name, v in call.arguments.items()
    }
    values = bind(call.declaration, (), given)
    if not tensors.are_real:
        return values
    return list(with_valid_values(Call(call.declaration, values, Config())).arguments)


def _of_call(call: RecordedCall, device: torch.device) -> Job:
    return _job(call.label, call.declaration.name, functools.partial(_random_like, call), device)


def _moved(declaration: Declaration, values: list[Any], tensors: Tensors) -> list[Any]:
    moved = map_tensors(lambda tensor: tensor.to(tensors.device, copy=True), values)
    return completed(declaration, moved, tensors.device)


def _of_samples(declaration: Declaration, device: torch.device) -> Iterator[Job]:
    is_half = device.type != "cpu" and torch.bfloat16 in declaration.dtypes
    dtype = torch.bfloat16 if is_half else declaration.dtypes[0]
    for number, values in enumerate(sampled_calls(declaration, dtype)[:_MAX_SAMPLES], 1):
        shapes = [tuple(tensor.shape) for _, tensor in declaration.tensors(values)]
        label = label_of(declaration.name, dtype, shapes, f"sample {number}")
        yield _job(label, declaration.name, functools.partial(_moved, declaration, values), device)


def declared_cases(declarations: Sequence[Declaration], device: torch.device) -> list[Case]:
    return [case for d in declarations if d.cases for case in d.cases(device)]


def declared_jobs(operators: Sequence[str], model: Source | None, device: str | None) -> list[Job]:
    """An operator with no cases gets its samples, if it is asked for or is another package's."""
    chosen, declarations = choose_platform(device).device, REGISTRY.declarations(operators)
    names = {declaration.name for declaration in declarations}
    if model is not None:
        jobs = [
            _of_case(c, chosen) for c in (model_cases(model.dense, chosen) if model.dense else ())
        ]
        labels = {job.label for job in jobs}
        jobs += [
            _of_call(c, chosen) for c in benchmark_calls(model, chosen) if c.label not in labels
        ]
        jobs = [job for job in jobs if job.operator in names]
    else:
        jobs = [_of_case(case, chosen) for case in declared_cases(declarations, chosen)]
        for declaration in declarations:
            is_wanted = declaration.writable and (operators or "::" in declaration.name)
            if is_wanted and not any(job.operator == declaration.name for job in jobs):
                jobs += _of_samples(declaration, chosen)
    if not jobs:
        raise ArgumentValueError(f"there is no case of {', '.join(operators)} to time")
    return jobs
