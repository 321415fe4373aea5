"""The layers that any PyTorch model may have: linears, norms, activations and gated MLPs."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import infini.ops as ops
from infini.ops import _torch_probes
from infini.ops._integrations import training
from infini.ops._integrations.probes import agree, attempt, noise, result_of, twin_with
from infini.ops._integrations.swaps import (
    BOOKKEEPING,
    PLAIN_TENSORS,
    PLAIN_VALUES,
    REFUSALS,
    Declined,
    Swap,
    is_watched,
    needs_torch,
    settings_of,
)

# Other linears are not probed: they may be sharded, and wait for other ranks. True if `[K, N]`.
LINEARS = {
    "torch.nn.modules.linear.Linear.forward": False,
    "transformers.models.falcon.modeling_falcon.FalconLinear.forward": False,
    "transformers.pytorch_utils.Conv1D.forward": True,
}
_ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "none": functional.gelu,
    "tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_known_norms: dict[object, tuple[float, bool, float]] = {}  # A model has hundreds that are alike.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Layer(Swap):
    """Ours serves a call with plain tensors, while the module is as it was recognised."""

    arity = 1

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._settings = settings_of(module)

    def is_intact(self, module: Any) -> bool:
        is_same = type(module).forward is self.theirs
        for name, value in self._settings.items():
            is_same &= getattr(module, name, None) == value
        return is_same

    compute: Callable[..., Any]  # Takes the module first. `None` leaves the call to it.

    def trained(self, module: Any, *args: Any) -> Any:
        """In place of `compute` when gradients or autocast are on."""
        return None

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        module, is_training = self.module, needs_torch()
        is_plain = len(args) == self.arity and not keywords and type(args[0]) is Tensor
        if is_plain and (self.trains or not is_training) and self.is_intact(module):
            try:
                compute = self.trained if is_training else self.compute
                if (result := compute(module, *args)) is not None:
                    return result
            except REFUSALS:
                pass
        return type(module).forward(module, *args, **keywords)


class Bypassed(Layer):
    """A child that its parent's swap does not call."""

    def __init__(self, parent: nn.Module, name: str) -> None:
        super().__init__(getattr(parent, name))
        self._name = name

    def is_unchanged_in(self, parent: Any) -> bool:
        child = parent._modules.get(self._name)
        return (
            child is self.module
            and self.is_intact(child)
            and not is_watched(child)
            and isinstance(vars(child).get("forward", self), Swap)
        )


def fits(tensor: Any, input: Tensor) -> bool:
    return tensor is None or (type(tensor) in PLAIN_TENSORS and tensor.dtype is input.dtype)


def forward_name(module: nn.Module) -> str:
    forward = type(module).forward
    return f"{forward.__module__}.{getattr(forward, '__qualname__', '')}"


class Linear(Layer):
    """It trains in torch, whose products are as fast and take less of the host's time."""

    role = "linear"
    put_off: Callable[..., Any] | None = None  # While set, it takes the factors of a trained call.

    def __init__(self, module: Any, is_training: bool = False) -> None:
        super().__init__(module)
        weight = module.weight
        # FSDP makes it plain for each pass.
        is_plain = type(weight) in PLAIN_TENSORS or (is_training and hasattr(weight, "placements"))
        if not is_plain or weight.dtype not in _FLOATS:
            raise Declined("its weight is quantized, sharded or not yet made")
        self._settings, self._is_transposed = {}, LINEARS[forward_name(module)]

    def compute(self, module: Any, input: Tensor) -> Tensor | None:
        weight, bias = module.weight, module.bias
        if weight is None or not (fits(weight, input) and fits(bias, input)):
            return None
        return ops.linear(input, weight.T if self._is_transposed else weight, bias)

    def factors(self, module: Any) -> tuple[Tensor, Tensor | None] | None:
        """The weight as `[N, K]`, and the bias, if they are plain tensors."""
        weight, bias = module.weight, module.bias
        if type(weight) not in PLAIN_TENSORS or not fits(bias, weight):
            return None
        return weight.T if self._is_transposed else weight, bias

    def trained(self, module: Any, *args: Any) -> Any:
        factors = None if self.put_off is None else self.factors(module)
        return None if self.put_off is None or factors is None else self.put_off(*args, *factors)


class _Embedding(Layer):
    role = "embedding, in training"

    def compute(self, module: Any, input: Tensor) -> None:
        return None

    def trained(self, module: Any, *args: Any) -> Any:
        weight, (input,) = module.weight, args
        is_plain = type(weight) in PLAIN_TENSORS and weight.requires_grad
        if not is_plain or module.max_norm or module.sparse or module.scale_grad_by_freq:
            return None
        if torch.compiler.is_compiling() or not training.has_kernel(
            "embedding_backward", weight.device
        ):
            return None
        # Ours would give zeros for a bad index, where torch's stops.
        torch._assert_async(((input >= 0) & (input < len(weight))).all())
        return ops.embedding(input, weight, module.padding_idx)


