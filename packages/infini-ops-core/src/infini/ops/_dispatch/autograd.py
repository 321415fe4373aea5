"""Gradients: recording a call for autograd, or refusing to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from infini.ops import _torch_probes
from infini.ops._errors import UnsupportedError
from infini.ops.declare._declaration import Declaration, Gradient, Kind, Parameter
from infini.ops.declare._inference import map_tensors

Run = Callable[[Sequence[Any]], Any]  # Makes a call below autograd, from all its values.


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
            _require_differentiable(declaration, values, parameter, tensor, allocates)
            needs = True
    return needs


def _excluded(declaration: Declaration, values: Sequence[Any]) -> str | None:
    for name in declaration.gradient_excludes:
        if values[declaration.positions[name]] is not None:
            return name
    return None


def _require_differentiable(
    declaration: Declaration,
    values: Sequence[Any],
    parameter: Parameter,
    tensor: Tensor,
    allocates: bool,
) -> None:
    if not (declaration.gradients or declaration.recorded or declaration.differentiates_reference):
        when, remedy = "", "call it under `torch.no_grad()`, or detach the tensor"
    elif name := _excluded(declaration, values):
        when, remedy = f" with `{name}`", "omit that, or call it under `torch.no_grad()`"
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
    if isinstance(value, Tensor):
        return _Outline(value.shape)
    if type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
        return [_Outline(item.shape) for item in value]
    return value


class _Recipe(NamedTuple):
    """What is the same for all calls in which the same tensors need a gradient."""

    # For each tensor: its gradient, whether it is complex, and its place in the formula's result.
    inputs: list[tuple[Gradient | None, bool, int | None]]
    kept: list[int]
    outputs: list[int] | None  # Unless other arguments decide which exist.


@functools.lru_cache(maxsize=1024)
def _recipe(declaration: Declaration, *tensors: tuple[Parameter, bool, bool]) -> _Recipe | None:
    """From each tensor's parameter, whether it needs a gradient and whether it is complex."""
    inputs, kept, items = [], set[str](), dict[str, int]()
    for parameter, needs, is_complex in tensors:
        gradient = declaration.gradients.get(parameter.name) if needs else None
        if parameter.is_output or (needs and gradient is None):
            return None
        item = items[parameter.name] = items.get(parameter.name, -1) + 1
        part = gradient.part if gradient else None
        inputs.append((gradient, is_complex, item if parameter.kind is Kind.TENSORS else part))
        kept.update(gradient.reads if gradient else ())
    switches = {position: flag for position, is_output, flag in declaration.writable if is_output}
    outputs = [*switches] if max(switches.values(), default=-1) < 0 else None
    return _Recipe(inputs, sorted(declaration.positions[name] for name in kept), outputs)


class InfiniOps(torch.autograd.Function):
    """Its name shows in each `grad_fn`."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Declaration, Sequence[Any], Run, _Recipe], *inputs: Tensor
    ) -> Any:
        declaration, values, run, recipe = call
        result = run(values)
        arguments = list(values[: len(declaration.canonical)])
        positions = recipe.outputs or declaration.outputs(values)
        for index, output in enumerate(result if type(result) is tuple else (result,)):
            arguments[positions[index]] = output
        kept = [position for position in recipe.kept if isinstance(arguments[position], Tensor)]
        ctx.save_for_backward(*[arguments[position] for position in kept])
        ctx.state = recipe.inputs, kept, [*map(_outline, arguments)]
        if declaration.gradient_flag:
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        inputs, kept, (*arguments,) = ctx.state
        for position, tensor in zip(kept, ctx.saved_tensors, strict=True):
            arguments[position] = tensor
        computed: dict[object, Any] = {}
        results: list[Tensor | None] = []
        for gradient, is_complex, item in inputs:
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
    def forward(ctx: Any, call: tuple[Declaration, Sequence[Any], Run], *inputs: Tensor) -> Any:
        declaration, values, run = call
        result = run(values)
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


# `Function.apply` would hand a call to `vmap` again, which has already split the batch.
_apply, _apply_rerun = (
    super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]
    for function in (InfiniOps, InfiniOpsRerun)
)


def record(declaration: Declaration, values: Sequence[Any], run: Run) -> Any:
    """`None` for a call that `needs_gradient` refuses."""
    tensors = declaration.tensors(values)
    inputs = [tensor for _, tensor in tensors]
    if not declaration.gradients:
        return _apply_rerun((declaration, values, run), *inputs)
    recipe = _recipe(declaration, *[(p, t.requires_grad, t.is_complex()) for p, t in tensors])
    if recipe is None or _excluded(declaration, values):
        return None
    if (flag := declaration.gradient_flag) and not values[place := declaration.positions[flag]]:
        flagged = (*values[:place], True, *values[place + 1 :])
        return _apply((declaration, flagged, run, recipe), *inputs)[0]
    return _apply((declaration, values, run, recipe), *inputs)
