# Written by `ci/derive.py`. Some short forms have the types of a canonical call.
# mypy: disable-error-code="overload-cannot-match"

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, overload

from torch import Stream, Tensor, dtype
from typing_extensions import Unpack

from infini.ops import tuning as tuning
from infini.ops._catalog.quantized.schemes import quantize as quantize
from infini.ops._catalog.quantized.weight import QuantizedWeight as QuantizedWeight
from infini.ops._catalog.quantized.weight import quantized_linear as quantized_linear
from infini.ops._catalog.training.loss import linear_cross_entropy as linear_cross_entropy
from infini.ops._config import Config as Config
from infini.ops._dispatch.declaring import declare as declare
from infini.ops._dispatch.explain import explain as explain
from infini.ops._dispatch.operator_class import OperatorClass
from infini.ops._errors import InfiniOpsError as InfiniOpsError
from infini.ops._integrations.accelerate import accelerate as accelerate
from infini.ops._integrations.pretrained import from_pretrained as from_pretrained
from infini.ops._profiling import profile as profile
from infini.ops._registry.registry import kv_cache_layout as kv_cache_layout

class _Controls(TypedDict, total=False):
    stream: Stream | int | None
    implementation_index: int | None
    config: Config | Mapping[str, Any] | None

# The ATen operators, which follow the installed torch, and the C++ InfiniOps's other forms.
def __getattr__(name: str) -> Any: ...
def relu(input: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]) -> Tensor:
    """Computes `max(input, 0)`."""

class Relu(OperatorClass): ...

def sigmoid(input: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]) -> Tensor:
    """Computes `1 / (1 + exp(-input))`."""

class Sigmoid(OperatorClass): ...

def silu(input: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]) -> Tensor:
    """Computes `input * sigmoid(input)`."""

class Silu(OperatorClass): ...

def gelu(
    input: Tensor,
    approximate: str = "none",
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the Gaussian error linear unit, or with `approximate='tanh'` that approximation."""

class Gelu(OperatorClass): ...

def swiglu(
    input: Tensor, gate: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes `input * silu(gate)`, of one shape."""

class Swiglu(OperatorClass): ...

def silu_and_mul(input: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]) -> Tensor:
    """Computes `silu(first half) * second half` of the last dimension."""

class SiluAndMul(OperatorClass): ...

@overload
def gelu_and_mul(
    input: Tensor,
    approximate: str = "none",
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `gelu(first half, approximate) * second half` of the last dimension."""

@overload
def gelu_and_mul(input: Tensor, out: Tensor, /, **controls: Unpack[_Controls]) -> Tensor: ...

class GeluAndMul(OperatorClass): ...

@overload
def add(
    input: Tensor,
    other: Tensor | complex,
    alpha: complex = 1,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `input + alpha * other`."""

@overload
def add(
    input: Tensor, other: Tensor | complex, out: Tensor, /, **controls: Unpack[_Controls]
) -> Tensor: ...

class Add(OperatorClass): ...

@overload
def sub(
    input: Tensor,
    other: Tensor | complex,
    alpha: complex = 1,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `input - alpha * other`."""

@overload
def sub(
    input: Tensor, other: Tensor | complex, out: Tensor, /, **controls: Unpack[_Controls]
) -> Tensor: ...

class Sub(OperatorClass): ...

def mul(
    input: Tensor, other: Tensor | complex, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes `input * other`."""

class Mul(OperatorClass): ...

@overload
def div(
    input: Tensor,
    other: Tensor | complex,
    rounding_mode: str | None = None,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `input / other`; integers with an integer `out` and no mode truncate."""

@overload
def div(
    input: Tensor, other: Tensor | complex, out: Tensor, /, **controls: Unpack[_Controls]
) -> Tensor: ...

class Div(OperatorClass): ...

@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool | int = False,
    scale: complex | None = None,
    enable_gqa: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `softmax(query @ key.mT * scale + attn_mask) @ value`."""

@overload
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, /, **controls: Unpack[_Controls]
) -> Tensor: ...

class ScaledDotProductAttention(OperatorClass): ...

@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    max_seqlen_q: int | Tensor = ...,
    max_seqlen_k: int | Tensor = ...,
    dropout_p: float = 0,
    softmax_scale: complex | None = None,
    causal: bool | int = False,
    window_size: tuple[int, int] | list[int] | None = (-1, -1),
    softcap: float | None = 0,
    deterministic: bool | int = False,
    return_attn_probs: bool | int = False,
    out: Tensor | None = None,
    softmax_lse: Tensor | None = None,
    s_dmask: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    seqused_k: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Any:
    """Computes attention over sequences that are packed end to end, or whose keys are paged."""

@overload
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    out: Tensor,
    /,
    **controls: Unpack[_Controls],
) -> Any: ...

class FlashAttnVarlenFunc(OperatorClass): ...

@overload
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | complex | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softmax_scale: complex | None = None,
    causal: bool | int = False,
    window_size: tuple[int, int] | list[int] | None = (-1, -1),
    softcap: float | None = 0,
    rotary_interleaved: bool | int = True,
    num_splits: int = 0,
    return_softmax_lse: bool | int = False,
    out: Tensor | None = None,
    softmax_lse: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    tree_mask: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Any:
    """Computes attention over a dense or paged KV cache, after appending `k` and `v` to it."""

@overload
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, /, **controls: Unpack[_Controls]
) -> Any: ...

