"""Attention: torch's dense form, and FlashAttention's two, and the merging of results."""

from infini.ops._catalog.attention import decode, dense, merge, prefill

DECLARATIONS = (dense.DECLARATION, prefill.DECLARATION, decode.DECLARATION, merge.DECLARATION)
