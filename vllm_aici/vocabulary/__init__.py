"""A model's tokens as bytes: the same view in the host and inside the jail."""

from vllm_aici.vocabulary.loaders import byte_spec, load_spec, spec_from_tokenizer
from vllm_aici.vocabulary.markers import Part
from vllm_aici.vocabulary.spec import Reasoning, TokenizerSpec
from vllm_aici.vocabulary.vocabulary import Vocabulary

__all__ = [
    "Part",
    "Reasoning",
    "TokenizerSpec",
    "Vocabulary",
    "byte_spec",
    "load_spec",
    "spec_from_tokenizer",
]