class _Norm(Layer):
    role = "norm"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._dtypes = training.ResultDtypes()
        shapes = {name: p.shape for name, p in module._parameters.items() if p is not None}
        is_simple = len(shapes) <= 2 and len({*shapes.values()}) <= 1 and not module._buffers
        if is_simple and not module._modules and all(len(s) == 1 for s in shapes.values()):
            self._names = [*shapes]
            widths = next(iter(shapes.values()), getattr(module, "normalized_shape", (6, 1000)))
            state = [item for item in vars(module).items() if item[0] not in BOOKKEEPING]
            is_plain = all(type(value) in (*PLAIN_VALUES, tuple) for _, value in state)
            key = (self.theirs, repr((state, shapes))) if is_plain else None
            if key in _known_norms:
                self._eps, self._is_centred, self._offset = _known_norms[key]
                return
            epsilons = [value for name, value in self._settings.items() if "eps" in name.lower()]
            for eps, is_centred, offset in itertools.product(
                [value for value in epsilons if isinstance(value, float)] or [1e-5, 1e-6],
                (False, True),
                (0.0, 1.0),
            ):
                self._eps, self._is_centred, self._offset = eps, is_centred, offset
                is_ours = not offset if is_centred else len(shapes) < 2
                if is_ours and all(self._matches(module, width) for width in widths):
                    if key:
                        _known_norms[key] = eps, is_centred, offset
                    return
        raise Declined("it is not an RMS or layer norm of the last dimension alone")

    def _matches(self, module: Any, width: int) -> bool:
        def theirs(input: Tensor) -> Tensor | None:
            given = {n: t.to(input.dtype) for n, t in zip(self._names, affine, strict=False)}
            return result_of(module, input, _parameters=module._parameters | given)

        affine = [noise(width) for _ in self._names]
        for rows, scale in (((2,), 1e3), ((2, 3), abs(self._eps) ** 0.5), ((1, 2, 3), 1)):
            input = (noise(*rows, width) + 0.5) * scale
            centred = input - input.mean(-1, keepdim=True) * self._is_centred
            expected = centred * (centred.square().mean(-1, keepdim=True) + self._eps).rsqrt()
            if affine:
                expected = expected * (affine[0] + self._offset) + sum(affine[1:])
            if not agree(theirs(input), expected):
                return False
        return getattr(theirs(input.bfloat16()), "dtype", None) is torch.bfloat16

    def _affine(self, module: Any) -> list[Any]:
        return [*(getattr(module, name) for name in self._names), None, None][:2]

    def _apply(self, input: Tensor, weight: Any, bias: Any) -> Tensor:
        if self._is_centred:
            return ops.layer_norm(input, weight, bias, self._eps)
        return ops.rms_norm(input, weight, self._eps, weight_offset=self._offset)

    def compute(self, module: Any, input: Tensor) -> Tensor | None:
        weight, bias = self._affine(module)
        is_plain = fits(weight, input) and fits(bias, input)
        return self._apply(input, weight, bias) if is_plain else None

    def trained(self, module: Any, *args: Any) -> Any:
        affine, (input,) = self._affine(module), args
        if not torch._C._is_any_autocast_enabled() and all(fits(t, input) for t in affine):
            return self._apply(input, *affine)
        if torch.compiler.is_compiling() or not all(fits(t, t) for t in affine):
            return None
        dtype = self._dtypes.of(module, input)
        with _torch_probes.without_autocast():
            is_wider = dtype.itemsize > input.itemsize
            return self._apply(input.to(dtype) if is_wider else input, *affine).to(dtype)


class _GatedNorm(Layer):
    role, arity = "gated norm", 2

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        epsilons = [value for name, value in self._settings.items() if "eps" in name.lower()]
        self._eps: Any = epsilons[0] if len(epsilons) == 1 else None

    def is_recognised(self, module: Any) -> bool:
        if not isinstance(self._eps, float) or [*module.state_dict()] != ["weight"]:
            return False
        weight = noise(*module.weight.shape[-1:])
        twin = twin_with(module, _parameters={"weight": weight})
        for scale in (1e3, abs(self._eps) ** 0.5, 1):
            input, gate = (noise(2, 3, len(weight)) + 0.5) * scale, 4 * noise(2, 3, len(weight))
            norm = functional.rms_norm(input, weight.shape, weight, self._eps)
            if not agree(attempt(twin.forward, input, gate), norm * functional.silu(gate)):
                return False
        twin = twin_with(module, _parameters={"weight": weight.bfloat16()})
        narrow = attempt(twin.forward, input.bfloat16(), gate.bfloat16())
        return getattr(narrow, "dtype", None) is torch.bfloat16

    def compute(self, module: Any, input: Tensor, gate: Any) -> Tensor | None:
        if gate is None or not (fits(module.weight, input) and fits(gate, input)):
            return None
        return ops.rms_norm_gated(input, gate, module.weight, eps=self._eps)

    def trained(self, module: Any, *args: Any) -> Any:
        return self.compute(module, *args)


