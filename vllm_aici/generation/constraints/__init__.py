"""Constraints: which tokens may come next.

Each takes the `Vocabulary` first, and has AICI's five methods and `forced_tokens`. With `prefix`,
the output must start with those bytes, and the constraint begins after them (token healing).

A bad pattern, grammar or schema raises `RuntimeError` with the cause. So do passing one of
llguidance's limits, and appending a token that is not allowed. Every EOS id of the model counts
as EOS, and appending one changes nothing.
"""

from vllm_aici.generation import regexes
from vllm_aici.generation.compiled import token_trie
from vllm_aici.generation.constraints.base import ChooseConstraint, Constraint, allowed_by
from vllm_aici.generation.constraints.lexer import DynamicLexer
from vllm_aici.generation.constraints.matching import (
    CfgConstraint,
    GbnfConstraint,
    JsonConstraint,
    LarkConstraint,
    MatcherConstraint,
    OneOfConstraint,
    RegexConstraint,
    SqlConstraint,
    SubStrConstraint,
    mask_of,
    matcher_of,
)
from vllm_aici.generation.matcher import BYTES
from vllm_aici.generation.schema.outline import enders
from vllm_aici.vocabulary import Vocabulary

__all__ = [
    "CfgConstraint",
    "ChooseConstraint",
    "Constraint",
    "DynamicLexer",
    "GbnfConstraint",
    "JsonConstraint",
    "LarkConstraint",
    "MatcherConstraint",
    "OneOfConstraint",
    "RegexConstraint",
    "SqlConstraint",
    "SubStrConstraint",
    "allowed_by",
    "mask_of",
    "matcher_of",
    "preload",
]


def preload(vocabulary: Vocabulary) -> None:
    """Build what all constraints share. The zygote calls this once, so that no run pays for it."""
    token_trie(vocabulary)
    token_trie(BYTES)
    enders(vocabulary)
    regexes.preload()
    vocabulary.tokens_containing(b" ")
