"""The built-in plugins, imported when the first plan is built."""

BUILT_IN = (f"{__name__}.cpu", f"{__name__}.pytorch", f"{__name__}.triton")
