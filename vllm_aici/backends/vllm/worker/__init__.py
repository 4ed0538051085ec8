"""In vLLM's model workers: what happens beside the logits."""
