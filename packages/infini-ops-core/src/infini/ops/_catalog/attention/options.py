"""The parameters that both FlashAttention forms have, and their checks."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from infini.ops._catalog.common.requirements import (
    require_broadcast,
    require_floating,
    require_one_float_dtype,
    require_real,
    require_shape,
)
from infini.ops._catalog.common.shorthand import added
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import Kind, Parameter
from infini.ops.declare._dtypes import FP8

SCORING = (
    Parameter("softmax_scale", Kind.NUMBER, None, trials=(0.1, 0.03)),
    Parameter("causal", Kind.FLAG, False),
    Parameter("window_size", Kind.PAIR, (-1, -1), none_is_default=True),
    Parameter("softcap", Kind.SETTING, 0, none_is_default=True),
)
SINKS_AND_SCALES = tuple(map(added, ("sinks", "k_descale", "v_descale")))
VALID_VALUES = {"alibi_slopes": 0.01, "k_descale": 0.75, "v_descale": 1.5}


def check_keys(q: Tensor, **keys_and_values: Tensor) -> None:
    (_, k), (name, v) = keys_and_values.items()
    require_floating("q", q)
    require_one_float_dtype(**({} if k.dtype in FP8 else {"q": q}), **keys_and_values)
    require_shape(name, v, *k.shape[:-1], "Dv")


def check_scoring(arguments: Any, batch: int, kv_heads: int) -> None:
    heads, slopes = arguments.q.shape[-2], arguments.alibi_slopes
    if kv_heads == 0 or heads % kv_heads:
        raise ArgumentValueError(f"the {kv_heads} heads of the keys must divide the {heads} of `q`")
    require_real(softmax_scale=arguments.softmax_scale)
    if not 0 <= arguments.softcap < math.inf:
        raise ArgumentValueError(f"`softcap` must be 0 or positive, not {arguments.softcap}")
    if slopes is not None:
        require_floating("alibi_slopes", slopes)
        require_shape("alibi_slopes", slopes, *([batch] if slopes.dim() > 1 else []), heads)
    if arguments.sinks is not None:
        require_floating("sinks", arguments.sinks)
        require_shape("sinks", arguments.sinks, heads)
    for name in ("k_descale", "v_descale"):
        if (descale := getattr(arguments, name)) is not None:
            require_floating(name, descale)
            require_broadcast(name, descale.shape, (batch, kv_heads))


def _unlike_keys(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> str | None:
    if k.dtype is not q.dtype:
        return "fp8 keys"
    return "another head size for values" if v.shape[-1] != k.shape[-1] else None


ALLOWANCES = {2: _unlike_keys}


def head_sizes(q: Tensor, k: Tensor, v: Tensor) -> dict[str, object]:
    depth, width = k.shape[-1], v.shape[-1]
    return {
        "heads": f"{q.shape[-2]}/{k.shape[-2]}",
        "d": depth if depth == width else f"{depth}/{width}",
    }
