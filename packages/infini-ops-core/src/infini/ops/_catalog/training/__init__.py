"""The operators of backward passes, and of the loss."""

from infini.ops._catalog.training import backward, rows_of_logits

DECLARATIONS = (*backward.DECLARATIONS, *rows_of_logits.DECLARATIONS)
