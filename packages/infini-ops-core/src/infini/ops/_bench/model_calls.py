"""The calls that transformers' own model makes through `accelerate`, for `--model`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from infini.ops._bench.files.workload import RecordedCall, TensorLayout
from infini.ops._bench.model import Source
from infini.ops._bench.model_cases import MAX_SEQUENCES
from infini.ops._bench.workloads import label_of
from infini.ops._errors import ArgumentValueError, describe
from infini.ops._native import misalignment
from infini.ops.declare._call import Call
from infini.ops.declare._sizes import bucket
from infini.ops.tuning._signature import signature

Sizes = list[tuple[int, int]]


def _layout(value: Any, device: torch.device) -> Any:
    if isinstance(value, list | tuple) and any(map(torch.is_tensor, value)):
        return [_layout(item, device) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    offset, on_host = misalignment(value) // value.element_size(), value.device != device
    return TensorLayout(tuple(value.shape), value.stride(), value.dtype, offset, on_host)


def _calls(
    source: Source, device: torch.device, prompts: Sizes, caches: Sizes
) -> list[RecordedCall]:
    """One for each tuning signature."""
    if not source.is_buildable:
        return []
    from infini.ops._integrations.transformers.dry_run import dry_run

    calls: dict[tuple[str, str], RecordedCall] = {}

    def note(call: Call) -> None:
        if (key := (call.operator, signature(call))) in calls:
            return
        declaration, given = call.declaration, call.declaration.tensors(call.arguments)
        shapes = [tuple(tensor.shape) for parameter, tensor in given if not parameter.is_output]
        label = label_of(call.operator, given[0][1].dtype, shapes)
        named = zip(declaration.canonical, call.arguments, strict=True)
        arguments = {parameter.name: _layout(value, device) for parameter, value in named}
        switches = (device.type, torch.get_num_threads(), call._rounding, None, None)
        calls[key] = RecordedCall(label, declaration, *switches, arguments)

    try:
        dry_run(source.config, source.dtype, device, prompts, caches, note)
    except Exception as error:
        reason = error if isinstance(error, ArgumentValueError) else describe(error)
        raise ArgumentValueError(f"{source.name}: the model could not be run: {reason}") from None
    return [*calls.values()]


def deployment_calls(source: Source, device: torch.device, max_tokens: int) -> list[RecordedCall]:
    """A product of two sizes falls in either of two buckets, so each has its least size too."""
    if not source.is_buildable:
        return []
    from infini.ops._integrations.transformers.decoding import ROOM

    powers = [1 << power for power in range(bucket(max_tokens + ROOM).bit_length())]
    batches = [size for size in powers if size <= min(bucket(max_tokens), MAX_SEQUENCES)]
    prompts = {
        (batch, length)
        for pair in itertools.product(batches, powers)
        for batch, length in itertools.product(*((size, size // 2 + 1) for size in pair))
        if batch * length <= bucket(max_tokens)
    }
    caches = [*itertools.product(batches, [size for size in powers if size >= ROOM])]
    return _calls(source, device, sorted(prompts), caches)


def benchmark_calls(
    source: Source, device: torch.device, tokens: Sequence[int] = ()
) -> list[RecordedCall]:
    """Each count of tokens as a prompt, and as a batch that decodes. There are defaults."""
    batch, context = (16, 256) if device.type == "cpu" else (32, 2048)
    length = batch if device.type == "cpu" else context
    prompts = [(1, count) for count in tokens or [length]]
    caches = [(count, context) for count in tokens or [1, batch] if count <= MAX_SEQUENCES]
    calls = _calls(source, device, prompts, caches)
    return [*{call.label: call for call in calls}.values()]
