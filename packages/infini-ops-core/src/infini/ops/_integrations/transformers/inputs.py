"""What a model is given for one decoding step."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import GenerationMixin

from infini.ops._integrations.swaps import PLAIN_VALUES, Declined
from infini.ops.declare._sizes import bucket

_LEAST_SOURCE = 64


@functools.cache
def _parameters_of(forward: Any) -> Any:
    return inspect.signature(forward).parameters


def _prepares_as_usual(model: Any) -> bool:
    return all(
        getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)
        for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    )


class Inputs:
    """A step's keywords but for the cache, with the shapes that they are padded to."""

    def __init__(self, model: Any, keywords: dict[str, Any], length: int, ones: Tensor) -> None:
        """`ones` is a column of them."""
        is_pair = model.config.is_encoder_decoder
        name = "decoder_attention_mask" if is_pair else "attention_mask"
        if keywords.get(name) is None and name in _parameters_of(type(model).forward):
            keywords[name] = ones.expand(-1, length + 1)  # The model would make it on the host.
        mask = keywords.get(name)
        if mask is not None and getattr(mask, "shape", ())[1:] != (length + 1,):
            raise Declined("its attention mask is not one row of tokens for each sequence")
        self.source: int | None = None  # What an encoder's text is padded to.
        texts = []
        if is_pair and model.main_input_name == "input_ids":
            states = keywords["encoder_outputs"][0]
            self.source = max(bucket(states.shape[1]), _LEAST_SOURCE)
            if keywords.get("attention_mask") is None:
                keywords["attention_mask"] = ones.expand(states.shape[:2])
            texts = [states, keywords["attention_mask"]]
        self.leaves, self.tree = pytree.tree_flatten(dict(sorted(keywords.items())))
        self.mask = mask
        prefix = "decoder_" * is_pair
        self.tokens, self.positions = (
            keywords.get(prefix + n) for n in ("input_ids", "position_ids")
        )
        known = (self.tokens, self.positions, mask, keywords.get("attention_mask"))
        # Then the next inputs are these with a new token, one position on.
        self.are_regular = (
            self.tokens is not None
            and _prepares_as_usual(model)
            and all(
                any(value is other for other in known)
                for value in keywords.values()
                if isinstance(value, Tensor)
            )
        )
        self.kinds: list[Any] = []
        for leaf in self.leaves:
            if isinstance(leaf, Tensor):
                shape: list[int | None] = [*leaf.shape]
                if leaf is mask or any(leaf is text for text in texts):
                    shape[1] = None if leaf is mask else self.source
                self.kinds.append((shape, leaf.dtype, leaf.device))
            elif type(leaf) in PLAIN_VALUES:
                self.kinds.append(leaf)
            else:
                raise Declined(f"a step takes a `{type(leaf).__name__}`")
