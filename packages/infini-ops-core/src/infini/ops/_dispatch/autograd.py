"""Gradients: recording a call for autograd, or refusing to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from infini.ops import _torch_probes
from infini.ops._errors import UnsupportedError
from infini.ops.declare._declaration import Declaration, Gradient, Kind, Parameter
from infini.ops.declare._inference import map_tensors

# Makes a call below autograd, from an operator, all its values and a config.
Run = Callable[[Any, tuple[Any, ...], Any], Any]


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


def excluded(declaration: Declaration, values: Sequence[Any]) -> str | None:
    """A given argument that rules out any gradient."""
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
    elif name := excluded(declaration, values):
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
    return _Outline(value.shape) if isinstance(value, Tensor) else [*map(_outline, value)]


class Recipe:
    """What is the same for all calls that give the same tensors, and need the same gradients."""

    def __init__(self, declaration: Declaration, values: Sequence[Any]) -> None:
        positions, flag = declaration.positions, declaration.gradient_flag
        self.count, self.flag = len(declaration.canonical), flag and positions[flag]
        self.outputs = declaration.outputs(self.flagged(values) if flag else values)
        # Each tensor's gradient, whether it is complex, and its place in the formula's result.
        self.inputs: list[tuple[Gradient | None, bool, int | None]] = []
        given, read = list[int](), set[int]()
        for parameter, tensor in declaration.tensors(values):
            gradient = declaration.gradients[parameter.name] if tensor.requires_grad else None
            item = gradient.part if gradient else None
            item = (
                given.count(positions[parameter.name]) if parameter.kind is Kind.TENSORS else item
            )
            self.inputs.append((gradient, tensor.is_complex(), item))
            given.append(positions[parameter.name])
            read.update(positions[name] for name in (gradient.reads if gradient else ()))
        self.given = given
        switches = {p.only_with for p in declaration.parameters if p.is_output} - {None, flag}
        # Unless another argument decides which outputs exist.
        self.follows_from_tensors = all(
            p.kind is Kind.TENSOR for p in declaration.parameters if p.name in switches
        )
        self.kept = [p for p in sorted(read) if p in self.outputs or isinstance(values[p], Tensor)]
        self.outlined = sorted({*given, *self.outputs} - {*self.kept})

    def flagged(self, values: Sequence[Any]) -> tuple[Any, ...]:
        assert isinstance(self.flag, int)
        return *values[: self.flag], True, *values[self.flag + 1 :]

    def record(self, run: Run, operator: Any, values: Any, config: Any, inputs: Any) -> Any:
        if self.flag and not values[self.flag]:
            return _apply((self, run, operator, self.flagged(values), config), *inputs)[0]
        return _apply((self, run, operator, values, config), *inputs)


class InfiniOps(torch.autograd.Function):
    """Its name shows in each `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Recipe, Run, Any, Any, Any], *inputs: Tensor) -> Any:
        recipe, run, operator, values, config = call
        result, arguments = run(operator, values, config), [*values[: recipe.count]]
        if type(result) is tuple:
            for position, output in zip(recipe.outputs, result, strict=True):
                arguments[position] = output
        else:
            arguments[recipe.outputs[0]] = result
        kept = []
        for position in recipe.kept:
            kept.append(arguments[position])
            arguments[position] = None
        for position in recipe.outlined:
            arguments[position] = _outline(arguments[position])
        ctx.save_for_backward(*kept)
        ctx.state = recipe, arguments
        if recipe.flag:
            ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        recipe, (*arguments,) = ctx.state
        for position, tensor in zip(recipe.kept, ctx.saved_tensors, strict=True):
            arguments[position] = tensor
        computed: dict[object, Any] = {}
        results: list[Tensor | None] = []
        for gradient, is_complex, item in recipe.inputs:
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
    def forward(ctx: Any, call: tuple[Declaration, Any, Run, Any], *inputs: Tensor) -> Any:
        declaration, values, run, config = call
        result = run(declaration, values, config)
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
    super(torch.autograd.Function, function).apply  # type: ignore[misc]
    for function in (InfiniOps, InfiniOpsRerun)
)


def record(declaration: Declaration, values: Sequence[Any], run: Run, config: Any) -> Any:
    """A call that `needs_gradient`. `run` takes the declaration as its operator."""
    inputs = [tensor for _, tensor in declaration.tensors(values)]
    if declaration.gradients:
        return Recipe(declaration, values).record(run, declaration, values, config, inputs)
    return _apply_rerun((declaration, values, run, config), *inputs)
