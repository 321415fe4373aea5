"""The jobs that `bench` makes without files: from the declarations, and from a model's sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from infini.ops._bench.devices import choose_platform
from infini.ops._bench.files.workload import RecordedCall
from infini.ops._bench.job import Job, Tensors
from infini.ops._bench.model import Source, built_in_model
from infini.ops._bench.model_calls import benchmark_calls
from infini.ops._bench.model_cases import model_cases
from infini.ops._bench.recorded import random_like
from infini.ops._bench.workloads import case_label, completed, label_of, values_of
from infini.ops._cases.values import sampled_calls
from infini.ops._errors import ArgumentValueError
from infini.ops._registry.registry import REGISTRY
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


def _of_call(call: RecordedCall, device: torch.device) -> Job:
    return _job(call.label, call.declaration.name, functools.partial(random_like, call), device)


def _moved(declaration: Declaration, values: list[Any], tensors: Tensors) -> list[Any]:
    moved = map_tensors(lambda tensor: tensor.to(tensors.device, copy=True), values)
    return completed(declaration, moved, tensors.device)


def _of_samples(
    declaration: Declaration, device: torch.device, dtype: torch.dtype | None
) -> Iterator[Job]:
    is_half = device.type != "cpu" and torch.bfloat16 in declaration.dtypes
    dtype = dtype or (torch.bfloat16 if is_half else declaration.dtypes[0])
    for number, values in enumerate(sampled_calls(declaration, dtype)[:_MAX_SAMPLES], 1):
        shapes = [tuple(tensor.shape) for _, tensor in declaration.tensors(values)]
        label = label_of(declaration.name, dtype, shapes, f"sample {number}")
        yield _job(label, declaration.name, functools.partial(_moved, declaration, values), device)


def declared_cases(declarations: Sequence[Declaration], device: torch.device) -> list[Case]:
    return [case for d in declarations if d.cases for case in d.cases(device)]


def _of_model(model: Source, device: torch.device, tokens: Sequence[int]) -> list[Job]:
    cases = model_cases(model.dense, device, tokens) if model.dense else ()
    jobs = [_of_case(case, device) for case in cases]
    labels = {job.label for job in jobs}
    calls = benchmark_calls(model, device, tokens)
    jobs += [_of_call(call, device) for call in calls if call.label not in labels]
    for job in jobs:
        job.document["config"]["model"] = model.name
    return jobs


def _in_dtype(cases: Sequence[Case], dtype: torch.dtype) -> list[Case]:
    """Each of several that differed only in their dtypes is kept once."""
    changed = (case._replace(dtype=dtype) for case in cases)
    return [*{case_label(case): case for case in changed}.values()]


def declared_jobs(
    operators: Sequence[str],
    model: Source | None,
    device: str | None,
    tokens: Sequence[int] = (),
    dtype: torch.dtype | None = None,
) -> list[Job]:
    """An operator with no cases gets its samples, if it is asked for or is another package's."""
    chosen, declarations = choose_platform(device).device, REGISTRY.declarations(operators)
    declarations = [d for d in declarations if dtype is None or dtype in d.dtypes]
    if model := model or (built_in_model(chosen, dtype) if tokens else None):
        names = {declaration.name for declaration in declarations}
        jobs = [job for job in _of_model(model, chosen, tokens) if job.operator in names]
    else:
        cases = declared_cases(declarations, chosen)
        jobs = [_of_case(case, chosen) for case in (_in_dtype(cases, dtype) if dtype else cases)]
        for declaration in declarations:
            is_wanted = declaration.writable and (operators or "::" in declaration.name)
            if is_wanted and not any(job.operator == declaration.name for job in jobs):
                jobs += _of_samples(declaration, chosen, dtype)
    if not jobs:
        raise ArgumentValueError(f"there is no case of {', '.join(operators)} to time")
    return jobs
