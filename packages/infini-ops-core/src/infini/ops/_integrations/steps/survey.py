"""All of a model that a recorded step takes for granted."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from infini.ops import _torch_probes
from infini.ops._integrations.swaps import (
    BOOKKEEPING,
    PLAIN_TENSORS,
    PLAIN_VALUES,
    Declined,
    Swap,
    has_global_hooks,
)

_BOOKKEEPING = BOOKKEEPING - {"training"} | {"forward", "_replicate_for_data_parallel"}
_PLAIN = frozenset(PLAIN_VALUES)


def _require_no_hooks(module: nn.Module) -> None:
    state = vars(module)
    for hook in (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values()):
        # transformers leaves its own behind, idle, once hidden states have been asked for.
        if getattr(hook, "__name__", "") != "output_capturing_hook":
            raise Declined(f"a `{type(module).__name__}` has a hook, which a replay would skip")
    if "forward" in state and not isinstance(state["forward"], Swap):
        raise Declined(f"the `forward` of a `{type(module).__name__}` has been replaced")


class Survey:
    """Its modules' classes and settings, their configs, and their tensors in a fixed order."""

    def __init__(self, model: nn.Module) -> None:
        if has_global_hooks():
            raise Declined("there is a global forward hook, which a replay would skip")
        self.settings: list[object] = [_torch_probes.tf32_setting()]
        self.tensors: list[Tensor] = []
        self._seen: set[int] = set()
        modules, values = [model], []
        for module in modules:  # Each `generate` pays for this loop.
            if id(module) in self._seen:
                continue
            self._seen.add(id(module))
            state = module.__dict__
            is_ours = "forward" not in state or isinstance(state["forward"], Swap)
            if not is_ours or state["_forward_hooks"] or state["_forward_pre_hooks"]:
                _require_no_hooks(module)
            if state.get("_compiled_call_impl"):
                raise Declined(f"a `{type(module).__name__}` is compiled")
            values += [state[name] for name in state if name not in _BOOKKEEPING]
            values += state["_parameters"].values()
            values += state["_buffers"].values()
            self.settings += (type(module).forward, *state["_modules"])
            modules += [child for child in state["_modules"].values() if child is not None]
        self._add(values)

    def _add(self, values: Any) -> None:
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                self.settings.append(value)
            elif kind in PLAIN_TENSORS:
                self.tensors.append(value)
                self.settings.append(Tensor)
            elif kind in (dict, list, tuple, set):
                if value and id(value) not in self._seen:
                    self._seen.add(id(value))
                    self._add(value.values() if kind is dict else value)
            elif isinstance(value, Tensor):
                raise Declined(f"it has a subclassed tensor, `{kind.__name__}`")
            elif hasattr(kind, "model_type"):  # A config.
                self._add([vars(value)])
            else:
                self.settings.append(kind)

    def places(self, indices: list[int]) -> list[object]:
        tensors = map(self.tensors.__getitem__, indices)
        return [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
