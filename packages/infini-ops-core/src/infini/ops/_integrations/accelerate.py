"""Swaps what it recognises of a model for ours, and back."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from infini.ops._catalog.common.requirements import require_choice
from infini.ops._collector import collections_paused
from infini.ops._errors import ArgumentTypeError

if TYPE_CHECKING:
    from infini.ops._integrations.swaps import Swap

_ATTENTION = "attention"
_WHOLE = ("experts", "router")  # These stand for their children too.


class Acceleration:
    """What `accelerate` did to a model.

    Attributes:
        swapped: The name of each module that now runs on our operators, and what it computes.
            The attention function is under the name "attention", and `generate`'s loop under
            "decoding", and in training the loss under "loss".
        left: The name of each that does not, or that `quantize` passed over, and why. "decoding"
            moves here after a `generate` that ran eagerly.
    """

    def __init__(self, is_training: bool = False) -> None:
        self._is_training = is_training
        self.swapped: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self._undoings: list[Callable[[], None]] = []

    def undo(self) -> None:
        """Puts back all that `swapped` lists. Quantised layers stay so."""
        while self._undoings:
            self._undoings.pop()()
        self.swapped.clear()

    def __str__(self) -> str:
        lines = []
        for verb, entries in (("Swapped", self.swapped), ("Left", self.left)):
            names = collections.defaultdict(list)
            for name, text in entries.items():
                names[text].append(name or "the model")
            for text, (first, *rest) in names.items():
                lines.append(f"{verb} {first}{f' and {len(rest)} more' if rest else ''}: {text}")
        return "\n".join(lines)

    def _install(self, name: str, swap: Swap) -> None:
        if swap.method in vars(swap.module):
            self.left[name] = f"its `{swap.method}` has been replaced already"
        else:
            swap.trains = self._is_training
            self._undoings.append(swap.install())
            self.swapped[name] = swap.role

    def _swap_expansion(self, name: str, module: nn.Module) -> None:
        from infini.ops._integrations.swaps import Declined
        from infini.ops._integrations.transformers import latents

        try:
            if expansion := latents.recognise(module):
                self._install(name, expansion)
        except Declined as reason:
            self.left[name] = str(reason)

    def _swap_loss(self, name: str, module: nn.Module) -> None:
        from infini.ops._integrations.swaps import Declined
        from infini.ops._integrations.transformers import loss

        try:
            if swap := loss.recognise(module):
                self._install(name, swap)
        except Declined as reason:
            self.left[name] = str(reason)

    def _quantize_inputs(self, model: nn.Module) -> None:
        from infini.ops._catalog.quantized.weight import multiplies_in_fp8
        from infini.ops._integrations.quantized.modules import QuantizedLinear

        for name, module in model.named_modules():
            if isinstance(module, QuantizedLinear) and multiplies_in_fp8(module.quantized()):
                module.quantizes_inputs = True
                self.swapped[name] += ", with its inputs"
                self._undoings.append(functools.partial(setattr, module, "quantizes_inputs", False))

    def _swap_layer(self, name: str, module: nn.Module, owner: Any) -> None:
        from infini.ops._integrations import layers

        if _is_quantized(module):
            self.swapped[name] = module.role  # type: ignore[assignment]
            return
        swap = layers.recognise(module, self._is_training)
        if swap is None and _has_transformers():
            from infini.ops._integrations.transformers import (
                attention_layer,
                experts,
                recurrent_layer,
                routers,
            )

            swap = experts.recognise(module) or routers.recognise(module)
            swap = swap or recurrent_layer.recognise(module)
            if layer := attention_layer.recognise(module, owner):
                if layer.role:
                    self._install(name, layer)
                if layer.why_not_attention:
                    self.left[_ATTENTION] = layer.why_not_attention
                elif name in self.swapped:
                    self.swapped[_ATTENTION] = "with padding, windows, softcap and sinks"
                    self._swap_expansion(f"{name}.expand_kv", module)
                return
        parent = self.swapped.get(name.rpartition(".")[0], "")
        if swap is not None:
            self._install(name, swap)
        elif parent in _WHOLE or (isinstance(module, nn.Conv1d) and "convolution" in parent):
            return
        elif next(module.parameters(recurse=False), None) is not None:
            self.left[name] = f"there is no replacement for `{type(module).__name__}`"


def _has_transformers() -> bool:
    """No model is one of its own unless it has been imported."""
    is_loaded = "transformers.modeling_utils" in sys.modules
    return is_loaded and int(sys.modules["transformers"].__version__.split(".")[0]) >= 5


def _is_quantized(module: nn.Module) -> bool:
    modules = sys.modules.get("infini.ops._integrations.quantized.modules")
    return modules is not None and isinstance(module, modules.Quantized)


def _quantize(model: nn.Module, scheme: str, ignore: Sequence[str]) -> dict[str, str]:
    from infini.ops._catalog.quantized.schemes import SCHEMES
    from infini.ops._integrations.quantized.in_place import quantize_layers

    require_choice("quantize", scheme, tuple(SCHEMES))
    if not isinstance(ignore, (list, tuple)) or not all(isinstance(n, str) for n in ignore):
        raise ArgumentTypeError(f"`ignore` must be a list of names, not {ignore!r}")
    try:
        return quantize_layers(model, scheme, ignore)
    finally:  # What was converted before an interrupt must be saved as that.
        if _has_transformers():
            from infini.ops._integrations.transformers.saving import adopt

            adopt(model)


def accelerate(
    model: Any,
    *,
    quantize: str | None = None,
    ignore: Sequence[str] = (),
    quantize_inputs: bool = False,
    kv_cache_dtype: str = "auto",
    training: bool = False,
) -> Acceleration:
    """Runs what it recognises of any `nn.Module` on our operators, changing it in place.

    A transformers model's `generate` then replays one recorded, fused step: on a GPU, as a graph.
    With `kv_cache_dtype="fp8"`, that step keeps its keys and values in 8 bits.
    Wherever gradients or autocast are on, the model runs its own code, unless `training` is set.
    Then a language model that is given `labels` in training computes its logits only if asked.

    `quantize` is a scheme of `ops.quantize`, for the linears and experts that `ignore` does not
    name, by their full names or by `re:` and a pattern. Their original weights are dropped.
    With `quantize_inputs`, linears with fp8 weights round inputs of many rows to fp8 too.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"`accelerate` takes an `nn.Module`, not {type(model).__name__}")
    require_choice("kv_cache_dtype", kv_cache_dtype, ("auto", "fp8"))
    from infini.ops._integrations.probes import probing
    from infini.ops._integrations.swaps import Declined

    unquantized = {} if quantize is None else _quantize(model, quantize, ignore)
    done, owners = Acceleration(training), dict[str, Any]()
    with probing(), collections_paused():
        for name, module in model.named_modules():
            is_model = hasattr(type(module), "_supports_sdpa")
            owners[name] = module if is_model else owners.get(name.rpartition(".")[0])
            try:
                done._swap_layer(name, module, owners[name])
            except Declined as reason:
                done.left[name] = str(reason)
    if _has_transformers():
        from infini.ops._integrations.transformers import generation

        for name, module in model.named_modules():
            if training:
                done._swap_loss(f"{name}.loss".removeprefix("."), module)
            if generation.can_generate(module):
                entry = f"{name}.decoding".removeprefix(".")
                report = entry, done.swapped, done.left
                done._install(entry, generation.Generate(module, kv_cache_dtype == "fp8", *report))
    elif any(owner is not None for owner in owners.values()):
        done.left[_ATTENTION] = done.left["decoding"] = "it needs transformers 5"
    if quantize_inputs:
        done._quantize_inputs(model)
    done.left.update(unquantized)
    return done
