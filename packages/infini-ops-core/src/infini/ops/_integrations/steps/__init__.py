"""Records the operators of one forward pass, fuses them, and runs them again without its Python."""
