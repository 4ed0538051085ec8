"""In vLLM's API process, or an offline caller's: requests in, replies out."""
