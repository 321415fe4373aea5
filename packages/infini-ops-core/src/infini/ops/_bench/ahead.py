"""Tuning ahead of time, from a model's sizes or a recorded workload."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from infini.ops._bench.devices import choose_platform
from infini.ops._bench.files.workload import RecordedCall
from infini.ops._bench.model import Source
from infini.ops._bench.model_calls import deployment_calls
from infini.ops._bench.model_cases import deployment_cases
from infini.ops._bench.workloads import bound, case_label
from infini.ops._config import Config
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.platform import Platform
from infini.ops.declare._binding import bind
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Case, Declaration
from infini.ops.tuning._entry import Entry, Key
from infini.ops.tuning._manager import key_of, stored, tune_ahead


class Tuned(NamedTuple):
    key: Key
    entry: Entry | None  # `None`: it cannot be measured.
    is_new: bool


class Job(NamedTuple):
    label: str
    run: Callable[[], Tuned]


def _tune(declaration: Declaration, values: list[Any], config: Config, platform: Platform) -> Tuned:
    with platform.placement.on(None):
        call = Call(declaration, values, config)
        is_new, key = tune_ahead(call, platform), key_of(call, platform)
        return Tuned(key, stored(key, platform), is_new)


def _tune_case(case: Case, platform: Platform) -> Tuned:
    tensors = [
        torch.empty(shape, dtype=case.dtype, device=platform.device) for shape in case.shapes
    ]
    return _tune(DECLARATIONS[case.operator], bound(case, tensors), Config(), platform)


def model_jobs(model: Source, max_tokens: int, device: str | None) -> list[Job]:
    platform = choose_platform(device)
    cases = (
        deployment_cases(model.dense, max_tokens, platform.kv_cache_layout) if model.dense else ()
    )
    jobs = [Job(case_label(case), functools.partial(_tune_case, case, platform)) for case in cases]
    return jobs + workload_jobs(deployment_calls(model, platform.device, max_tokens), device)


def _replay(recorded: RecordedCall, device: str | None) -> Tuned:
    platform = choose_platform(recorded.device_type)
    if device and (chosen := choose_platform(device)).device.type == recorded.device_type:
        platform = chosen
    with recorded.switches():
        values = bind(recorded.declaration, (), recorded.allocate(platform.device))
        config = Config(implementation_index=recorded.slot, extension=recorded.extension)
        return _tune(recorded.declaration, values, config, platform)


def workload_jobs(calls: list[RecordedCall], device: str | None) -> list[Job]:
    """`device` says which one to use among those of its type."""
    choose_platform(device)
    return [Job(call.label, functools.partial(_replay, call, device)) for call in calls]
