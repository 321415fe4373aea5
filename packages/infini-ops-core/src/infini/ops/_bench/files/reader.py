"""From files to jobs. Whatever is wrong with one case spoils no other."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from infini.ops._bench.files import families
from infini.ops._bench.files.fields import Field, json_files, plain, read_objects
from infini.ops._bench.files.keywords import Draft, TensorSpec, build_values
from infini.ops._bench.job import METRIC_UNITS, Job, Tolerance
from infini.ops._bench.workloads import label_of
from infini.ops._config import SLOTS
from infini.ops._errors import ArgumentValueError
from infini.ops._registry.registry import REGISTRY

_MAX_CASES = 10_000
_MAX_VALUES = 1_000_000
_MAX_ITERATIONS = 10**7
_DEFAULT_TOLERANCE = 1e-3
_SETTINGS = ("warmup_iterations", "measured_iterations", "tolerance", "implementation_index")


def read_jobs(paths: Sequence[Path], device: str | None, results: Path) -> list[Job]:
    """`device` replaces the cases' own. A folder's `results` are passed over."""
    jobs = []
    for path in paths:
        files = json_files(path)
        if path.is_dir() and path.resolve() in results.resolve().parents:
            files = [file for file in files if results.resolve() not in file.resolve().parents]
        if not files:
            raise ArgumentValueError(f"{path} holds no .json file")
        jobs += [job for file in files for job in _jobs_in(file, device)]
    return jobs


def _jobs_in(path: Path, device: str | None) -> Iterator[Job]:
    try:
        cases = read_objects(path, _MAX_CASES, _MAX_VALUES)
        if not cases:
            raise ArgumentValueError("its list holds no case")
    except ArgumentValueError as error:
        yield Job(path.stem, {"run_id": path.stem}, str(path), str(error))
        return
    for number, case in enumerate(cases, 1):
        source = f"{path}, case {number}" if len(cases) > 1 else str(path)
        document = dict(case) if isinstance(case, dict) else {}
        given = next((value for key, value in document.items() if plain(key) == "runid"), None)
        document["run_id"] = run_id = given if given not in (None, "") else path.stem
        try:
            yield _job(Field(case), str(run_id), document, source, device)
        except ArgumentValueError as error:
            yield Job(str(run_id), document, source, str(error))


def _job(case: Field, run_id: str, document: Any, source: str, device: str | None) -> Job:
    config, metrics, bare = case.fields("config", "metrics", "operator")
    config = case if bare and not config else config
    operator, own_device, inputs, outputs, attributes, warmup, iterations, tolerance, slot = (
        config.fields("operator", "device", "inputs", "outputs", "attributes", *_SETTINGS)
    )
    known = {declaration.name: declaration for declaration in REGISTRY.declarations()}
    name = "cat" if plain(str(operator.value)) == "concat" else operator.choice(known)
    draft = Draft(
        known[name],
        [_tensor(item, needs_shape=True) for item in inputs.items()],
        [_tensor(item, needs_shape=False) for item in outputs.items()] if outputs else [],
        _attributes(attributes),
    )
    if not draft.inputs:
        raise inputs.refuse("a list of at least one tensor")
    slot = draft.take("implementation_index") or slot
    shapes = [spec.shape or () for spec in draft.inputs]
    keywords = families.keywords_of(draft)
    return Job(
        f"{run_id}: {label_of(name, draft.dtype, shapes)}",
        document,
        source,
        operator=name,
        values=functools.partial(build_values, name, keywords),
        device=device or (own_device.text() or None if own_device else None),
        slot=slot.integer(0, SLOTS[-1]) if slot else None,
        warmup=warmup.integer(0, _MAX_ITERATIONS) if warmup else None,
        iterations=iterations.integer(1, _MAX_ITERATIONS) if iterations else None,
        tolerance=_tolerance(tolerance) if tolerance else None,
        metrics=[*map(_metric, metrics.items() if metrics else ())] or tuple(METRIC_UNITS),
    )


def _tensor(field: Field, needs_shape: bool) -> TensorSpec:
    name, shape, dtype, strides = field.fields("name", "shape", "dtype", "strides")
    spec = TensorSpec(
        field.path,
        name.text() if name else "",
        shape.sizes() if shape or needs_shape or strides else None,
        dtype.dtype() if dtype else None,
        strides.sizes() if strides else None,
    )
    if spec.strides is not None and len(spec.strides) != len(spec.shape or ()):
        raise strides.refuse(f"as long as `{shape.path}`")
    return spec


def _attributes(field: Field) -> dict[str, Field]:
    if not field:
        return {}
    if isinstance(field.value, dict) and {*map(plain, field.value)} != {"name", "value"}:
        return {plain(name): value for name, value in field.members()}
    attributes = {}
    for item in field.items():
        name, value = item.fields("name", "value")
        if "value" not in map(plain, item.value):
            raise value.refuse("a value")
        if plain(name.text()) in attributes:
            raise ArgumentValueError(f"`{item.path}` repeats the attribute `{name.text()}`")
        attributes[plain(name.text())] = Field(value.value, f"{field.path}.{name.text()}")
    return attributes


def _tolerance(field: Field) -> Tolerance:
    def read(bound: Field) -> float:
        if bound and not 0 <= bound.number() < 1e300:
            raise bound.refuse("a finite number that is not negative")
        return float(bound.number()) if bound else _DEFAULT_TOLERANCE

    return Tolerance(*map(read, field.fields("atol", "rtol")))


def _metric(field: Field) -> str:
    return (field if isinstance(field.value, str) else field.fields("name")[0]).choice(METRIC_UNITS)
