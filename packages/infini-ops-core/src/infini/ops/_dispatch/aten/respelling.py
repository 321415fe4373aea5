"""An ATen operator that also has one of torch's Python forms."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from infini.ops import _native
from infini.ops._dispatch.aten.forms import find_binding
from infini.ops._dispatch.aten.operator import AtenOperator, by_name, controls_in, form_of
from infini.ops._dispatch.aten.python_forms import ATENS_FORMS, PYTHON_FORMS, Respelled
from infini.ops._dispatch.aten.routes import Route
from infini.ops._dispatch.aten.running import tensors_in
from infini.ops._dispatch.aten.schemas import Overload
from infini.ops._errors import raise_named
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._binding import CONTROLS


class RespellingOperator(AtenOperator):
    """A call that fits one of ATen's forms means what it does there."""

    def __init__(self, name: str, aten_name: str, overloads: Sequence[Overload]) -> None:
        super().__init__(name, aten_name, overloads)
        self._python_form, self._atens_form = PYTHON_FORMS[name], ATENS_FORMS.get(name)
        self._fits: dict[tuple[object, ...], bool] = {}
        parameters = inspect.signature(self._python_form).parameters.values()
        usage = f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"
        self._usages.append(usage)
        self.__doc__ = f"{self.__doc__}\n\nFailing those, it is torch's:\n    {usage}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (other := self._respelled(args, kwargs, is_traced=True)) is None:
            return AtenOperator.__call__(self, *args, **kwargs)
        result = AtenOperator.__call__(self, **other.keywords, **controls_in(kwargs))
        return result if other.finish is None else other.finish(result)

    def _is_atens(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_traced: bool) -> bool:
        if is_traced:
            return find_binding(self._forms, args, kwargs) is not None
        if (key := form_of(args, kwargs)) not in self._fits:
            self._fits[key] = self._is_atens(args, kwargs, True)
        return self._fits[key]

    def _respelled(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_traced: bool = False
    ) -> Respelled | None:
        if self._is_atens(args, kwargs, is_traced):
            if self._atens_form is None:
                return None
            return self._atens_form(**by_name(*AtenOperator._bind(self, args, kwargs, is_traced)))
        try:
            rest = {name: value for name, value in kwargs.items() if name not in CONTROLS}
            other = self._python_form(*args, **rest)
            if self._is_atens((), other.keywords, is_traced):
                return other
        except Exception as error:
            # For these, binding it as ATen's gives the error, with every form.
            if type(error) not in (AttributeError, TypeError):
                raise_named(f"`{self.__name__}`", error)
        return None

    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_traced: bool = False
    ) -> tuple[Overload, list[Any]]:
        if other := self._respelled(args, kwargs, is_traced):
            args, kwargs = (), other.keywords
        return AtenOperator._bind(self, args, kwargs, is_traced)

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Route:
        if not self._is_atens(args, kwargs, False):
            return Route()
        route = super()._route(args, kwargs)
        return Route(route.probe) if self._atens_form and route.outputs else route

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._atens_form is None and self._is_atens(args, kwargs, False):
            return super()._call(*args, **kwargs)
        with self._on_stream(args, kwargs):  # A form may compute before and after ATen's.
            if (other := self._respelled(args, kwargs)) is None:
                return super()._call(*args, **kwargs)
            result = super()._call(**other.keywords, **controls_in(kwargs))
            with self._named_errors():
                return result if other.finish is None else other.finish(result)

    def _on_stream(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        stream, tensors = kwargs.get("stream"), tensors_in([*args, *kwargs.values()])
        if stream is None or not tensors or tensors[0].is_meta:
            return contextlib.nullcontext()
        with self._named_errors():
            return REGISTRY.platform(tensors[0].device).placement.on(stream)

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_named(f"`{self.__name__}`", error)


_native.call_natively(RespellingOperator)
