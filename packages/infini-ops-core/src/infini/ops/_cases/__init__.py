"""Generating inputs and judging outputs, for the tuner, the conformance suite and the benchmark."""
