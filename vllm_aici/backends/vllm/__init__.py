"""vLLM. Each folder runs in one of its processes, and the files here in several."""
