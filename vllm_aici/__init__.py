"""A vLLM plugin that runs sandboxed AICI controllers beside decoding."""

__version__ = "0.1.0"
