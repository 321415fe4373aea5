"""The recurrent states of a hybrid model's cache, at fixed addresses.

transformers' own layers update them in place, so a step runs those, on tensors of ours.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import cache_utils

from infini.ops._integrations.swaps import Declined


def is_known(layer: Any) -> bool:
    """One that records its past grows."""
    is_plain = type(layer) is getattr(cache_utils, "LinearAttentionLayer", None)
    return is_plain and not getattr(layer, "record_past", False)


def layers_of(cache: Any) -> dict[int, Any]:
    return {i: layer for i, layer in enumerate(getattr(cache, "layers", ())) if is_known(layer)}


def _contents(cache: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten({i: vars(layer) for i, layer in layers_of(cache).items()})


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _kinds(leaves: list[Any]) -> list[Any]:
    return [(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else t for t in leaves]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


class States:
    def __init__(self, cache: Any) -> None:
        leaves, self._tree = _contents(cache)
        self._leaves = [torch.empty_like(t) if isinstance(t, Tensor) else t for t in leaves]
        self.tensors = _tensors(self._leaves)

    def suit(self, cache: Any) -> bool:
        leaves, tree = _contents(cache)
        return tree == self._tree and _kinds(leaves) == _kinds(self._leaves)

    def load(self, cache: Any) -> None:
        if not self.suit(cache):
            raise Declined("a step changes the layout of its recurrent states")
        _copy(self.tensors, _tensors(_contents(cache)[0]))

    def store(self, cache: Any) -> None:
        _copy(_tensors(_contents(cache)[0]), self.tensors)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Unlike a write of keys, a step that is repeated would move them on again."""
        saved = [tensor.clone() for tensor in self.tensors]
        yield
        _copy(self.tensors, saved)

    @contextlib.contextmanager
    def lent_to(self, twin: Any) -> Iterator[None]:
        """For one forward pass on a copy of the model's cache, which leaves them as they were."""
        for index, contents in pytree.tree_unflatten(self._leaves, self._tree).items():
            twin.layers[index] = copy.copy(twin.layers[index])
            vars(twin.layers[index]).update(contents)
        with self.kept():
            yield
        tensors = _tensors(_contents(twin)[0])
        if not self.suit(twin) or [*map(id, tensors)] != [*map(id, self.tensors)]:
            raise Declined("a step does not update its recurrent states in place")
