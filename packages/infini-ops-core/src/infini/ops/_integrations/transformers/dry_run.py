"""Learns which calls an accelerated model makes, with no weights and none of its arithmetic."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from infini.ops._config import Config
from infini.ops._errors import ArgumentValueError
from infini.ops._integrations.accelerate import accelerate
from infini.ops._integrations.steps.recording import named_arguments, our_call
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._binding import bind
from infini.ops.declare._call import Call

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::convolution")
_AUTOMATIC = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel")
_LARGE = 1 << 20  # Elements.
_GAP = 256  # Between the starts of two weights, which keeps them aligned and tells them apart.


def can_build(config: dict[str, Any]) -> bool:
    is_recent = int(transformers.__version__.split(".")[0]) >= 5
    return is_recent and str(config.get("model_type")) in transformers.CONFIG_MAPPING


def _without_weights(settings: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    """Its weights are all views of one tensor of zeros."""
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
    kinds = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    for name in _AUTOMATIC[config.is_encoder_decoder :]:
        kinds.append(getattr(transformers, name)._model_mapping.get(type(config), None))
    with torch.device("meta"):
        model = next(filter(None, kinds))._from_config(config, dtype=dtype).eval()
    size = max(p.numel() for p in model.parameters()) + _GAP * len(model.state_dict())
    zeros, start = {}, 0
    for module in model.modules():
        for name, weight in [*module.named_parameters(recurse=False)]:
            if weight.dtype not in zeros:
                zeros[weight.dtype] = torch.zeros(size, dtype=weight.dtype, device=device)
            view = zeros[weight.dtype][start : start + weight.numel()].view(weight.shape)
            setattr(module, name, nn.Parameter(view, weight.requires_grad))
            start += _GAP
        for name, buffer in [*module.named_buffers(recurse=False)]:
            setattr(module, name, torch.zeros_like(buffer, device=device))
    return model


class _Dry(TorchDispatchMode):
    """Our operators and torch's products give zeros."""

    def __init__(self, note: Callable[[Call], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(
        self, overload: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        name, given = overload._schema.name, named_arguments(overload, args, keywords)
        is_tuned = given.pop("auto_select", True)
        if ours := our_call(overload, given):
            declaration = DECLARATIONS[ours[0].__name__]
            call = Call(declaration, bind(declaration, (), ours[1]), Config())
            if is_tuned:
                self._note(call)
            made = [call.arguments[position].zero_() for position in call._omitted]
            made += [made[0].new_empty(0) for _ in overload._schema.returns[len(made) :]]
            return tuple(made) if len(made) > 1 else next(iter(made), None)
        if name in ("aten::_foreach_zero_", "aten::fill_"):  # Untouched, a cache takes no memory.
            tensor = args[0][0] if name == "aten::_foreach_zero_" else args[0]
            if tensor.is_cpu and tensor.numel() > _LARGE:
                return None if isinstance(args[0], list) else tensor
        if name in _PRODUCTS and args[0].is_cpu and "out" not in given:
            shapes = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
            return torch.zeros_like(overload(*shapes, **(keywords or {})), device="cpu")
        return overload(*args, **(keywords or {}))


def _inputs(model: Any, batch: int, length: int, is_padded: bool) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        mask = torch.ones(batch, length, dtype=torch.int64, device=model.device)
        mask[0, 0] = not is_padded
        return {name: torch.ones_like(mask), "attention_mask": mask}
    if name == "input_features" and hasattr(config, "max_source_positions"):
        shape: tuple[int, ...] = (config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "pixel_values" and isinstance(getattr(config, "image_size", None), int):
        shape = (config.num_channels, config.image_size, config.image_size)
    else:
        raise ArgumentValueError(f"its `{name}` cannot be made up; record a workload instead")
    return {name: torch.zeros(batch, *shape, dtype=model.dtype, device=model.device)}


def dry_run(
    settings: dict[str, Any],
    dtype: torch.dtype,
    device: torch.device,
    prompts: Iterable[tuple[int, int]],
    caches: Iterable[tuple[int, int]],
    note: Callable[[Call], None],
) -> None:
    """Each prompt is a batch and a length, and each cache a batch and a capacity."""
    model = _without_weights(settings, dtype, device)
    done, generates = accelerate(model), hasattr(model, "generate")
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 62

    def run(batch: int, length: int, is_padded: bool, count: int) -> None:
        inputs = _inputs(model, batch, length, is_padded)
        if not generates:
            model(**inputs)
            return
        options = {"do_sample": False, "num_beams": 1, "min_new_tokens": count}
        model.generate(**inputs, **options, max_new_tokens=count)

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad(), _Dry(note):
            for batch, capacity in caches if generates else ():
                shelf = model.generate._shelf
                shelf.steps, shelf.least_capacity = [], capacity
                run(batch, 2, False, 2)
            # The recorded step of a decoder alone does not depend on its prompt.
            count = 1 if "decoding" in done.swapped and not model.config.is_encoder_decoder else 2
            for batch, length in prompts:
                is_text = model.main_input_name == "input_ids"
                if length // 2 < longest and (is_text or length == 1):
                    for is_padded in {False, length > 1}:
                        run(batch, min(length, longest - 2), is_padded, count)
    finally:
        transformers.logging.set_verbosity(verbosity)
