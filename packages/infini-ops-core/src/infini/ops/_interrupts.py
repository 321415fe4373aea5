"""Gets what a signal handler raises, such as a timeout, past the code that tolerates failures.

A handler's exception appears wherever the main thread happens to be, and there it would pass for a
slot's or a file's. So it travels as a `BaseException`, as Ctrl-C does, back to the caller.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal`'s enums take 20 times as long.
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from infini.ops._native import swap_signal_handler

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")

_NUMBERS = sorted(_signal.valid_signals())
_raised: list[BaseException] | None = None  # A list while the main thread is in such a function.


class _Interrupted(BaseException):
    pass


class _Relay:
    def __init__(self, handler: Callable[..., object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if _raised is None:
                raise
            _raised.append(error)
            raise _Interrupted from None


def raise_if_interrupted() -> None:
    """Before remembering an outcome: something may have swallowed or wrapped an interruption.

    Python 3.11 does that itself, to one that arrives while a class is being made.
    """
    if _raised and threading.current_thread() is threading.main_thread():
        raise _Interrupted


def interruptible(function: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
    @functools.wraps(function)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Returned:
        global _raised
        relays = {
            number: _Relay(handler)
            for number, handler in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True)
            if callable(handler) and handler is not _signal.default_int_handler
        }
        is_outermost = relays and _raised is None
        if not is_outermost or threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        raised: list[BaseException] = []
        try:
            try:
                _raised = raised
                for number, relay in relays.items():
                    swap_signal_handler(number, relay)
                result = function(*args, **kwargs)
            finally:
                _raised = None
                for number, relay in relays.items():
                    if _signal.getsignal(number) is relay:
                        swap_signal_handler(number, relay.handler)
        except BaseException:
            if not raised:
                raise
        if raised:
            raise raised[0]
        return result

    return run
