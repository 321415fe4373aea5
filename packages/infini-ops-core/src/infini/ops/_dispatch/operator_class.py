"""The class that goes with each operator, as in the C++ library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch

from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._binding import CONTROLS
from infini.ops.declare._declaration import class_name_of

if TYPE_CHECKING:
    from infini.ops._registry.platform import Platform


class _AnyOperator(Protocol):
    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object: ...
    def _slots(self, platform: Platform) -> list[int]: ...
    def _clear_cache(self) -> None: ...


class OperatorClass:
    _operator: ClassVar[_AnyOperator]

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        """Checks the arguments and runs nothing.

        `stream`, `implementation_index` and `config` become the defaults of later calls.
        """
        self._operator._check(args, kwargs)
        self._controls = {name: kwargs[name] for name in CONTROLS if name in kwargs}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._operator(*args, **{**self._controls, **kwargs})

    @classmethod
    def active_implementation_indices(cls, device: str | torch.device) -> list[int]:
        """The filled slots on a torch device (`"cuda"`) or a platform (`"nvidia"`)."""
        platform = REGISTRY.find_platform(device)
        return cls._operator._slots(platform) if platform else []

    @classmethod
    def clear_cache(cls) -> None:
        """Drops this operator's plans in every thread. Tuning results stay."""
        cls._operator._clear_cache()


def make_class(operator: _AnyOperator) -> type[OperatorClass]:
    namespace = {"_operator": operator, "__module__": "infini.ops", "__doc__": operator.__doc__}
    return type(class_name_of(operator.__name__), (OperatorClass,), namespace)
