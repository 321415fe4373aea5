"""From logits to tokens."""

from infini.ops._catalog.sampling import drafts, draw, logits

DECLARATIONS = (*draw.DECLARATIONS, *logits.DECLARATIONS, drafts.DECLARATION)
