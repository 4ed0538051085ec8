"""In vLLM's engine core process: the scheduler's side of a run."""
