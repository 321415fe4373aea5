"""Ours in place of a model's `apply_rotary_pos_emb` or `apply_rotary_emb`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops._integrations.probes import agree, attempt, noise
from infini.ops._integrations.swaps import REFUSALS
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._binding import bind


class _Form(NamedTuple):
    is_interleaved: bool
    spread: Callable[[Tensor], Tensor]  # Gives `cos` or `sin` a value for each element that turns.
    growth: int = 1


def _in_pairs(angles: Tensor) -> Tensor:
    return torch.stack((angles, angles), -1).flatten(-2)


_FORMS = (
    _Form(False, lambda angles: angles),
    _Form(True, lambda angles: angles),
    _Form(True, lambda angles: _in_pairs(angles[..., : angles.shape[-1] // 2])),
    _Form(False, lambda angles: torch.cat((angles, angles), -1), 2),
    _Form(True, _in_pairs, 2),
)


def _rotate(theirs: Callable[..., Any], form: _Form, *args: Any, **keywords: Any) -> Any:
    # `unsqueeze_dim` is that of the heads.
    dim = keywords.get("unsqueeze_dim", 1)
    is_plain = len(args) == 4 and all(type(tensor) is Tensor for tensor in args)
    if is_plain and keywords.keys() <= {"unsqueeze_dim"} and dim in (1, 2) and args[0].dim() == 4:
        q, k, cos, sin = args
        if q.dtype is not cos.dtype and torch.is_autocast_enabled(q.device.type):
            cos, sin = cos.to(q.dtype), sin.to(q.dtype)  # Attention would round the result so.
        try:
            heads = q.transpose(dim, 2), k.transpose(dim, 2)
            q, k = ops.fused_rotary(*heads, form.spread(cos), form.spread(sin), form.is_interleaved)
            return q.transpose(dim, 2), k.transpose(dim, 2)
        except REFUSALS:
            pass
    return theirs(*args, **keywords)


def _matches(theirs: Callable[..., Any], form: _Form, turned: int, dim: int) -> bool | None:
    """`None` if theirs takes no such call."""
    heads, angles = noise(2, 2, 3, 3, 16), noise(2, 2, 3, turned // form.growth)
    keywords = {} if dim == 1 else {"unsqueeze_dim": dim}
    results = attempt(theirs, *heads.transpose(dim + 1, 3).clone(), *angles, **keywords)
    return _is_ours(results, dim, *heads, *map(form.spread, angles), form.is_interleaved)


def _is_ours(results: Any, dim: int, *arguments: Any) -> bool | None:
    if not isinstance(results, tuple) or len(results) != 2:
        return None
    declaration = DECLARATIONS["fused_rotary"]
    expected = declaration.reference(*bind(declaration, arguments, {}))
    return all(agree(r, e.transpose(dim, 2)) for r, e in zip(results, expected, strict=True))


def _of_real_angles(theirs: Callable[..., Any]) -> Callable[..., Any] | None:
    for form in _FORMS:
        others = (_matches(theirs, form, *case) for case in ((8, 1), (16, 2)))
        if _matches(theirs, form, 16, 1) and False not in others:
            return functools.partial(_rotate, theirs, form)
    return None


def _as_real(
    dim: int, q: Tensor, k: Tensor, turns: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The angles are rounded to the heads' dtype, as other models' are."""
    cos, sin = _in_pairs(torch.view_as_real(turns).movedim(-1, 0).to(q.dtype))
    return q.transpose(dim, 2), k.transpose(dim, 2), cos, sin


def _multiply(theirs: Callable[..., Any], dim: int, *args: Any, **keywords: Any) -> Any:
    is_plain = len(args) == 3 and not keywords and all(type(t) is Tensor for t in args)
    if is_plain and [t.dim() for t in args] == [4, 4, 3] and args[2].is_complex():
        try:
            return tuple(t.transpose(dim, 2) for t in ops.fused_rotary(*_as_real(dim, *args), True))
        except REFUSALS:
            pass
    return theirs(*args, **keywords)


def _of_complex_angles(theirs: Callable[..., Any]) -> Callable[..., Any] | None:
    given = *noise(2, 2, 3, 3, 16), torch.view_as_complex(noise(2, 3, 8, 2))
    results = attempt(theirs, *(tensor.clone() for tensor in given))
    for dim in (1, 2):
        if _is_ours(results, dim, *_as_real(dim, *given), True):
            return functools.partial(_multiply, theirs, dim)
    return None


# By the name that a model's file gives its function.
REPLACEMENTS = {"apply_rotary_pos_emb": _of_real_angles, "apply_rotary_emb": _of_complex_angles}
