"""Exceptions. Each is an `InfiniOpsError` and the builtin that fits."""

from typing import NoReturn


class InfiniOpsError(Exception):
    """The base of every error that infini-ops raises."""


class ArgumentTypeError(InfiniOpsError, TypeError):
    pass


class ArgumentValueError(InfiniOpsError, ValueError):
    pass


class ArgumentIndexError(InfiniOpsError, IndexError):
    pass


class ExecutionError(InfiniOpsError, RuntimeError):
    pass


class UnsupportedError(InfiniOpsError, NotImplementedError):
    pass


_OWN_TYPES: dict[type, type[InfiniOpsError]] = {
    TypeError: ArgumentTypeError,
    ValueError: ArgumentValueError,
    OverflowError: ArgumentValueError,
    IndexError: ArgumentIndexError,
    RuntimeError: ExecutionError,
    NotImplementedError: UnsupportedError,
}


def raise_as_own(context: str, error: BaseException) -> None:
    """Returns for other types, such as out-of-memory, which callers catch by name."""
    if own_type := _OWN_TYPES.get(type(error)):
        raise own_type(f"{context}: {error}") from error


def raise_named(context: str, error: Exception) -> NoReturn:
    """Ours or not, with the context before its message."""
    if isinstance(error, InfiniOpsError):
        raise type(error)(f"{context}: {error}") from None
    raise_as_own(context, error)
    raise error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
