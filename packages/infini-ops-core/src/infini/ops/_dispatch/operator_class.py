"""The class that goes with each operator, as in the C++ library."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from infini.ops import _native
from infini.ops._dispatch.operator import Operator
from infini.ops._operators.binding import CONTROLS, bind
from infini.ops._operators.checking import check
from infini.ops.plugin._registry import REGISTRY


class OperatorClass:
    _operator: ClassVar[Operator]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Checks the arguments and runs nothing.

        `stream`, `implementation_index` and `config` become the defaults of later calls.
        """
        declaration = self._operator._declaration
        check(declaration, bind(declaration, args, kwargs))
        self._operator._resolve_config(kwargs.get("config"), kwargs.get("implementation_index"))
        self._controls = {name: kwargs[name] for name in CONTROLS if name in kwargs}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._operator(*args, **{**self._controls, **kwargs})

    @classmethod
    def active_implementation_indices(cls, device: str | torch.device) -> list[int]:
        """The filled slots on a torch device (`"cuda"`) or a platform (`"nvidia"`)."""
        platform = REGISTRY.find_platform(device)
        return list(platform.slots[cls._operator.__name__]) if platform else []

    @classmethod
    def clear_cache(cls) -> None:
        """Drops this operator's plans in every thread. Tuning results stay."""
        _native.drop_plans(cls._operator)


def make_class(operator: Operator) -> type[OperatorClass]:
    namespace = {"_operator": operator, "__module__": "infini.ops", "__doc__": operator.__doc__}
    return type(operator._declaration.class_name, (OperatorClass,), namespace)