class FlashAttnWithKvcache(OperatorClass): ...

def merge_attn_states(
    a: Tensor,
    a_lse: Tensor,
    b: Tensor,
    b_lse: Tensor,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor]:
    """Computes attention over two sets of keys, and its log-sum-exp, from those over each."""

class MergeAttnStates(OperatorClass): ...

@overload
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool | int = False,
    sparse: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the rows of `weight` at the indices in `input`."""

@overload
def embedding(
    input: Tensor, weight: Tensor, out: Tensor, /, **controls: Unpack[_Controls]
) -> Tensor: ...
@overload
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    scale_grad_by_freq: bool | int,
    sparse: bool | int,
    out: Tensor,
    /,
    **controls: Unpack[_Controls],
) -> Tensor: ...

class Embedding(OperatorClass): ...

def fused_rotary(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool | int = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: complex = 1e-06,
    weight_offset: float = 0.0,
    value: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
    query_out: Tensor | None = None,
    key_out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor]:
    """Computes `query` and `key`, normalised and rotated, and writes that key and `value` to the
    caches."""

class FusedRotary(OperatorClass): ...

def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
    **controls: Unpack[_Controls],
) -> None:
    """Computes the caches with each row of `key` and `value` in its slot, in place."""

class ReshapeAndCacheFlash(OperatorClass): ...

def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    scale: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> None:
    """Computes the cache with each token's latents, then its rotated key, in its slot, in place."""

class ConcatAndCacheMla(OperatorClass): ...

@overload
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: complex | None = 1,
    beta: complex | None = 1,
    trans_a: bool | int | None = False,
    trans_b: bool | int | None = False,
    y: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `alpha * a @ b + beta * c`, also batched; `None` means the default, the flags may
    be integers, and with `beta=0`, `c` is not read."""

@overload
def gemm(a: Tensor, b: Tensor, y: Tensor, /, **controls: Unpack[_Controls]) -> Tensor: ...
@overload
def gemm(
    a: Tensor,
    b: Tensor,
    alpha: complex | None,
    beta: complex | None,
    trans_a: bool | int | None,
    trans_b: bool | int | None,
    y: Tensor,
    /,
    **controls: Unpack[_Controls],
) -> Tensor: ...

class Gemm(OperatorClass): ...

@overload
def matmul(
    input: Tensor, other: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes `input @ other`."""

@overload
def matmul(
    input: Tensor,
    other: Tensor,
    out: Tensor,
    trans_a: bool | int,
    trans_b: bool | int,
    /,
    **controls: Unpack[_Controls],
) -> Tensor: ...

class Matmul(OperatorClass): ...

