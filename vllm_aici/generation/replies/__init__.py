"""A reply's thinking, text and tool calls, told apart by the markers of the server's parsers."""

from vllm_aici.generation.replies.call_formats import PARSERS, check_parser, parser_for
from vllm_aici.generation.replies.calls import Call, Span, spell_value
from vllm_aici.generation.replies.reader import Part, ReplyReader
from vllm_aici.generation.replies.tools import CallConstraint, Tools, required_call

__all__ = [
    "PARSERS",
    "Call",
    "CallConstraint",
    "Part",
    "ReplyReader",
    "Span",
    "Tools",
    "check_parser",
    "parser_for",
    "required_call",
    "spell_value",
]
