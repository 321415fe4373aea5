"""Runs a hybrid model's own `forward`, but with ours for its convolution and its delta rule."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import infini.ops as ops
from infini.ops._config import TORCH_SLOT
from infini.ops._integrations.probes import agree, attempt, noise, probing
from infini.ops._integrations.swaps import PLAIN_TENSORS, REFUSALS, Declined, Swap, needs_torch
from infini.ops._integrations.transformers.rebinding import names_in, rebound
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._binding import bind
from infini.ops.declare._dtypes import compute_dtype

Probe = tuple[tuple[Any, ...], dict[str, Any]]
# These mark packed sequences, which transformers heeds only with other packages installed.
_PACKING = ("cu_seqlens", "seq_idx")
_HELPER = "causal_conv1d_forward"  # Between a layer and its convolutions, in later releases.


def _convolve(
    operator: Any,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state: Tensor | None = None,
    dilation: int = 1,
) -> Any:
    if dilation != 1 or hidden_states.dim() != 3:
        return None
    return operator(hidden_states.mT, weight, bias, conv_state, activation=activation).mT


def _convolutions(has_state: bool) -> Iterator[Probe]:
    for tokens, bias, activation in ((1, None, "silu"), (6, noise(5), None)):
        tensors = noise(2, 5, tokens), *[noise(2, 5, 4)] * has_state, noise(5, 4), bias
        yield tensors, {"activation": activation}


def _recur(
    operator: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    chunk_size: int = 0,
) -> Any:
    dtype = compute_dtype(value.dtype)
    if initial_state is None:
        shape = len(value), value.shape[2], key.shape[3], value.shape[3]
        state = value.new_zeros(shape, dtype=dtype)
    else:
        state = initial_state.to(dtype, copy=True)
    out = operator(query, key, value, g, beta, state, use_qk_l2norm=use_qk_l2norm_in_kernel)
    return out, state if output_final_state else None


def _recurrences() -> Iterator[Probe]:
    for tokens, state in ((1, noise(2, 3, 4, 5)), (6, None)):
        q, k, gates = *noise(2, 2, tokens, 3, 4) / 2, noise(2, 2, tokens, 3).sigmoid()
        keywords: dict[str, Any] = {"g": -gates[0], "beta": gates[1], "initial_state": state}
        keywords |= {"output_final_state": True, "use_qk_l2norm_in_kernel": state is None}
        yield (q, k, noise(2, tokens, 3, 5)), keywords


class _Form(NamedTuple):
    role: str
    operator: str
    ours: Callable[..., Any]  # Takes the operator, and then their arguments by name.
    probes: Callable[[], Iterator[Probe]]


_CONVOLUTION = "convolution", "causal_conv1d", _convolve
_RULE = _Form("delta rule", "gated_delta_rule", _recur, _recurrences)
# By the name that a model's file gives its function.
_FORMS = {
    "causal_conv1d_fn": _Form(*_CONVOLUTION, lambda: _convolutions(False)),
    "causal_conv1d_update": _Form(*_CONVOLUTION, lambda: _convolutions(True)),
    "torch_chunk_gated_delta_rule": _RULE,
    "torch_recurrent_gated_delta_rule": _RULE,
}


def _in_plain_torch(function: Any) -> Any:
    """`kernels` wraps it in a module, and transformers in a choice of other packages' kernels."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return inspect.unwrap(function)


def _by_name(signature: inspect.Signature, args: Any, keywords: Any) -> dict[str, Any]:
    """Less the model's other keywords, which the function drops."""
    bound = signature.bind(*args, **keywords)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "kwargs"}


def _reference(name: str, *args: Any, **keywords: Any) -> Tensor:
    declaration = DECLARATIONS[name]
    values = bind(declaration, args, keywords)
    *states, out = declaration.reference(*values)
    for state in states:
        values[declaration.positions["state"]].copy_(state)
    return out


def _is_ours(theirs: Any, form: _Form) -> bool:
    """In its results, and in what it leaves in its arguments."""
    reference = functools.partial(_reference, form.operator)
    for probe in form.probes():
        args, keywords = pytree.tree_map_only(Tensor, Tensor.clone, probe)
        actual = theirs(*args, **keywords), args, keywords
        expected = form.ours(reference, **_by_name(inspect.signature(theirs), *probe)), *probe
        pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
        if not all(agree(a, e) for a, e in pairs if isinstance(e, Tensor)):
            return False
    return True


def _has_kernel(operator: str, device: torch.device) -> bool:
    """Slot 8 is no quicker than the model's own code, which may be another package's kernel."""
    return any(slot != TORCH_SLOT for slot in REGISTRY.platform(device).slots[operator])


def _replacement(theirs: Any, form: _Form) -> Callable[..., Any]:
    signature = inspect.signature(_in_plain_torch(theirs))

    def ours(*args: Any, **keywords: Any) -> Any:
        given = _by_name(signature, args, keywords)
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        if (
            all(type(tensor) in PLAIN_TENSORS for tensor in tensors)
            and all(keywords.get(name) is None for name in _PACKING)
            and _has_kernel(form.operator, tensors[0].device)
        ):
            try:
                if (result := form.ours(getattr(ops, form.operator), **given)) is not None:
                    return result
            except REFUSALS:
                pass
        return theirs(*args, **keywords)

    return ours


@functools.cache
def _with_ours(function: Any) -> tuple[list[str], Callable[..., Any]]:
    """The roles that we take in it, and what runs it so."""
    names, ours, roles = names_in(function), dict[str, Any](), list[str]()
    if _HELPER in names and (helper := _with_ours(_in_plain_torch(names[_HELPER])))[0]:
        roles, ours[_HELPER] = [*helper[0]], helper[1]
    with probing():
        for name, form in _FORMS.items():
            if name in names and attempt(_is_ours, _in_plain_torch(names[name]), form):
                ours[name] = _replacement(names[name], form)
                roles.append(form.role)
    return [*dict.fromkeys(roles)], rebound(function, ours) if ours else function


def _is_kernelized(module: nn.Module) -> bool:
    """What `kernelize` puts in the helper's place may keep the state elsewhere."""
    wrappers = vars(module).get("_kernel_funcs", {})
    return _HELPER in wrappers and "forward" in vars(wrappers[_HELPER])


class _RecurrentLayer(Swap):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.role = " and ".join(_with_ours(self.theirs)[0])
        if not self.role:
            raise Declined("its convolution is not a plain causal one")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        module = self.module
        forward = type(module).forward
        if forward is self.theirs and not (
            needs_torch() or torch.compiler.is_compiling() or _is_kernelized(module)
        ):
            forward = _with_ours(forward)[1]
        return forward(module, *args, **keywords)


def recognise(module: nn.Module) -> Swap | None:
    names = names_in(type(module).forward).keys()
    return _RecurrentLayer(module) if names & {_HELPER, *_FORMS} else None
