"""`save_pretrained` for a model with quantised layers."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from infini.ops._catalog.quantized.checkpoints.layouts import OURS, as_saved
from infini.ops._integrations.quantized.modules import Quantized, QuantizedLinear
from infini.ops._integrations.quantized.siblings import place_siblings
from infini.ops._integrations.swaps import Swap


class _Saving(Swap):
    """The config is marked only meanwhile, since other models may share it."""

    method = "save_pretrained"
    _placed_after: object = None

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model = self.module
        call = inspect.signature(self.theirs).bind(model, *args, **keywords)
        state = dict(call.arguments.get("state_dict") or model.state_dict())
        for prefix, module in model.named_modules(remove_duplicate=False):
            for name in module.layouts if isinstance(module, Quantized) else ():
                for key, tensor in as_saved(module.quantized(name), f"{prefix}.{name}").items():
                    # Siblings share storage, which transformers would part on their device.
                    state[key] = state.get(key, tensor).to("cpu", copy=True)
        call.arguments.update(state_dict=state, save_original_format=False)
        before = vars(model.config).get("quantization_config")
        model.config.quantization_config = {"quant_method": OURS, "version": 1}
        try:
            return self.theirs(*call.args, **call.kwargs)
        finally:
            del model.config.quantization_config
            if before is not None:
                model.config.quantization_config = before

    def prepare(self) -> None:
        """For decoding."""
        if (move := QuantizedLinear.latest_move) is not self._placed_after:
            place_siblings(self.module)
            self._placed_after = move


def adopt(model: nn.Module) -> None:
    """Each transformers model in it that has quantised layers."""
    for module in model.modules():
        is_model = isinstance(module, PreTrainedModel)
        if is_model and any(isinstance(layer, Quantized) for layer in module.modules()):
            _Saving(module).install()
            place_siblings(module)
