"""Runs, sequences, variables and usage: messages in, actions out. No I/O and no vLLM."""
