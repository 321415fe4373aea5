"""One decoding step of a model, recorded on inputs and a cache of its own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from infini.ops._integrations.steps.fusion import optimize
from infini.ops._integrations.steps.program import Run
from infini.ops._integrations.steps.recording import record
from infini.ops._integrations.steps.replay import replay_of
from infini.ops._integrations.steps.routes import Routes
from infini.ops._integrations.steps.survey import Survey
from infini.ops._integrations.swaps import Declined
from infini.ops._integrations.transformers import cache as caches
from infini.ops._integrations.transformers.inputs import Inputs
from infini.ops._integrations.transformers.states import States

# How far a replay's logits may be from the model's own, over their norm. Rounding does far less.
_TOLERANCES = {torch.float8_e4m3fn: 0.3, torch.bfloat16: 0.1, torch.float16: 0.02}
_WIDE_TOLERANCE = 2e-3


def _corner(padded: Tensor, tensor: Tensor) -> Tensor:
    return (
        padded if padded.shape == tensor.shape else padded.as_strided(tensor.shape, padded.stride())
    )


def _cross_shapes(cache: Any, inputs: Inputs) -> list[tuple[int, ...]]:
    shapes = (tensor.shape for tensor in caches.cross_states(cache))
    return [(b, heads, inputs.source or keys, d) for b, heads, keys, d in shapes]


class Step:
    def __init__(self, inputs: Inputs, cache: Any, capacity: int, is_fp8: bool) -> None:
        self._tree, self._kinds = inputs.tree, inputs.kinds
        self._layout = caches.layout_of(cache), _cross_shapes(cache, inputs)
        self.cache = caches.FixedCache(self._layout[0], capacity, is_fp8)
        self.states = States(cache)
        self._leaves = [
            leaf.new_empty([capacity if size is None else size for size in kind[0]])
            if isinstance(leaf, Tensor)
            else leaf
            for leaf, kind in zip(inputs.leaves, inputs.kinds, strict=True)
        ]
        states = zip(caches.cross_states(cache), self._layout[1], strict=True)
        self._cross = [tensor.new_empty(shape) for tensor, shape in states]
        self._given: list[Any] = []
        own = {id(leaf): padded for leaf, padded in zip(inputs.leaves, self._leaves, strict=True)}
        self._tokens, self._positions, self._mask = (
            own.get(id(leaf)) for leaf in (inputs.tokens, inputs.positions, inputs.mask)
        )
        self._is_regular = inputs.are_regular
        self._returned: tuple[Any, Any] = (None, None)

    @property
    def needs_only_tokens(self) -> bool:
        return self._is_regular and bool(self._given)

    def takes(self, inputs: Inputs) -> bool:
        return (inputs.kinds, inputs.tree, inputs.are_regular) == (
            self._kinds,
            self._tree,
            self._is_regular,
        )

    def suits(self, inputs: Inputs, cache: Any, survey: Survey) -> bool:
        return (
            self.takes(inputs)
            and self._layout == (caches.layout_of(cache), _cross_shapes(cache, inputs))
            and self.states.suit(cache)
            and self._places == survey.places(self._weights)
        )

    def load(self, cache: Any, length: int) -> None:
        """Begins on a sequence."""
        self.cache.load(cache, length)
        self.states.load(cache)
        for padded in (*self._leaves, *self._cross):
            if isinstance(padded, Tensor):
                padded.zero_()
        for padded, tensor in zip(self._cross, caches.cross_states(cache), strict=True):
            _corner(padded, tensor).copy_(tensor)
        if self._is_regular and self._mask is not None:
            self._mask.fill_(1)  # What is to come is hidden by the causal mask.
        self._given = []

    def _take(self, inputs: Inputs) -> None:
        for padded, leaf, last in itertools.zip_longest(self._leaves, inputs.leaves, self._given):
            if isinstance(leaf, Tensor) and (leaf is not last or leaf.dim() < 3):
                _corner(padded, leaf).copy_(leaf)
        self._given = inputs.leaves

    def record(
        self,
        model: Any,
        inputs: Inputs,
        cache: dict[str, Any],
        survey: Survey,
        routes: Routes,
        expected: Tensor,
    ) -> None:
        """Holds its logits to `expected`, and must be loaded again. `cache` is a keyword."""
        ((name, theirs),) = cache.items()
        self._take(inputs)
        keywords = pytree.tree_unflatten(self._leaves, self._tree)
        keywords[name] = self.cache.as_one_of(theirs, self._cross)

        def work() -> list[Tensor]:
            if inputs.source:  # Or the model would wait to see whether there is any padding.
                is_padding, dtype = keywords["attention_mask"][:, None, None] == 0, model.dtype
                keywords["attention_mask"] = is_padding.to(dtype) * torch.finfo(dtype).min
            outputs = model(**keywords, return_dict=True)
            self._names = [key for key, value in outputs.items() if isinstance(value, Tensor)]
            self._outputs = type(outputs)
            return [outputs[key] for key in self._names]

        given = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        given += [*self._cross, self.cache.length, *itertools.chain(*self.cache.scales.values())]
        with self.states.lent_to(keywords[name]):
            program = record(work, survey.tensors, given, self.cache.tensors + self.states.tensors)
        optimize(program)
        read = {b.storage() for node in program.nodes for b in node.reads if b.storage}
        self._weights = [i for i, t in enumerate(survey.tensors) if t.untyped_storage() in read]
        self._places = survey.places(self._weights)
        counters = [self.cache.length]
        if self._is_regular and self._positions is not None:
            counters.append(self._positions)
        advance = functools.partial(torch._foreach_add_, counters, 1)
        self._replay = replay_of(
            program, advance, self._tokens if self._is_regular else None, self.cache.length.device
        )
        runs = self._replay.rehearse, functools.partial(routes.followed_by, program)
        if not any(self._agree(run, expected) for run in runs):
            raise Declined("on a cache of fixed size, it gives other logits")
        self._require_windows(program.bound(), caches.windows_of(theirs))

    def _agree(self, run: Callable[[], list[Tensor] | None], expected: Tensor) -> bool:
        with self.states.kept():
            results = run()
        if results is None:
            return False
        logits = results[self._names.index("logits")]
        tolerance = _TOLERANCES.get(self.cache.tensors[0].dtype, _WIDE_TOLERANCE)
        error = (logits.float() - expected).nan_to_num(0).norm()
        size = expected.float().nan_to_num(0, 0, 0).norm()
        return bool(error <= tolerance * size) and logits.isnan().equal(expected.isnan())

    def _require_windows(self, run: Run, windows: dict[int, int]) -> None:
        """A model may leave its window to the cache, which one short step would not show."""
        capacity = self.cache.capacity
        dropped = [
            tensor[:, : capacity - window]
            for index, window in windows.items()
            for tensor in self.cache.layers[index]
            if window < capacity
        ]
        if not dropped:
            return
        if self._mask is not None:
            self._mask.fill_(1)
        self.cache.length.fill_(capacity - 1)
        logits = []
        for value in (0, 1):
            for tensor in dropped:
                tensor.fill_(value)
            with self.states.kept():
                logits.append(run()[self._names.index("logits")].nan_to_num(0))
        if not logits[0].equal(logits[1]):
            raise Declined("only its cache keeps attention within its window")

    def launch(self, inputs: Inputs) -> None:
        self._take(inputs)
        self._replay.launch()

    def launch_on(self, tokens: Tensor) -> None:
        assert self._tokens is not None
        self._tokens.copy_(tokens[:, -1:])
        self._replay.launch(has_only_latest_changed=True)

    def outputs(self) -> Any:
        """Of the step that was launched."""
        if (results := self._replay.results()) is not self._returned[0]:
            self._returned = results, self._outputs(**dict(zip(self._names, results, strict=True)))
        return self._returned[1]

    def rest(self) -> None:
        self._replay.rest()
        self._given = []
