"""A KV cache at fixed addresses, and how it takes over from one of transformers' and hands back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

import infini.ops as ops
from infini.ops._integrations.swaps import Declined

_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_LAYERS = (
    *(cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer),
    *(cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer),
)


def _own_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _filled(cache: Any) -> Iterator[tuple[int, Any]]:
    for index, layer in enumerate(cache.layers):
        if layer.keys is not None and layer.keys.dim() == 4:
            yield index, layer


def _with_layers(cache: Any, make: Callable[[int], Any]) -> Any:
    twin = copy.copy(cache)
    if _own_part(cache) is not cache:
        twin.self_attention_cache = _with_layers(_own_part(cache), make)
        twin.is_updated = dict(cache.is_updated)
        return twin
    twin.layers = list(cache.layers)
    for index, _ in _filled(cache):
        twin.layers[index] = make(index)
    return twin


def require_known(cache: Any) -> None:
    is_pair = type(cache) is cache_utils.EncoderDecoderCache
    for part in (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,):
        if type(part) not in _CACHES or part.offloading:
            raise Declined(f"its cache is a `{type(part).__name__}`, or is offloaded")
        for layer in part.layers:
            if type(layer) not in _LAYERS and type(layer).__name__ != "DummyLayer":
                raise Declined(f"its cache has a `{type(layer).__name__}`")
    if len({layer.keys.device for _, layer in _filled(_own_part(cache))}) != 1:
        raise Declined("its cache is empty, or is on several devices")


def layout_of(cache: Any) -> list[tuple[Any, ...]]:
    """All but its length."""
    states = ((i, layer.keys, layer.values) for i, layer in _filled(_own_part(cache)))
    return [(i, k.device, k.dtype, k.shape[:2], k.shape[3], v.shape[3]) for i, k, v in states]


def windows_of(cache: Any) -> dict[int, int]:
    """By layer, how many tokens it keeps, if not all."""
    layers = _filled(_own_part(cache))
    return {
        index: getattr(layer, "sliding_window", None) or layer.max_cache_len
        for index, layer in layers
        if layer.is_sliding
    }


def cross_states(cache: Any) -> list[Tensor]:
    """An encoder's keys and values."""
    layers = _filled(cache.cross_attention_cache) if _own_part(cache) is not cache else ()
    return [tensor for _, layer in layers for tensor in (layer.keys, layer.values)]


class _Layer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """It only knows a length."""

    is_sliding = False

    def __init__(self, length: Callable[[], Any], capacity: int = -1) -> None:
        super().__init__()
        self._length, self._capacity, self.is_initialized = length, capacity, True

    def get_seq_length(self) -> Any:
        return self._length()

    def get_max_length(self) -> int:
        return self._capacity

    get_max_cache_shape = get_max_length

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._capacity if self._capacity > 0 else self._length() + 1, 0

    def update(self, *_: Any, **__: Any) -> Any:
        raise Declined("its cache is written outside a step")

    lazy_initialization = update


def tally(cache: Any, length: Callable[[], int]) -> Any:
    """What `prepare_inputs_for_generation` sees while the tokens go to a `FixedCache`."""
    layer = _Layer(length)
    return _with_layers(cache, lambda index: layer)


class _FixedLayer(_Layer):
    is_compileable = True

    def __init__(self, owner: FixedCache, index: int) -> None:
        super().__init__(lambda: owner.length, owner.capacity)
        self._owner, self._pages = owner, owner.layers[index]
        self.keys, self.values = (pages.transpose(1, 2) for pages in self._pages)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        owner = self._owner
        if keys.shape[2] != 1 or self._length() is not owner.length:
            raise Declined("a step adds more than one token to its cache")
        slots = owner.length.view(1)
        if len(keys) > 1:
            slots = slots + torch.arange(len(keys), device=keys.device) * owner.capacity
        rows = keys[:, :, 0], values[:, :, 0]
        ops.reshape_and_cache_flash(*rows, slots, None, None, "auto", *self._pages)
        self._length = lambda: owner.length + 1
        return self.keys, self.values


class FixedCache:
    """Each layer's keys and values are `[B, capacity, heads, D]`, whatever its window."""

    def __init__(self, layout: list[tuple[Any, ...]], capacity: int) -> None:
        self.capacity, self.layers = capacity, {}
        for index, device, dtype, (batch, heads), *depths in layout:
            shapes = [(batch, capacity, heads, depth) for depth in depths]
            self.layers[index] = [torch.empty(s, dtype=dtype, device=device) for s in shapes]
        self.length = torch.zeros((), dtype=torch.int64, device=device)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for pair in self.layers.values() for tensor in pair]

    def as_one_of(self, cache: Any, cross: list[Tensor]) -> Any:
        """For one forward pass."""
        twin = _with_layers(cache, lambda index: _FixedLayer(self, index))
        if cross:
            twin.cross_attention_cache = part = copy.copy(cache.cross_attention_cache)
            part.layers, states = [*map(copy.copy, part.layers)], iter(cross)
            for _, layer in _filled(part):
                layer.keys, layer.values = next(states), next(states)
        return twin

    def load(self, cache: Any, length: int) -> None:
        # A model's own attention multiplies the unused values by 0, so they must be finite.
        torch._foreach_zero_(self.tensors)
        targets, sources = [], []
        for index, layer in _filled(_own_part(cache)):
            for ours, theirs in zip(self.layers[index], (layer.keys, layer.values), strict=True):
                sources.append(theirs[:, :, :length] if theirs.shape[2] > length else theirs)
                # A window keeps only the latest.
                shape, (batch, token, head, step) = sources[-1].shape, ours.stride()
                start = (length - shape[2]) * token
                targets.append(ours.as_strided(shape, (batch, head, token, step), start))
        torch._foreach_copy_(targets, sources)
        self.length.fill_(length)

    def append_to(self, cache: Any, start: int, end: int) -> None:
        # Before 5.4, a static cache must be told where.
        options = {"cache_position": torch.arange(start, end, device=self.length.device)}
        for index, pair in self.layers.items():
            states = (tensor[:, start:end].transpose(1, 2) for tensor in pair)
            _own_part(cache).layers[index].update(*states, options)
