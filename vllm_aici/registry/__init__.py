"""Controllers by name: the built-in ones, and the modules and tags that users store."""

from vllm_aici.registry.registry import Registry

__all__ = ["Registry"]
