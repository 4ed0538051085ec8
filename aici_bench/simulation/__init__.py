"""vLLM on a stand-in for a GPU."""