def mm(
    input: Tensor, mat2: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes `input @ mat2` for matrices."""

class Mm(OperatorClass): ...

def bmm(
    input: Tensor, mat2: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes `input @ mat2` for equal batches of matrices."""

class Bmm(OperatorClass): ...

def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    beta: complex = 1,
    alpha: complex = 1,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `beta * input + alpha * mat1 @ mat2`; with `beta=0`, `input` is not read."""

class Addmm(OperatorClass): ...

@overload
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `input @ weight.mT + bias`, for a `weight` of `[N, K]` or a batch of such."""

@overload
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    trans_a: bool | int,
    trans_b: bool | int,
    out: Tensor,
    /,
    **controls: Unpack[_Controls],
) -> Tensor: ...

class Linear(OperatorClass): ...

def topk_softmax(
    gating_output: Tensor,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
    renormalize: bool | int = False,
    topk_weights: Tensor | None = None,
    topk_indices: Tensor | None = None,
    token_expert_indices: Tensor | None = None,
    *,
    topk: int | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes each row's best `topk` by its softmax: their weights, their ids, and `j * tokens
    + t`."""

class TopkSoftmax(OperatorClass): ...

def topk_sigmoid(
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
    renormalize: bool | int = False,
    routed_scaling_factor: complex = 1.0,
    topk_weights: Tensor | None = None,
    topk_ids: Tensor | None = None,
    token_expert_indices: Tensor | None = None,
    *,
    topk: int | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the same by the sigmoid, with the weights scaled last."""

class TopkSigmoid(OperatorClass): ...

def grouped_topk(
    scores: Tensor,
    bias: Tensor | None = None,
    num_expert_group: int = ...,
    topk_group: int = ...,
    topk: int = ...,
    renormalize: bool | int = False,
    routed_scaling_factor: complex = 1.0,
    scoring_func: int = 0,
    topk_values: Tensor | None = None,
    topk_indices: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor]:
    """Computes each row's best `topk` within its best `topk_group` groups: their weights and
    their ids."""

class GroupedTopk(OperatorClass): ...

def moe_align_block_size(
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    num_experts: int = ...,
    block_size: int = ...,
    sorted_token_ids: Tensor | None = None,
    experts_ids: Tensor | None = None,
    num_tokens_post_pad: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the routes by expert in padded blocks, each block's expert, and the padded count."""

class MoeAlignBlockSize(OperatorClass): ...

@overload
def get_cutlass_moe_mm_data(
    topk_ids: Tensor,
    num_experts: int,
    n: int,
    k: int,
    is_gated: bool | int = True,
    expert_offsets: Tensor | None = None,
    problem_sizes1: Tensor | None = None,
    problem_sizes2: Tensor | None = None,
    input_permutation: Tensor | None = None,
    output_permutation: Tensor | None = None,
    blockscale_offsets: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Computes the offsets, problem sizes and permutations of a CUTLASS grouped product."""

@overload
def get_cutlass_moe_mm_data(
    topk_ids: Tensor,
    num_experts: int,
    n: int,
    k: int,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    /,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]: ...
@overload
def get_cutlass_moe_mm_data(
    topk_ids: Tensor,
    num_experts: int,
    n: int,
    k: int,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    blockscale_offsets: Tensor | None,
    /,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]: ...

class GetCutlassMoeMmData(OperatorClass): ...

@overload
def moe_sum(
    input: Tensor,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    output: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `[tokens, k, hidden]` summed over `k`, less the routes that have no expert."""

@overload
def moe_sum(input: Tensor, output: Tensor, /, **controls: Unpack[_Controls]) -> Tensor: ...

class MoeSum(OperatorClass): ...

def fused_experts(
    hidden_states: Tensor,
    w1: Tensor | QuantizedWeight,
    w2: Tensor | QuantizedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool | int | None = None,
    limit: float | None = None,
    alpha: float = 1.702,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes each token's experts, `w2[e] @ activation(w1[e] @ x)`, summed by `topk_weights`."""

class FusedExperts(OperatorClass): ...

def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `mat_a[offs[g - 1] : offs[g]] @ mat_b[g]` for each group."""

class GroupedMm(OperatorClass): ...

def cast(
    input: Tensor,
    out: Tensor | None = None,
    *,
    dtype: dtype | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `input` in the dtype of `out`, or in `dtype`."""

class Cast(OperatorClass): ...

def copy(
    src: Tensor,
    non_blocking: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `src`, broadcast and converted to `out`, which may be on another device."""

class Copy(OperatorClass): ...

def fill(
    input: Tensor, value: Tensor | complex, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes `value` in the shape and dtype of `input`."""

class Fill(OperatorClass): ...

def cat(
    tensors: list[Tensor] | tuple[Tensor, ...],
    dim: int = 0,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `tensors` joined along `dim`."""

class Cat(OperatorClass): ...

@overload
def rms_norm(
    input: Tensor,
    weight: Tensor | None,
    eps: complex = 1e-06,
    out: Tensor | None = None,
    *,
    weight_offset: float = 0.0,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `input / sqrt(mean(input ** 2) + eps) * weight` over the last dimension."""

@overload
def rms_norm(
    input: Tensor, weight: Tensor | None, out: Tensor, /, **controls: Unpack[_Controls]
) -> Tensor: ...

class RmsNorm(OperatorClass): ...

@overload
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: complex | None = 1e-06,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor]:
    """Computes the RMS norm of `input + residual`, and that sum."""

@overload
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    out: Tensor,
    residual_out: Tensor,
    /,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor]: ...

class AddRmsNorm(OperatorClass): ...

def fused_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    epsilon: complex,
    **controls: Unpack[_Controls],
) -> None:
    """Computes `input + residual` into `residual`, and its RMS norm into `input`."""

class FusedAddRmsNorm(OperatorClass): ...

@overload
def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: complex = 1e-05,
    out: Tensor | None = None,
    *,
    normalized_shape: Sequence[int] | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `(input - mean) / sqrt(variance + eps) * weight + bias`."""

@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | None,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: complex = ...,
    out: Tensor = ...,
    **controls: Unpack[_Controls],
) -> Tensor: ...

class LayerNorm(OperatorClass): ...

def fused_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: complex = 1e-06,
    weight_offset: float = 0.0,
    constant_weights: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `linear(input, weight, bias) + residual`."""

class FusedLinear(OperatorClass): ...

def gated_linear(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    norm_weight: Tensor | None = None,
    eps: complex = 1e-06,
    weight_offset: float = 0.0,
    constant_weights: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the activation of the gate's product, times the other product."""

class GatedLinear(OperatorClass): ...

def qkv_linear(
    input: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: complex = 1e-06,
    weight_offset: float = 0.0,
    constant_weights: bool | int = False,
    q: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes three products of one input."""

class QkvLinear(OperatorClass): ...

def dequantized_linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    order: Tensor | None = None,
    factor: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    format: str = ...,
    group_size: int = ...,
    block_rows: int = 1,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `linear(input[..., order], (codes - zeros) * scales * factor[:, None], bias)`."""

class DequantizedLinear(OperatorClass): ...

def dequantized_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool | int | None = None,
    limit: float | None = None,
    alpha: float = 1.702,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    *,
    w1_scales: Tensor = ...,
    w2_scales: Tensor = ...,
    w1_zeros: Tensor | None = None,
    w2_zeros: Tensor | None = None,
    w1_factor: Tensor | None = None,
    w2_factor: Tensor | None = None,
    format: str = ...,
    w1_group_size: int = ...,
    w2_group_size: int = ...,
    w1_block_rows: int = 1,
    w2_block_rows: int = 1,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `fused_experts` on the tensors of two stacked `QuantizedWeight`s."""

class DequantizedExperts(OperatorClass): ...

def moe_wna16_gemm(
    input: Tensor,
    b_qweight: Tensor,
    b_scales: Tensor,
    b_qzeros: Tensor | None,
    topk_weights: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    top_k: int,
    block_size_m: int,
    block_size_n: int,
    block_size_k: int,
    bit: int,
    output: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes each route's `input[route // top_k] @ ((b_qweight - b_qzeros) *
    b_scales)[expert].T`."""

class MoeWna16Gemm(OperatorClass): ...

def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    out: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    use_per_token_if_dynamic: bool | int = False,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor]:
    """Computes `input / scale` in e4m3, saturated, and that scale."""

class ScaledFp8Quant(OperatorClass): ...

def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    out: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    use_ue8m0: bool | int = False,
    gate: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor]:
    """Computes `x` in e4m3, and a scale for each `group_size` values of a row."""

class PerTokenGroupQuantFp8(OperatorClass): ...

@overload
def w8a8_block_scaled_mm(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: tuple[int, int] | list[int] = (128, 128),
    out: Tensor | None = None,
    *,
    output_dtype: dtype | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `(A * As) @ (B * Bs).T`, in which each scale serves a block."""

@overload
def w8a8_block_scaled_mm(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: tuple[int, int] | list[int],
    output_dtype: dtype | None,
    **controls: Unpack[_Controls],
) -> Tensor: ...

class W8a8BlockScaledMm(OperatorClass): ...

@overload
def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    out_dtype: dtype | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `(a @ b) * scale_a * scale_b + bias`."""

@overload
def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: dtype | None,
    out: Tensor = ...,
    **controls: Unpack[_Controls],
) -> Tensor: ...

class CutlassScaledMm(OperatorClass): ...

def gptq_marlin_repack(
    b_q_weight: Tensor,
    perm: Tensor,
    size_k: int,
    size_n: int,
    num_bits: int,
    is_a_8bit: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes GPTQ's `qweight` in Marlin's order, with row `i` from `perm[i]` unless that is
    empty."""

class GptqMarlinRepack(OperatorClass): ...

def awq_marlin_repack(
    b_q_weight: Tensor,
    size_k: int,
    size_n: int,
    num_bits: int,
    is_a_8bit: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes AWQ's `qweight` in Marlin's order."""

class AwqMarlinRepack(OperatorClass): ...

def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    out: Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm: bool | int = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes each `scale * q @ S`, after `S *= exp(g)` and `S += outer(k, beta * (v - k @
    S))`."""

class GatedDeltaRule(OperatorClass): ...

def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    out: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `sum(weight[:, j] * x[t - W + 1 + j]) + bias` in each channel, and then its
    `activation`."""

class CausalConv1d(OperatorClass): ...

def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: complex = 1e-06,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `(rms_norm(x, weight) + bias) * silu(g)`, rounded once."""

class RmsNormGated(OperatorClass): ...

def argmax(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the index of the first maximum along `dim`, or in all of `input`, as int64."""

class Argmax(OperatorClass): ...

def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool | int,
    rope_dim_offset: int = 0,
    inverse: bool | int = False,
    *,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool | int = False,
    **controls: Unpack[_Controls],
) -> None:
    """Computes the rotation of each head of `query` and `key` by its position, in place."""

class RotaryEmbedding(OperatorClass): ...

def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | complex | None,
    top_p: Tensor | complex | None,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool | int = True,
    check_nan: bool | int = False,
    seed: Tensor | complex | None = None,
    offset: Tensor | complex | None = None,
    out: Tensor | None = None,
    *,
    temperature: Tensor | complex | None = 1,
    min_p: Tensor | complex | None = None,
    batch_invariant: bool | int = False,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes a token for each row of `logits`, drawn from its `top_k` and `top_p` likeliest."""

class TopKTopPSamplingFromLogits(OperatorClass): ...

def top_k_top_p_probs_from_logits(
    logits: Tensor,
    top_k: Tensor | complex | None,
    top_p: Tensor | complex | None,
    filter_apply_order: str = "top_k_first",
    out: Tensor | None = None,
    *,
    temperature: Tensor | complex | None = 1,
    min_p: Tensor | complex | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the probabilities that the sampler draws with, in at least fp32."""

class TopKTopPProbsFromLogits(OperatorClass): ...

def apply_penalties(
    logits: Tensor,
    prompt_tokens: Tensor,
    output_tokens: Tensor,
    presence: Tensor | complex = 0,
    frequency: Tensor | complex = 0,
    repetition: Tensor | complex = 1,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `logits`, lowered for the tokens that each row has seen."""

class ApplyPenalties(OperatorClass): ...

def compute_token_logprobs(
    logits: Tensor, token_ids: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes the log-softmax of each row of `logits` at its `token_ids`, in at least fp32."""

class ComputeTokenLogprobs(OperatorClass): ...

def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    seed: Tensor | complex | None = None,
    offset: Tensor | complex | None = None,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the drafted tokens that the target accepts, one of its own, and then -1."""

class ChainSpeculativeSampling(OperatorClass): ...

def softmax(
    input: Tensor,
    dim: int = -1,
    dtype: dtype | None = None,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the softmax along `dim`, of `input` in `dtype` if one is given."""

class Softmax(OperatorClass): ...

def scaled_softmax(
    input: Tensor, scale: complex, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes `softmax(input * scale)` over the last dimension."""

class ScaledSoftmax(OperatorClass): ...

def causal_softmax(
    input: Tensor, out: Tensor | None = None, **controls: Unpack[_Controls]
) -> Tensor:
    """Computes the softmax of `[..., Q, K]` in which row `i` keeps columns up to `i + K - Q`."""

class CausalSoftmax(OperatorClass): ...

def rms_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    eps: complex = 1e-06,
    weight_offset: float = 0.0,
    residual_grad: Tensor | None = None,
    input_grad: Tensor | None = None,
    weight_grad: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Any:
    """Computes the gradients of `rms_norm`'s `input` and `weight`, from that of its result."""

class RmsNormBackward(OperatorClass): ...

def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: complex = 1e-05,
    input_grad: Tensor | None = None,
    weight_grad: Tensor | None = None,
    bias_grad: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Any:
    """Computes the gradients of `layer_norm`'s `input`, `weight` and `bias`, over the last
    dimension."""

class LayerNormBackward(OperatorClass): ...

def gated_activation_backward(
    grad: Tensor,
    input: Tensor,
    gate: Tensor,
    activation: str = "silu",
    input_grad: Tensor | None = None,
    gate_grad: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor]:
    """Computes the gradients of `input` and `gate`, from that of `input * activation(gate)`."""

class GatedActivationBackward(OperatorClass): ...

def softmax_backward(
    grad: Tensor,
    result: Tensor,
    dim: int = -1,
    scale: complex = 1,
    causal: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the gradient of any softmax's `input`, from its `result` and the gradient of
    that."""

class SoftmaxBackward(OperatorClass): ...

def embedding_backward(
    grad: Tensor,
    input: Tensor,
    rows: int,
    padding_idx: int = -1,
    scale_grad_by_freq: bool | int = False,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes the gradient of `embedding`'s `weight`, which has so many `rows`."""

class EmbeddingBackward(OperatorClass): ...

def grouped_outer(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    out: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Tensor:
    """Computes `mat_a[rows].T @ mat_b[rows]` for the rows of each group: `grouped_mm`'s
    gradient."""

class GroupedOuter(OperatorClass): ...

def flash_attn_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor = 0,
    max_seqlen_k: int | Tensor = 0,
    alibi_slopes: Tensor | None = None,
    softmax_scale: complex | None = None,
    causal: bool | int = False,
    window_size: tuple[int, int] | list[int] | None = (-1, -1),
    softcap: float | None = 0,
    deterministic: bool | int = False,
    lse_grad: Tensor | None = None,
    q_grad: Tensor | None = None,
    k_grad: Tensor | None = None,
    v_grad: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the gradients of `q`, `k` and `v`, from an attention's `result` and
    `softmax_lse`."""

class FlashAttnBackward(OperatorClass): ...

def cross_entropy_rows(
    logits: Tensor,
    target: Tensor,
    grad: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    losses: Tensor | None = None,
    logits_grad: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Any:
    """Computes each row's cross entropy, and with `grad`, which is that of `losses`, that of
    `logits`."""

class CrossEntropyRows(OperatorClass): ...

def linear_cross_entropy_rows(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    grad: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    of_input: bool | int = False,
    of_linear_weight: bool | int = False,
    of_linear_bias: bool | int = False,
    losses: Tensor | None = None,
    input_grad: Tensor | None = None,
    linear_weight_grad: Tensor | None = None,
    linear_bias_grad: Tensor | None = None,
    **controls: Unpack[_Controls],
) -> Any:
    """Computes `cross_entropy_rows` of a linear's logits, and the gradients that its flags ask
    for."""

class LinearCrossEntropyRows(OperatorClass): ...
