"""Stands in for the model in transformers' own sampling loop, and answers from recorded steps."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from infini.ops._collector import collections_paused
from infini.ops._errors import describe
from infini.ops._integrations.steps.recording import Unmeasured
from infini.ops._integrations.steps.replay import require_replay
from infini.ops._integrations.steps.routes import Routes
from infini.ops._integrations.steps.survey import Survey
from infini.ops._integrations.swaps import Declined
from infini.ops._integrations.transformers import cache as caches
from infini.ops._integrations.transformers.inputs import Inputs
from infini.ops._integrations.transformers.step import Step
from infini.ops._interrupts import raise_if_interrupted
from infini.ops.declare._sizes import bucket

_KEPT_STEPS = 4
ROOM = 256  # For new tokens, before a cache must grow.


class Shelf:
    """A model's recorded steps that are not in use, the latest last."""

    least_capacity = ROOM

    def __init__(self, is_fp8: bool) -> None:
        self.is_fp8 = is_fp8
        self.settings: list[object] = []
        self.steps: list[Step] = []
        self.refusals: dict[object, str] = {}  # Those that took a recording to find.

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self.is_fp8,)

    def take(self, inputs: Inputs, cache: Any, survey: Survey, capacity: int) -> Step | None:
        if survey.settings != self.settings:
            self.settings, self.steps, self.refusals = survey.settings, [], {}
        if reason := self.refusals.get(str(inputs.tree)):
            raise Declined(reason)
        for step in sorted(self.steps, key=lambda step: step.cache.capacity):
            if step.cache.capacity >= capacity and step.suits(inputs, cache, survey):
                with contextlib.suppress(ValueError):  # Another thread was first.
                    self.steps.remove(step)
                    return step
        # The one that is recorded next serves all that these did.
        self.steps = [step for step in self.steps if not step.takes(inputs)][1 - _KEPT_STEPS :]
        return None


