"""vLLM on our operators. `infini._ops_vllm` has the entry points."""
