"""Runs a module's own `forward` on small inputs, to learn what it computes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from infini.ops import _torch_probes
from infini.ops._integrations.swaps import own_state, twin_of


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """On the CPU and seeded, with the caller's generator left as it was."""
    with (
        torch.device("cpu"),
        torch.no_grad(),
        torch.random.fork_rng([]),
        _torch_probes.without_autocast(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def attempt(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """`None` if it raises."""
    try:
        return function(*args, **keywords)
    except Exception:
        return None


def twin_with(module: nn.Module, **state: Any) -> Any:
    return twin_of(type(module), own_state(module) | state)


def result_of(module: nn.Module, input: Tensor, **state: Any) -> Tensor | None:
    """With `state` in its `__dict__`. `None` if it changes its input, or differs in training."""
    given, results = input.clone(), []
    for training in (False, True):
        twin = twin_with(module, **state, training=training)
        results.append(attempt(twin.forward, given))
    is_pure = isinstance(results[0], Tensor) and given.equal(input)
    return results[0] if is_pure and agree(results[1], results[0]) else None


def agree(actual: Any, expected: Tensor) -> bool:
    """To fp32's rounding."""
    return (
        isinstance(actual, Tensor)
        and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        and torch.allclose(actual, expected, rtol=2e-5, atol=2e-5)
    )
