"""What is particular to transformers 5."""
