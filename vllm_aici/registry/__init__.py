"""Controllers by name: the built-in ones, and the modules and tags that users store."""

from vllm_aici.registry.registry import Registry, as_text

__all__ = ["Registry", "as_text"]
