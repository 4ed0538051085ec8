"""Runs controllers inside vLLM's scheduler, workers, and input and output processors."""
