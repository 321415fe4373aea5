"""Mixtures of experts. A route is an index into the flattened `[tokens, k]` of expert ids."""

from infini.ops._catalog.moe import experts, layouts, routers

DECLARATIONS = (*routers.DECLARATIONS, *layouts.DECLARATIONS, *experts.DECLARATIONS)
