"""Gradients: recording a call for autograd, or refusing to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from infini.ops import _torch_probes
from infini.ops._errors import UnsupportedError
from infini.ops.declare._declaration import Declaration, Kind, Parameter
from infini.ops.declare._inference import map_tensors


def needs_gradient(declaration: Declaration, values: Sequence[Any], allocates: bool) -> bool:
    """Raises if it needs one that there is no giving."""
    needs = False
    for parameter, tensor in declaration.tensors(values):
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise UnsupportedError(
                f"`{declaration.name}` is not differentiable in forward mode, but "
                f"`{parameter.name}` has a tangent; pass its primal"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            _require_differentiable(declaration, parameter, tensor, allocates)
            needs = True
    return needs


def _require_differentiable(
    declaration: Declaration, parameter: Parameter, tensor: Tensor, allocates: bool
) -> None:
    if not (declaration.gradients or declaration.recorded or declaration.differentiates_reference):
        when, remedy = "", "call it under `torch.no_grad()`, or detach the tensor"
    elif declaration.gradients and parameter.name not in declaration.gradients and allocates:
        when, remedy = " in this argument", "detach it"
    elif not allocates:
        when, remedy = " with an output given", "omit that, or call it under `torch.no_grad()`"
    elif torch._C._functorch.is_gradtrackingtensor(tensor):
        when, remedy = " by `torch.func`", "use `torch.autograd.grad`"
    else:
        return
    raise UnsupportedError(
        f"`{declaration.name}` is not differentiable{when}, but `{parameter.name}` requires grad; "
        + remedy
    )


class _Outline(NamedTuple):
    """Stands for a tensor that is not kept."""

    shape: torch.Size

    def dim(self) -> int:
        return len(self.shape)


def _outline(value: Any) -> Any:
    if isinstance(value, list):
        return [_outline(item) for item in value]
    return _Outline(value.shape) if isinstance(value, Tensor) else value


class InfiniOps(torch.autograd.Function):
    """Its name shows in each `grad_fn`."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Declaration, Sequence[Any], Callable[[], Any]], *inputs: Tensor
    ) -> Any:
        declaration, values, run = call
        result = run()
        arguments = list(values[: len(declaration.canonical)])
        outputs = result if isinstance(result, tuple) else (result,)
        for position, output in zip(declaration.outputs(values), outputs, strict=True):
            arguments[position] = output
        ctx.inputs, kept, items = [], set[str](), dict[str, int]()
        for parameter, tensor in declaration.tensors(values):
            gradient = declaration.gradients[parameter.name] if tensor.requires_grad else None
            item = items[parameter.name] = items.get(parameter.name, -1) + 1
            is_listed, part = parameter.kind is Kind.TENSORS, gradient and gradient.part
            ctx.inputs.append((gradient, tensor.is_complex(), item if is_listed else part))
            kept.update(gradient.reads if gradient else ())
        positions = sorted(declaration.positions[name] for name in kept)
        ctx.kept = [position for position in positions if isinstance(arguments[position], Tensor)]
        ctx.save_for_backward(*(arguments[position] for position in ctx.kept))
        ctx.arguments = _outline(arguments)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        arguments = list(ctx.arguments)
        for position, tensor in zip(ctx.kept, ctx.saved_tensors, strict=True):
            arguments[position] = tensor
        computed: dict[object, Any] = {}
        results: list[Tensor | None] = []
        for gradient, is_complex, item in ctx.inputs:
            if gradient is None:
                results.append(None)
                continue
            if (formula := gradient.formula) not in computed:
                computed[formula] = formula(grads if grads[1:] else grads[0], *arguments)
            result = computed[formula] if item is None else computed[formula][item]
            results.append(result.real if result.is_complex() and not is_complex else result)
        return None, *results


class InfiniOpsRerun(torch.autograd.Function):
    """Keeps the inputs, and differentiates the reference on them."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Declaration, Sequence[Any], Callable[[], Any]], *inputs: Tensor
    ) -> Any:
        declaration, values, run = call
        result = run()
        outputs = result if isinstance(result, tuple) else (result,)
        ctx.declaration = declaration
        ctx.values = map_tensors(lambda tensor: _Outline(tensor.shape), values)
        ctx.results = [(output.shape, output.dtype, output.device) for output in outputs]
        ctx.save_for_backward(*inputs)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        declaration, is_twice = ctx.declaration, torch.is_grad_enabled()
        with torch.enable_grad(), _torch_probes.without_autocast():
            # A view of each, since one tensor may be given twice.
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            arguments = _filled(ctx.values[: len(declaration.canonical)], iter(inputs))
            outputs = zip(declaration.outputs(ctx.values), ctx.results, strict=False)
            for position, (shape, dtype, device) in outputs:
                arguments[position] = torch.empty(shape, dtype=dtype, device=device)
            results = declaration.reference(*arguments)
            pairs = [(r, g.to(r.dtype)) for r, g in zip(results, grads) if r.requires_grad]  # noqa: B905
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        if not pairs:
            return (None,) * (1 + len(inputs))
        results, given = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(results, wanted, given, create_graph=is_twice, allow_unused=True)
        )
        return None, *(next(found) if tensor.requires_grad else None for tensor in inputs)


def _filled(values: Sequence[Any], tensors: Iterator[Tensor]) -> list[Any]:
    def fill(value: Any) -> Any:
        if isinstance(value, _Outline):
            return next(tensors)
        return tuple(_filled(value, tensors)) if isinstance(value, tuple) else value

    return list(map(fill, values))


def record(declaration: Declaration, values: Sequence[Any], run: Callable[[], Any]) -> Any:
    """`run` makes the call below autograd."""
    inputs = [tensor for _, tensor in declaration.tensors(values)]
    # `Function.apply` would hand it to `vmap` again, which has already split the batch.
    base: Any = super(
        torch.autograd.Function, InfiniOps if declaration.gradients else InfiniOpsRerun
    )
    return base.apply((declaration, values, run), *inputs)
