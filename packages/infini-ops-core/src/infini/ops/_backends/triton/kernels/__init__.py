"""Triton code, imported only to be compiled. Names in capitals are the constexprs."""