class _Activation(Layer):
    role = "activation"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        input = noise(3, 64) * torch.tensor([[1], [4], [1e4]])
        result = None if module._parameters or module._modules else result_of(module, input)
        kinds = [kind for kind, apply in _ACTIVATIONS.items() if agree(result, apply(input))]
        if not kinds:
            raise Declined("it is not SiLU or GELU, or works in place")
        self.kind = kinds[0]

    def compute(self, module: Any, input: Tensor) -> Tensor:
        return ops.silu(input) if self.kind == "silu" else ops.gelu(input, self.kind)


class _Product(nn.Module):
    """Stands in for a linear, elementwise so that no setting of torch's can round it."""

    def __init__(self, copies: int) -> None:
        super().__init__()
        self.weight = noise(8 * copies)

    def forward(self, input: Tensor) -> Tensor:
        return input.roll(1, -1).repeat(1, 1, len(self.weight) // 8) * self.weight


class _GatedMLP(Layer):
    """Its linears are still called as modules, so they may have hooks or adapters."""

    role = "gated MLP"

    def __init__(self, module: Any, linears: list[str], activation: str) -> None:
        super().__init__(module)
        child = module._modules[activation]
        try:
            self._kind_of_gate = _Activation(child).kind
        except Declined:
            name = type(child).__name__
            raise Declined(f"its activation is `{name}`, not SiLU or GELU") from None
        self._child = Bypassed(module, activation)
        input = noise(2, 3, 8) * torch.tensor([[0.1], [1], [100]])
        # The gate, the other product and the last. With two linears, the first makes both.
        for self._names in itertools.permutations(linears):
            first = _Product(4 - len(linears))
            stubs = {name: _Product(1) for name in self._names} | {self._names[0]: first}
            twin = functools.partial(type(child).forward, child)  # Without its hooks.
            result = result_of(module, input, _modules=stubs | {activation: twin})
            *products, last = (stubs[name].forward for name in self._names)
            gate, up = torch.cat([product(input) for product in products], -1).chunk(2, -1)
            if agree(result, last(_ACTIVATIONS[self._kind_of_gate](gate) * up)):
                return
        raise Declined("it is not a plain gated MLP")

    def is_intact(self, module: Any) -> bool:
        return super().is_intact(module) and self._child.is_unchanged_in(module)

    def compute(self, module: Any, input: Tensor) -> Any:
        *firsts, last = [getattr(module, name) for name in self._names]
        products, kind = [linear(input) for linear in firsts], self._kind_of_gate
        if kind == "silu" and hasattr(type(last), "of_swiglu"):
            gate, up = products if len(products) == 2 else products[0].chunk(2, -1)
            if (result := last.of_swiglu(up, gate)) is not None:
                return result
        if len(products) == 1:
            (both,) = products
            return last(ops.silu_and_mul(both) if kind == "silu" else ops.gelu_and_mul(both, kind))
        gate, up = products
        return last(ops.swiglu(up, gate) if kind == "silu" else ops.gelu(gate, kind) * up)

    def trained(self, module: Any, *args: Any) -> Any:
        *firsts, last = [getattr(module, name) for name in self._names]
        products, kind = [linear(*args) for linear in firsts], self._kind_of_gate
        gate, up = products if len(products) == 2 else products[0].chunk(2, -1)
        if type(gate) is not Tensor or not fits(up, gate):
            return last(_ACTIVATIONS[kind](gate) * up)
        swap = last.__dict__.get("forward")
        is_plain = isinstance(swap, Linear) and swap.is_intact(last) and not is_watched(last)
        if is_plain and (factors := swap.factors(last)):
            return training.gated_linear(kind, up, gate, *factors)
        return last(training.gated_linear(kind, up, gate))


def recognise(module: nn.Module, is_training: bool = False) -> Swap | None:
    """Only a module whose name or parts suggest it is probed. Raises `Declined` if that fails."""
    name, children = type(module).__name__.lower(), module._modules
    if forward_name(module) in LINEARS:
        return Linear(module, is_training)
    if is_training and type(module).forward is nn.Embedding.forward:
        return _Embedding(module)
    if "norm" in name and not children:
        gated = _GatedNorm(module) if "gated" in name else None
        return gated if gated and gated.is_recognised(module) else _Norm(module)
    if re.search("gelu|silu|swish", name) and not children:
        return _Activation(module)
    linears = [key for key, child in children.items() if hasattr(child, "in_features")]
    others = [key for key in children if key not in linears]
    is_gated = len(linears) == 3 or (len(linears) == 2 and "gate" in "".join(linears))
    if is_gated and len(others) == 1 and re.search("mlp|feedforward|ffn|glu|expert", name):
        return _GatedMLP(module, linears, others[0])
    return None
