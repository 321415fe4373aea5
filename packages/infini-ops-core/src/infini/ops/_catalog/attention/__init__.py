"""Attention: torch's dense form, and FlashAttention's two."""

from infini.ops._catalog.attention import decode, dense, prefill

DECLARATIONS = (dense.DECLARATION, prefill.DECLARATION, decode.DECLARATION)
