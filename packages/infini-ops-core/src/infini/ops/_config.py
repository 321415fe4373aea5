"""`Config`: how a call chooses its implementation."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import numbers
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from infini.ops._errors import ArgumentTypeError, ArgumentValueError

SLOTS = range(32)
TORCH_SLOT = 8


def checked_index(index: Any) -> int:
    if isinstance(index, bool) or not isinstance(index, (int, numbers.Integral)):
        raise ArgumentTypeError(f"`implementation_index` must be an integer, not {index!r}")
    if not 0 <= int(index) < len(SLOTS):
        raise ArgumentValueError(f"`implementation_index` must be from 0 to 31, not {index}")
    return int(index)


@dataclasses.dataclass(frozen=True)
class Config:
    """How a call chooses its implementation.

    Args:
        auto_select: Use the tuner's choice. If false, use the default slot and never measure.
        implementation_index: Pins a slot, which ends selection.
        strict: Raise if the pinned slot declines the call, instead of handing it to slot 8.
        extension: JSON-like options for the implementation, such as Triton's. They are copied.
    """

    auto_select: bool = True
    implementation_index: int | None = None
    strict: bool = False
    extension: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)

    def __post_init__(self) -> None:
        for name in ("auto_select", "strict"):
            if getattr(self, name) not in (True, False):
                raise ArgumentTypeError(f"`{name}` must be a bool, not {getattr(self, name)!r}")
        if self.implementation_index is not None:
            index = checked_index(self.implementation_index)
            object.__setattr__(self, "implementation_index", index)
        if self.extension is not None:
            object.__setattr__(self, "extension", _copy_extension(self.extension))

    @cached_property
    def _token(self) -> int:
        """Stands for this object in plan keys. The default's is 0."""
        pin = 0 if self.implementation_index is None else self.implementation_index + 1
        token = pin << 2 | bool(self.strict) << 1 | (not self.auto_select)
        if self.extension is not None:
            digest = hashlib.blake2b(json.dumps(self.extension).encode(), digest_size=7).digest()
            token |= int.from_bytes(digest, "little", signed=True) << 8
        return token


def _copy_extension(extension: Any) -> Any:
    try:
        if isinstance(extension, Mapping):
            return json.loads(json.dumps(dict(extension), sort_keys=True))
    except (TypeError, ValueError):
        pass
    raise ArgumentTypeError(f"`extension` must be a dict of JSON-like values, not {extension!r}")


_DEFAULT = Config()


def resolve_config(operator: str, config: Any, implementation_index: Any) -> Config:
    """The `implementation_index` keyword wins over the one in `config`."""
    config = _DEFAULT if config is None else config
    if isinstance(config, Mapping):
        from infini.ops import _triton_options  # Not loaded at import.

        config = Config(extension=config)
        _triton_options.parse(config.extension)
    if not isinstance(config, Config):
        raise ArgumentTypeError(
            f"`{operator}`: `config` must be an `infini.ops.Config` or a dict of Triton JIT "
            f"options, not {type(config).__name__}"
        )
    if implementation_index is None:
        return config
    try:
        return Config(config.auto_select, implementation_index, config.strict, config.extension)
    except (ArgumentTypeError, ArgumentValueError) as error:
        raise type(error)(f"`{operator}`: {error}") from None
