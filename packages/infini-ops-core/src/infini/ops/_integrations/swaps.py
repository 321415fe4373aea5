"""Puts our code in place of one method of one module. Its class and parameters stay."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _torch_modules

from infini.ops import _errors

# What an operator raises for a call that torch may yet take, or will refuse in its own words.
REFUSALS = (
    *(_errors.ArgumentTypeError, _errors.ArgumentValueError, _errors.ArgumentIndexError),
    _errors.UnsupportedError,
)
PLAIN_TENSORS = (Tensor, nn.Parameter)
PLAIN_VALUES = (bool, int, float, str, type(None))
BOOKKEEPING = frozenset(vars(nn.Module()))  # What every module has.


class Declined(Exception):
    """Why something is left as it is."""


def needs_torch() -> bool:
    return torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()


def has_global_hooks() -> bool:
    return bool(_torch_modules._global_forward_hooks or _torch_modules._global_forward_pre_hooks)


def is_watched(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or has_global_hooks()


def settings_of(module: nn.Module) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) in PLAIN_VALUES and name != "training" and not name.startswith("_")
    }


def twin_of(kind: type[Any], state: dict[str, Any]) -> Any:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", state)
    return twin


def own_state(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not isinstance(value, Swap)}


class Swap:
    """It lies in the module's `__dict__`, and follows the module into a copy or a pickle.

    A reference to the module would be a cycle, and `del model` would free nothing. So that
    `load().generate(...)` still works, it holds what the module is made of.
    """

    method = "forward"
    role = ""
    trains = False  # It serves when gradients or autocast are on, too.

    def __init__(self, module: nn.Module) -> None:
        self._parts = own_state(module)
        self._bind(module)

    def _bind(self, module: nn.Module) -> None:
        self._owner: Callable[[], Any] = weakref.ref(module)
        self._kind = type(module)
        self.theirs = getattr(self._kind, self.method)

    @property
    def module(self) -> Any:
        module = self._owner()
        if module is None:
            module = twin_of(self._kind, self._parts)
            self._owner = lambda: module
        return module

    @property
    def __wrapped__(self) -> Any:
        """transformers reads the signatures of methods."""
        return self.theirs.__get__(self.module)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def _state_for(self, module: nn.Module) -> dict[str, Any]:
        bound = ("_owner", "_kind", "theirs")
        state = {name: value for name, value in vars(self).items() if name not in bound}
        return state | {"_parts": own_state(module)}

    def __reduce__(self) -> tuple[Any, ...]:
        return _bound, (type(self), self.module), self._state_for(self.module)

    def install(self) -> Callable[[], None]:
        """Returns what undoes it, which keeps nothing alive."""
        state = vars(self.module)
        state[self.method] = self
        state.setdefault(_Replication.method, _Replication(self.module))
        owner, swap, method = weakref.ref(self.module), weakref.ref(self), self.method

        def remove() -> None:
            state = getattr(owner(), "__dict__", {})
            if state.get(method, state) is swap():
                del state[method]
            if [type(value) for value in state.values() if isinstance(value, Swap)] == [
                _Replication
            ]:
                del state[_Replication.method]

        return remove


def _bound(kind: type[Swap], module: nn.Module) -> Swap:
    swap = object.__new__(kind)
    swap._bind(module)
    return swap


class _Replication(Swap):
    """`DataParallel` copies a module's `__dict__`, and so would run the original."""

    method = "_replicate_for_data_parallel"

    def __call__(self) -> Any:
        replica = self.theirs(self.module)
        for name, swap in vars(self.module).items():
            if isinstance(swap, Swap):
                vars(replica)[name] = twin = _bound(type(swap), replica)
                vars(twin).update(swap._state_for(replica))
        return replica
