"""The cross entropy of each row of logits, with its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import (
    require_floating,
    require_indices,
    require_shape,
)
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import Declaration, Kind, Make, Parameter, Result, Values, output
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, compute_dtype, widen
from infini.ops.declare._sizes import row_sizes

PARAMETERS = (
    Parameter("logits", in_place=True),
    Parameter("target"),
    Parameter("grad", default=None),
    Parameter("weight", default=None, values=Values.POSITIVE),
    Parameter("ignore_index", Kind.INTEGER, -100),
    Parameter("label_smoothing", Kind.SETTING, 0.0),
    Parameter("softcap", Kind.SETTING, 0.0),
    output("losses"),
    output("logits_grad", only_with="grad"),
)


def check_targets(a: Any, rows: int, classes: int) -> None:
    require_indices("target", a.target, rows)
    for name, size in (("grad", rows), ("weight", classes)):
        if (tensor := getattr(a, name)) is not None:
            require_floating(name, tensor)
            require_shape(name, tensor, size)
    if classes == 0:
        raise ArgumentValueError("there must be a class")
    if not (0 <= a.label_smoothing <= 1 and a.softcap >= 0):
        raise ArgumentValueError("`label_smoothing` must be from 0 to 1, and `softcap` at least 0")


def _infer(*values: Any) -> tuple[Result, ...]:
    a = named(PARAMETERS, values)
    require_floating("logits", a.logits)
    require_shape("logits", a.logits, "rows", "classes")
    check_targets(a, *a.logits.shape)
    losses = Result(a.logits.shape[:1], compute_dtype(a.logits.dtype))
    return (losses,) if a.grad is None else (losses, Result(a.logits.shape, a.logits.dtype))


def losses_and_slopes(a: Any) -> tuple[Tensor, ...]:
    logits, classes, target = widen(a.logits), a.logits.shape[1], a.target.long()[:, None]
    counts, is_known = target != a.ignore_index, (target >= 0) & (target < classes)
    indexing.require(is_known | ~counts, f"`target` must be under {classes}, or `ignore_index`")
    if a.softcap:
        logits = (logits / a.softcap).tanh() * a.softcap
    logs, target = logits.log_softmax(1), target * is_known
    weight = logs.new_ones(classes) if a.weight is None else a.weight.to(logs.dtype)
    own = ((1 - a.label_smoothing) * weight[target]).where(is_known, torch.nan)
    spread, losses = weight * (a.label_smoothing / classes), -own * logs.gather(1, target)
    if a.label_smoothing:  # Otherwise a logit of minus infinity is no fault.
        losses = losses - (logs * spread).sum(1, keepdim=True)
    losses = losses.where(counts, 0)[:, 0]
    if a.grad is None:
        return (losses,)
    slopes = logs.exp_().mul_(own + spread.sum()).sub_(spread).scatter_add_(1, target, -own)
    if a.softcap:
        slopes *= 1 - (logits / a.softcap).square()
    return losses, slopes.mul_(a.grad[:, None]).masked_fill_(~counts, 0)


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    for classes, rest in (
        (7, {}),
        (136, {"grad": make(3).float()}),
        (9001, {"grad": make(3), "label_smoothing": 0.25, "weight": make(9001).abs()}),
        (72, {"grad": make(3).float(), "softcap": 2.0, "label_smoothing": 0.1}),
    ):
        target = indexing.integers(make, [classes - 1, -100, 0], torch.int64)
        yield {"logits": 3 * make(3, classes), "target": target} | rest


DECLARATIONS = (
    Declaration(
        "cross_entropy_rows",
        "each row's cross entropy, and with `grad`, which is that of `losses`, that of `logits`",
        PARAMETERS,
        infer=_infer,
        reference=lambda *values: losses_and_slopes(named(PARAMETERS, values)),
        samples=_samples,
        dtypes=(*FLOATS, torch.float64),
        details=(
            "This is a step of `linear_cross_entropy`. `logits_grad` may be `logits`. Off the "
            "host, a row whose target is no class gives NaN."
        ),
        sizes=row_sizes,
        flops=lambda logits, *_: 8 * logits.numel(),
        valid_values=lambda generator, logits, target, *_: {
            "target": indexing.random_indices(generator, logits.shape[1], target)
        },
    ),
)
