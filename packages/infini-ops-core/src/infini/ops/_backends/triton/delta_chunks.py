"""The gated delta rule on the tensor cores, 64 tokens at a time (Yang et al., 2024).

`solve_chunks` does for all chunks at once what needs no state, and `scan_chunks` carries the state
through them. An fp32 factor is split into bf16 terms, so the state keeps fp32's precision.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton.common import narrow, store, widen
from infini.ops._backends.triton.deferred import INTERPRETED, constexpr, jit
from infini.ops._backends.triton.delta_gates import gates, row_of
from infini.ops._backends.triton.sequences import owned_tokens, sequence_at

if TYPE_CHECKING:
    import triton.language as tl

CHUNK = 64
# In the scratch of a chunk: three terms of its system's inverse, and two of its scores.
MATRICES, VECTORS = 5, 4
_ROWS, _CELLS, _MATRICES, _VECTORS = map(constexpr, (CHUNK, CHUNK**2, MATRICES, VECTORS))


@jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total)


@jit
def _terms(values: tl.tensor, like: tl.tensor, TERMS: tl.constexpr) -> tl.tuple:
    """Up to so many in bf16, as `like` points to, whose sum they nearly are."""
    terms: tl.tuple = ()
    if values.dtype != tl.bfloat16:
        values = values.to(tl.float32)
        # Integers round faster than a conversion there and back. The last term keeps a NaN.
        for _ in tl.static_range(TERMS - 1):
            bits = (values.to(tl.uint32, bitcast=True) + 0x8000) >> 16
            terms += (bits.to(tl.uint16).to(tl.bfloat16, bitcast=True),)
            values -= (bits << 16).to(tl.float32, bitcast=True)
        values = narrow(values, like)
    return terms + (values,)  # noqa: RUF005


@jit
def _product(a: tl.tuple, b: tl.tuple, total: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """Less the products of terms that are smaller than the last of either.

    `TERMS` is the length of `a`. Triton 3.6 tells calls apart by their flattened tensors, and would
    run the code of two terms by two for three by one.
    """
    tl.static_assert(len(a) == TERMS)
    for i in tl.static_range(TERMS):
        for j in tl.static_range(len(b)):
            if i + j < len(a) or i + j < len(b):
                total = _dot(a[i], b[j], total)
    return total


@jit
def _store_terms(matrix: tl.tensor, values: tl.tensor, TERMS: tl.constexpr) -> None:
    terms = _terms(values, matrix, TERMS)
    for i in tl.static_range(TERMS):
        tl.store(matrix + i * _CELLS, terms[i])


@jit
def _transposed(matrix: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.trans(tl.load(matrix + index * _CELLS))


@jit
def _first_chunk(
    number: tl.tensor, first: tl.tensor, cu_seqlens: tl.tensor, places: tl.tuple
) -> tl.tensor:
    """A sequence's place in the scratch. With one spare for each, no lengths need summing."""
    return number * tl.cdiv(places[1], _ROWS) if cu_seqlens is None else first // _ROWS + number


@jit
def _owner(place: tl.tensor, cu_seqlens: tl.tensor, places: tl.tuple) -> tl.tensor:
    if cu_seqlens is None:
        low = place // tl.cdiv(places[1], _ROWS)
    else:
        low, high = place * 0, place * 0 + places[0]
        while high - low > 1:
            middle = (low + high) // 2
            first = tl.load(cu_seqlens + middle * places[3]).to(tl.int64)
            is_past = _first_chunk(middle, first, cu_seqlens, places) > place
            low, high = tl.where(is_past, low, middle), tl.where(is_past, middle, high)
    return low


