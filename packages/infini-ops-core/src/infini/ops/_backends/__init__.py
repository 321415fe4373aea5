"""The built-in plugins, imported when the first plan is built."""

BUILT_IN = tuple(f"{__name__}.{name}" for name in ("cpu", "pytorch", "ninetoothed", "triton"))
