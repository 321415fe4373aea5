"""The options of Triton JIT implementations, as a call's `config` gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from infini.ops._errors import ArgumentValueError

_COMPILATION_FIELDS = ("num_warps", "num_stages", "constexprs")
_DURATION_FIELDS = ("warmup_milliseconds", "repetition_milliseconds")
_MAX_MILLISECONDS = 60_000


@dataclass(frozen=True)
class Options:
    """One compilation. What it leaves out comes from the kernel's first variant."""

    num_warps: int | None = None
    num_stages: int | None = None
    constexprs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def for_compiler(self) -> tuple[tuple[str, int], ...]:
        given = (("num_warps", self.num_warps), ("num_stages", self.num_stages))
        return tuple((name, value) for name, value in given if value is not None)

    @cached_property
    def name(self) -> str:
        """As a variant, in the tuning file."""
        pairs = [*sorted(self.constexprs.items()), *self.for_compiler]
        return ",".join(f"{name}={value!r}" for name, value in pairs)

    def over(self, base: Options) -> Options:
        return Options(
            base.num_warps if self.num_warps is None else self.num_warps,
            base.num_stages if self.num_stages is None else self.num_stages,
            {**base.constexprs, **self.constexprs},
        )


class AutoTuning(NamedTuple):
    """Each is `None` if it was not given."""

    warmup_seconds: float | None
    repetition_seconds: float | None
    keys: list[str] | None
    candidates: list[Options] | None


def is_power_of_two(value: Any, most: int) -> bool:
    return type(value) is int and 1 <= value <= most and value & (value - 1) == 0


def bad_field(name: str, expected: str, value: Any) -> ArgumentValueError:
    return ArgumentValueError(f"Triton JIT config field `{name}` must be {expected}, not {value!r}")


def _read(fields: Mapping[str, Any], name: str, expected: str, test: Callable[[Any], Any]) -> Any:
    value = fields.get(name)
    if value is not None and not test(value):
        raise bad_field(name, expected, value)
    return value


def _refuse_unknown(fields: Mapping[str, Any], *known: str) -> None:
    for name in fields:
        if name not in known:
            raise ArgumentValueError(f"Unknown Triton JIT config field `{name}`")


def _is_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(isinstance(x, kind) for x in value)


def parse_options(fields: Mapping[str, Any], *other_fields: str) -> Options:
    _refuse_unknown(fields, *_COMPILATION_FIELDS, *other_fields)
    constexprs = _read(fields, "constexprs", "a dict", lambda x: isinstance(x, Mapping)) or {}
    for name in constexprs:
        _read(
            constexprs, name, "a number, bool or string", lambda x: isinstance(x, int | float | str)
        )
    return Options(
        _read(fields, "num_warps", "a power of two up to 64", lambda x: is_power_of_two(x, 64)),
        _read(
            fields,
            "num_stages",
            "a whole number from 0 to 32",
            lambda x: type(x) is int and 0 <= x <= 32,
        ),
        dict(constexprs),
    )


def parse(extension: Mapping[str, Any]) -> tuple[Options, AutoTuning | None]:
    options = parse_options(extension, "auto_tuning")
    fields = _read(extension, "auto_tuning", "a dict", lambda x: isinstance(x, Mapping))
    if fields is None:
        return options, None
    _refuse_unknown(fields, *_DURATION_FIELDS, "keys", "candidates")

    def seconds(name: str) -> float | None:
        milliseconds = _read(
            fields,
            name,
            f"a number from 0 to {_MAX_MILLISECONDS}",
            lambda x: type(x) in (int, float) and 0 <= x <= _MAX_MILLISECONDS,
        )
        return None if milliseconds is None else milliseconds / 1e3

    warmup, repetition = map(seconds, _DURATION_FIELDS)
    candidates = _read(
        fields, "candidates", "a list of at least one dict", lambda x: x and _is_list_of(Mapping)(x)
    )
    return options, AutoTuning(
        warmup,
        repetition,
        _read(fields, "keys", "a list of names", _is_list_of(str)),
        candidates and [parse_options(candidate) for candidate in candidates],
    )