@jit
def _running_sums(decay: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In two parts, of which the first is exact: their differences keep a small decay."""
    decay = tl.where(decay < -128, -128.0, decay)
    coarse = tl.floor(decay * 1024 + 0.5) / 1024
    return tl.cumsum(coarse, 0), tl.cumsum(decay - coarse, 0)


@jit
def _refined(inverse: tl.tensor, lower: tl.tuple, one: tl.tensor, like: tl.tensor) -> tl.tensor:
    """One of Newton's steps toward the inverse of `one - lower`."""
    terms = _terms(inverse, like, len(lower) - 1)
    inverse = widen(terms[0])
    if len(terms) > 1:
        inverse += widen(terms[1])
    return _dot(terms[0], narrow(_product(lower, terms, one - inverse, len(lower)), like), inverse)


@jit
def _inverse_of_one_plus(matrix: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Of what is under its diagonal. A power series would overflow.

    Blocks that double give it roughly, and Newton's steps refine it. Keys that are much alike
    need all three.
    """
    row, column = tl.arange(0, _ROWS)[:, None], tl.arange(0, _ROWS)[None, :]
    apart, one = tl.where(row > column, row ^ column, 0), tl.where(row == column, 1.0, 0.0)
    matrix, zeros = tl.where(apart > 0, -matrix, 0.0), tl.zeros_like(matrix)
    inverse = tl.where(apart == 1, matrix, one)
    for level in tl.static_range(1, 6):
        rough = narrow(inverse, like)
        half = _dot(narrow(tl.where(apart >> level == 1, matrix, 0.0), like), rough, zeros)
        inverse = _dot(rough, narrow(half, like), inverse)
    inverse = _refined(inverse, _terms(matrix, like, 2), one, like)
    lower = _terms(matrix, like, 3)
    return _refined(_refined(inverse, lower, one, like), lower, one, like)


@jit
def solve_chunks(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    state_indices: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    places: tl.tuple,
    factor: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    depth: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    g_strides: tl.tuple,
    beta_strides: tl.tuple,
    A_log_strides: tl.tuple,
    dt_bias_strides: tl.tuple,
    NORMALIZES: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
) -> None:
    """The keys and queries stay as they are, and their norms go into what it stores."""
    program = tl.program_id(0).to(tl.int64)
    place, head = program // heads, program % heads
    number = _owner(place, cu_seqlens, places)
    batch, first, end, _, _ = sequence_at(number, cu_seqlens, state_indices, None, places)
    start = first + (place - _first_chunk(number, first, cu_seqlens, places)) * _ROWS
    if (start >= first) & (start < end):
        step, dim = tl.arange(0, _ROWS), tl.arange(0, PADDED_DEPTH).to(tl.int64)[None, :]
        token = start + step
        is_real, shared = token < end, head // group
        inside = is_real[:, None] & (dim < depth)
        query = row_of(q, q_strides, batch, token[:, None], shared) + dim * q_strides[0]
        key = row_of(k, k_strides, batch, token[:, None], shared) + dim * k_strides[0]
        qs, ks = tl.load(query, inside, 0.0), tl.load(key, inside, 0.0)
        decay = tl.load(row_of(g, g_strides, batch, token, head), is_real, 0.0)
        share = tl.load(row_of(beta, beta_strides, batch, token, head), is_real, 0.0)
        decay, share = gates(decay, share, head, A_log, A_log_strides, dt_bias, dt_bias_strides)
        decay, share = tl.where(is_real, decay, 0.0), tl.where(is_real, share, 0.0)
        q_scale, k_scale = tl.zeros_like(decay) + factor, tl.zeros_like(decay) + 1
        if NORMALIZES:
            q_scale *= tl.rsqrt(tl.sum(widen(qs) * widen(qs), 1) + 1e-6)
            k_scale = tl.rsqrt(tl.sum(widen(ks) * widen(ks), 1) + 1e-6)

        coarse, fine = _running_sums(decay)
        is_last = step == _ROWS - 1
        to_end = tl.sum(tl.where(is_last, coarse, 0.0)) - coarse
        to_end += tl.sum(tl.where(is_last, fine, 0.0)) - fine
        so_far, vector = tl.exp(coarse + fine), vectors + program * _VECTORS * _ROWS + step
        tl.store(vector, so_far * k_scale)
        tl.store(vector + _ROWS, so_far * q_scale)
        tl.store(vector + 2 * _ROWS, tl.exp(to_end) * k_scale)
        tl.store(vector + 3 * _ROWS, so_far)

        between = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
        between = tl.exp(tl.where(step[:, None] >= step[None, :], between, float("-inf")))
        between *= k_scale[None, :]
        matrix = matrices + program * _MATRICES * _CELLS + step[:, None] * _ROWS + step[None, :]
        scores = _dot(qs, tl.trans(ks), tl.zeros_like(between))
        _store_terms(matrix + 3 * _CELLS, scores * between * q_scale[:, None], 2)
        system = _dot(ks, tl.trans(ks), tl.zeros_like(between)) * between
        system *= (share * k_scale)[:, None]
        _store_terms(matrix, _inverse_of_one_plus(system, matrices) * share[None, :], 3)


@jit
def _clear(
    targets: tl.tensor, stride: tl.tensor, start: tl.tensor, stop: tl.tensor, mask: tl.tensor
) -> None:
    for token in range(start, stop):
        store(targets + token * stride, tl.zeros(targets.shape, tl.float32), mask)


@jit
def scan_chunks(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    cu_seqlens: tl.tensor,
    state_indices: tl.tensor,
    has_initial_state: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    places: tl.tuple,
    heads: tl.tensor,
    group: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    state_strides: tl.tuple,
    out_strides: tl.tuple,
    PADDED_DEPTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """All is transposed, so what it computes is always the left factor and stays in registers."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK_SIZE)
    number, head = program // strips // heads, program // strips % heads
    batch, first, end, slot, is_read = sequence_at(
        number, cu_seqlens, state_indices, has_initial_state, places
    )
    step, dim = tl.arange(0, _ROWS), tl.arange(0, PADDED_DEPTH).to(tl.int64)[None, :]
    column = (program % strips * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE))[:, None]
    cells = state + slot * state_strides[3] + head * state_strides[2]
    cells += dim * state_strides[1] + column * state_strides[0]
    held = tl.load(cells, (column < width) & (dim < tl.where(is_read, depth, 0)), 0.0)
    chunk = _first_chunk(number, first, cu_seqlens, places) * heads + head
    q = row_of(q, q_strides, batch, first, head // group) + dim * q_strides[0]
    k = row_of(k, k_strides, batch, first, head // group) + dim * k_strides[0]
    v = row_of(v, v_strides, batch, first, head) + column * v_strides[0]
    out = row_of(out, out_strides, batch, first, head) + column * out_strides[0]
    for start in range(0, end - first, _ROWS):
        token = start + step
        is_key = (token < end - first)[:, None] & (dim < depth)
        is_value = (token < end - first)[None, :] & (column < width)
        qs = tl.load(q + token[:, None] * q_strides[2], is_key, 0.0)
        ks = tl.load(k + token[:, None] * k_strides[2], is_key, 0.0)
        vs = widen(tl.load(v + token[None, :] * v_strides[2], is_value, 0.0))
        vector = vectors + chunk * _VECTORS * _ROWS
        matrix = matrices + chunk * _MATRICES * _CELLS + step[:, None] * _ROWS + step[None, :]
        before, zeros = _terms(held, matrices, 2), tl.zeros_like(vs)
        known = _product(before, _terms(tl.trans(ks), matrices, 2), zeros, 2)
        result = _product(before, _terms(tl.trans(qs), matrices, 2), zeros, 2)
        errors = _terms(vs - known * tl.load(vector + step)[None, :], matrices, 3)
        inverse = _transposed(matrix, 0), _transposed(matrix, 1), _transposed(matrix, 2)
        corrections = _product(errors, inverse, zeros, 3)
        scores = _transposed(matrix, 3), _transposed(matrix, 4)
        result *= tl.load(vector + _ROWS + step)[None, :]
        result = _product(_terms(corrections, matrices, 2), scores, result, 2)
        store(out + token[None, :] * out_strides[2], result, is_value)
        corrections *= tl.load(vector + 2 * _ROWS + step)[None, :]
        held *= tl.load(vector + 4 * _ROWS - 1)
        held = _product(_terms(corrections, matrices, 3), _terms(ks, matrices, 2), held, 3)
        chunk += heads
    tl.store(cells, held, (column < width) & (dim < tl.where(first < end, depth, 0)))
    start, stop = owned_tokens(number, first, cu_seqlens, places)
    _clear(out, out_strides[2], start - first, tl.minimum(first, stop) - first, column < width)
    _clear(out, out_strides[2], end - first, stop - first, column < width)
