"""The operators of backward passes, and of the loss."""

from infini.ops._catalog.training import (
    activations,
    attention,
    chunks_of_logits,
    norms,
    rows_of_logits,
    tables,
)

DECLARATIONS = (
    *norms.DECLARATIONS,
    *activations.DECLARATIONS,
    *tables.DECLARATIONS,
    attention.DECLARATION,
    *rows_of_logits.DECLARATIONS,
    chunks_of_logits.DECLARATION,
)