class Decoder:
    """The prompt runs on the model and its own cache, which is brought up to date at the end."""

    def __init__(self, model: Any, shelf: Shelf, max_length: int | None, hands_back: bool) -> None:
        self._model, self._shelf, self.max_length = model, shelf, max_length or 1 << 62
        self._hands_back = hands_back
        self.refusal: str | None = None
        self._step: Step | None = None
        self._is_launched, self._skipped_updates = False, 0
        self._length = self._handed_back = 0  # Tokens in our cache, and in the model's.
        self._options: dict[str, Any] = {}  # What the loop adds to the model's keywords.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        return False

    def _update_model_kwargs_for_generation(self, outputs: Any, keywords: Any, **more: Any) -> Any:
        update = self._model._update_model_kwargs_for_generation
        if self._step is not None and self._step.needs_only_tokens:
            self._skipped_updates += 1
        else:
            self._keywords = update(outputs, keywords, **more)
        return self._keywords

    def _catch_up(self) -> None:
        """transformers' own update works in place, so the loop sees it."""
        update = self._model._update_model_kwargs_for_generation
        count, self._skipped_updates = self._skipped_updates, 0
        if count:
            update({}, self._keywords, self._model.config.is_encoder_decoder, count)

    def prepare_inputs_for_generation(self, tokens: Tensor, **keywords: Any) -> dict[str, Any]:
        self._options = {name: keywords[name] for name in keywords.keys() - self._keywords.keys()}
        self._tokens = tokens
        return {}

    def __call__(self, **_: Any) -> Any:
        outputs = None
        if not (self._is_launched or self.refusal or self._launch(self._tokens)):
            try:
                outputs = self._begin()
            except Declined as reason:
                self.refusal = str(reason)
        if self._is_launched:
            assert self._step is not None
            self._is_launched, self._length = False, self._length + 1
            return self._step.outputs()
        return self._own_step() if outputs is None else outputs

    def _own_step(self) -> Any:
        prepare = self._model.prepare_inputs_for_generation
        inputs = prepare(self._tokens, **self._options, **self._keywords)
        return self._model(**inputs, return_dict=True)

    def _inputs(self, tokens: Tensor) -> Inputs:
        keywords = self._options | self._keywords | {self._cache_name: self._tally}
        inputs = dict(self._model.prepare_inputs_for_generation(tokens, **keywords))
        if inputs.pop(self._cache_name, None) is not self._tally:
            raise Declined("it does not pass its cache on to each step")
        return Inputs(self._model, inputs, self._length, self._ones)

    def launch_ahead(self, tokens: Tensor) -> None:
        """The step may never be wanted, and a recurrent state cannot take it back."""
        if self._step is not None and not (self._hands_back and self._step.states.tensors):
            self._launch(tokens)

    def _launch(self, tokens: Tensor) -> bool:
        """The step for the last of these, if the one in use can take it."""
        step = self._step
        if step is None or self._length >= step.cache.capacity:
            return False
        if step.needs_only_tokens:
            step.launch_on(tokens)
            self._is_launched = True
        else:
            with contextlib.suppress(Declined):
                if step.takes(inputs := self._inputs(tokens)):
                    step.launch(inputs)
                    self._is_launched = True
        return self._is_launched

    def _begin(self) -> Any:
        """Launches a step from the shelf. Or records one, and returns the model's own outputs."""
        last = self._step
        self.finish(hands_back=True)
        self._catch_up()
        names = [name for name, value in self._keywords.items() if isinstance(value, Cache)]
        if len(names) != 1 or not self._keywords.get("use_cache"):
            raise Declined("it keeps no `Cache`")
        self._cache_name, cache = names[0], self._keywords[names[0]]
        caches.require_known(cache)
        require_replay(device := caches.layout_of(cache)[0][1])
        self._ones = torch.ones(len(self._tokens), 1, dtype=torch.int64, device=device)
        self._length = self._handed_back = length = int(cache.get_seq_length())
        self._tally = caches.tally(cache, lambda: self._length)
        inputs, survey = self._inputs(self._tokens), Survey(self._model)
        if last is not None and not last.takes(inputs):
            self._shelf.refusals[str(inputs.tree)] = "its inputs change shape from step to step"
        left = self.max_length - self._tokens.shape[1]
        capacity = max(bucket(length + min(left, ROOM)), self._shelf.least_capacity)
        if step := self._shelf.take(inputs, cache, survey, capacity):
            step.load(cache, length)
            step.launch(inputs)
            self._step, self._is_launched = step, True
            return None
        return self._record(inputs, cache, survey, capacity)

    @collections_paused()
    def _record(self, inputs: Inputs, cache: Any, survey: Survey, capacity: int) -> Any:
        try:
            with torch.inference_mode(False), torch.no_grad():  # Later calls may be outside it.
                step = Step(inputs, cache, capacity, self._shelf.is_fp8)
        except torch.OutOfMemoryError:
            self._shelf.steps = []
            raise Declined("there is no memory for a cache of fixed size") from None
        step.load(cache, self._length)
        routes = Routes()
        with Unmeasured(), routes:
            outputs = self._own_step()
        self._length = self._handed_back = self._length + 1
        try:
            after = Survey(self._model)
            is_same = all(a is b for a, b in zip(after.tensors, survey.tensors, strict=False))
            if after.settings != survey.settings or not is_same:
                raise Declined("a step changes the model's own state")
            with torch.inference_mode(False), torch.no_grad():
                keyword = {self._cache_name: cache}
                step.record(self._model, inputs, keyword, survey, routes, outputs.logits)
            step.load(cache, self._length)
            self._step = step
        except Exception as error:  # Whatever stops a recording, the model's own step has run.
            raise_if_interrupted()
            is_worded = isinstance(error, Declined)
            self.refusal = str(error) if is_worded else f"recording raised {describe(error)}"
            if not isinstance(error, torch.OutOfMemoryError):
                self._shelf.refusals[str(inputs.tree)] = self.refusal
        return outputs

    def finish(self, hands_back: bool) -> None:
        step, self._step, self._is_launched = self._step, None, False
        self._tally = None
        if step is None:
            return
        step.rest()
        if hands_back and self._handed_back < self._length:
            cache = self._keywords[self._cache_name]
            step.cache.append_to(cache, self._handed_back, self._length)
            step.states.store(cache)
        self._shelf.steps.append(step)
