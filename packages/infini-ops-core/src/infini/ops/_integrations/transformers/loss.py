"""A language model's loss without its logits.

The model's own `forward` runs. Its head hands on `Logits`, which stand for the product until they
reach the loss, or until anything else needs their values.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

import infini.ops as ops
from infini.ops._errors import ExecutionError
from infini.ops._integrations.layers import Linear
from infini.ops._integrations.swaps import Declined, Swap, is_watched
from infini.ops._integrations.training import lowered
from infini.ops._integrations.transformers.deferred import Deferred, computed


class Logits(Deferred):
    """`linear(*factors) * inner`, or with `outer`, its `tanh` times that."""

    def __init__(self, *factors: Any) -> None:
        self.factors, self.inner = factors, 1.0
        self.outer: float | None = None
        self.made: Tensor | None = None
        self.dtype, self.device = factors[0].dtype, factors[0].device
        self.shape = torch.Size((*factors[0].shape[:-1], factors[1].shape[0]))
        self.version = None if torch.compiler.is_compiling() else factors[1]._version

    def tensor(self) -> Tensor:
        if self.made is None:
            if self.version not in (None, self.factors[1]._version):
                raise ExecutionError(
                    "the head's weight has changed since these logits were put off; use them "
                    "before the optimizer's step, or call the model without `labels`"
                )
            made = ops.linear(*self.factors)
            made = made if self.inner == 1 else made * self.inner
            self.made = (made if self.outer is None else made.tanh() * self.outer).to(self.dtype)
        return self.made

    def _with(self, inner: float, outer: float | None, dtype: torch.dtype) -> Logits:
        twin = Logits(*self.factors)
        twin.inner, twin.outer, twin.dtype, twin.version = inner, outer, dtype, self.version
        return twin

    def __mul__(self, factor: Any) -> Any:
        if self.made is not None or type(factor) not in (int, float) or not factor > 0:
            return self.tensor() * computed(factor)
        if self.outer is None:
            return self._with(self.inner * factor, None, self.dtype)
        return self._with(self.inner, self.outer * factor, self.dtype)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        if type(divisor) in (int, float) and divisor > 0:
            return self * (1 / divisor)
        return self.tensor() / computed(divisor)

    def tanh(self) -> Any:
        is_known = self.made is None and self.outer is None
        return self._with(self.inner, 1.0, self.dtype) if is_known else self.tensor().tanh()

    def float(self) -> Any:
        if self.made is None:
            return self._with(self.inner, self.outer, torch.float32)
        return self.made.float()

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), keywords: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not keywords:
            return args[0].tanh()
        return Deferred.__torch_function__(function, _, args, keywords)


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda logits, *args: getattr(logits.tensor(), name)(*computed(args))


# Python looks these up on the class.
for _name in "add radd sub rsub rtruediv neg pow matmul lt le gt ge len iter setitem repr".split():  # noqa: SIM905
    setattr(Logits, f"__{_name}__", _passed_on(f"__{_name}__"))


def causal_loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **rest: Any,
) -> Any:
    """What `ForCausalLMLoss` gives."""
    if type(logits) is not Logits or logits.made is not None or logits.shape[-1] != vocab_size:
        options = num_items_in_batch, ignore_index, shift_labels
        return ForCausalLMLoss(computed(logits), labels, vocab_size, *options, **rest)
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    (hidden, weight, bias), scale = logits.factors, logits.inner * (logits.outer or 1)
    if not math.isclose(scale, 1, rel_tol=1e-12):
        hidden, bias = hidden * scale, None if bias is None else bias * scale
    loss = ops.linear_cross_entropy(
        hidden.flatten(0, -2),
        weight,
        shift_labels.flatten().to(hidden.device),
        linear_bias=bias,
        reduction="mean" if num_items_in_batch is None else "sum",
        ignore_index=ignore_index,
        softcap=logits.outer or 0.0,
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _put_off(*factors: Any) -> Logits:
    return Logits(*lowered(*factors))


def _head_of(model: Any) -> Linear | None:
    """Unless it has since been wrapped, as by an adapter, or hooked, as by a shard of its own."""
    head = model.get_output_embeddings()
    swap = None if head is None else head.__dict__.get("forward")
    return swap if isinstance(swap, Linear) and not is_watched(head) else None


class Loss(Swap):
    role = "loss, without the logits"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if _head_of(model) is None:
            raise Declined("its head is not a plain linear")
        self._labels = [*inspect.signature(self.theirs).parameters].index("labels") - 1

    def install(self) -> Callable[[], None]:
        remove, state = super().install(), vars(self.module)
        state["_loss_function"] = causal_loss
        return functools.partial(_remove, remove, self._owner)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model = self.module
        labels = args[self._labels] if len(args) > self._labels else keywords.get("labels")
        is_training = labels is not None and model.training and torch.is_grad_enabled()
        # `DataParallel` gathers only tensors.
        head = _head_of(model) if is_training and "_is_replica" not in model.__dict__ else None
        if head is None or model.loss_function is not causal_loss:
            return type(model).forward(model, *args, **keywords)
        head.put_off = _put_off
        try:
            return type(model).forward(model, *args, **keywords)
        finally:
            head.put_off = None


def _remove(remove_swap: Callable[[], None], owner: Callable[[], Any]) -> None:
    remove_swap()
    if (state := getattr(owner(), "__dict__", {})).get("_loss_function") is causal_loss:
        del state["_loss_function"]


def recognise(model: nn.Module) -> Loss | None:
    """Raises `Declined` for a language model whose loss is another."""
    if not hasattr(type(model), "loss_function") or not hasattr(model, "generate"):
        return None
    if "labels" not in inspect.signature(type(model).forward).parameters:
        return None
    own = LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    if vars(model).get("_loss_function", own) is not ForCausalLMLoss:
        raise Declined("it is not transformers' causal loss")
    return Loss(model)
