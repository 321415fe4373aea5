"""An operator that rearranges its arguments for another. Dynamo traces its calls."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor

from infini.ops._errors import ArgumentTypeError, ArgumentValueError, raise_named
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._binding import CONTROLS, number_type

if TYPE_CHECKING:
    from infini.ops._registry.platform import Platform

# The operator that does the work, with the call's controls.
Target = Callable[..., Any]


class _Reached(BaseException):
    """Ends a dry run, with the target's arguments."""


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Reached(args, kwargs)


def require_rank(name: str, tensor: Tensor, *dimensions: str) -> None:
    """Quicker than `require_shape`, where the target compares the sizes."""
    if tensor.dim() != len(dimensions):
        raise ArgumentValueError(
            f"`{name}` must have shape [{', '.join(dimensions)}], not {list(tensor.shape)}"
        )


def _misfit(annotation: str, value: Any) -> str | None:
    """What the value should have been."""
    if value is None and annotation.endswith("| None"):
        return None
    kind = annotation.removesuffix(" | None")
    if kind == "Tensor" and not isinstance(value, Tensor):
        return "a tensor"
    if kind == "int" and number_type(value) is not int:
        return "an integer"
    return "a number" if kind == "float" and number_type(value) not in (int, float) else None


class Adapter:
    def __init__(self, function: Callable[..., Any], target: Any) -> None:
        """`function` takes a `Target` first, and writes to no argument before it calls that."""
        self._function, self._target = function, target
        self.__name__ = self.__qualname__ = function.__name__
        self.__module__ = "infini.ops"
        kinds = inspect.Parameter
        self._parameters = list(inspect.signature(function).parameters.values())[1:]
        plain = [parameter.replace(annotation=kinds.empty) for parameter in self._parameters]
        controls = [kinds(name, kinds.KEYWORD_ONLY, default=None) for name in CONTROLS]
        self.__signature__ = inspect.Signature(plain + controls)
        self._usage = f"{self.__name__}{inspect.Signature(plain)}"
        self.__doc__ = (
            f"{self._usage}\n\n{inspect.getdoc(function)}\n\nIt runs on `{target.__name__}`."
        )

    def __repr__(self) -> str:
        return f"<operator infini.ops.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return self._run(self._target, args, kwargs, None)
        controls = {name: kwargs.pop(name) for name in CONTROLS if name in kwargs}
        stream = controls.pop("stream", None)
        target = functools.partial(self._target, **controls) if controls else self._target
        return self._run(target, args, kwargs, stream)

    def _run(
        self, target: Target, args: Sequence[Any], kwargs: Mapping[str, Any], stream: Any
    ) -> Any:
        try:
            if stream is not None:  # What comes before and after the target must be on it too.
                first = args[0] if args else kwargs.get(self._parameters[0].name)
                if isinstance(first, Tensor) and not first.is_meta:
                    with REGISTRY.platform(first.device).placement.on(stream):
                        return self._function(target, *args, **kwargs)
            return self._function(target, *args, **kwargs)
        except Exception as error:
            self._check_types(args, kwargs)  # Only now, to keep a good call quick.
            raise_named(f"`{self.__name__}`", error)

    def _check_types(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            given = self.__signature__.bind(*args, **kwargs).arguments
            for name, annotation in ((p.name, p.annotation) for p in self._parameters):
                if name in given and (wanted := _misfit(annotation, given[name])):
                    raise TypeError(f"`{name}` must be {wanted}, not {type(given[name]).__name__}")
        except TypeError as error:
            message = f"`{self.__name__}`: {error}; call it as `{self._usage}`"
            raise ArgumentTypeError(message) from None

    def _forwarded(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """The target, and the arguments that it would get."""
        controls = {name: kwargs[name] for name in CONTROLS if name in kwargs}
        rest = {name: value for name, value in kwargs.items() if name not in CONTROLS}
        try:
            self._run(_stop, args, rest, controls.get("stream"))
        except _Reached as reached:
            return self._target, reached.args[0], reached.args[1] | controls
        raise AssertionError(f"`{self.__name__}` did not call its target")

    # Its class calls these.

    def _check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        target, args, kwargs = self._forwarded(args, kwargs)
        return target._check(args, kwargs)

    def _slots(self, platform: Platform) -> list[int]:
        return list(self._target._slots(platform))

    def _clear_cache(self) -> None:
        self._target._clear_cache()
