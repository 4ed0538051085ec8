"""The constraint for a request's own format: `response_format`, or a grammar for tool calls."""

import json

from vllm_aici.generation import constraints
from vllm_aici.protocol import Format
from vllm_aici.vocabulary import Vocabulary


def format_constraint(vocabulary: Vocabulary, wanted: Format) -> constraints.Constraint:
    match wanted.kind:
        case "json":
            return constraints.JsonConstraint(vocabulary, wanted.source)
        case "regex":
            return constraints.RegexConstraint(vocabulary, wanted.source)
        case "choice":
            return constraints.OneOfConstraint(vocabulary, json.loads(wanted.source))
    return constraints.LarkConstraint(vocabulary, wanted.source)
