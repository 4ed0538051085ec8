"""The constraints, bound to the running model's vocabulary."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm_aici.controller.session import current
from vllm_aici.generation import constraints
from vllm_aici.vocabulary import Vocabulary


class Constraint(constraints.Constraint):
    """Any text, or EOS. Override its methods for your own; you need not call `__init__`."""

    prefix = b""
    can_roll_back = False

    def __init__(self) -> None:
        pass

    @property
    def vocabulary(self) -> Vocabulary:  # type: ignore[override]
        return current().vocabulary

    def append_token(self, token: int) -> None:
        """Called with each token that is generated under the constraint."""


class ChooseConstraint(constraints.ChooseConstraint):
    """One of the options, in its own tokenization only. They are plain text unless `special`."""

    def __init__(self, options: Iterable[str | bytes], *, special: bool = False) -> None:
        super().__init__(current().vocabulary, options, special)


class OneOfConstraint(constraints.OneOfConstraint):
    """One of the options, in any tokenization."""

    def __init__(self, options: Iterable[str | bytes]) -> None:
        super().__init__(current().vocabulary, options)


class RegexConstraint(constraints.RegexConstraint):
    """A whole match of a pattern in Python's syntax or Rust's."""

    def __init__(self, pattern: str) -> None:
        super().__init__(current().vocabulary, pattern)


class SubStrConstraint(constraints.SubStrConstraint):
    """Consecutive words, characters or sentences of `template`, then `stop_at`."""

    def __init__(self, template: str, stop_at: str = "", split: str = "word") -> None:
        super().__init__(current().vocabulary, template, stop_at, split)


class CfgConstraint(constraints.CfgConstraint):
    """A sentence of a yacc grammar."""

    def __init__(self, yacc_grammar: str) -> None:
        super().__init__(current().vocabulary, yacc_grammar)


class LarkConstraint(constraints.LarkConstraint):
    """A sentence of a Lark grammar."""

    def __init__(self, grammar: str) -> None:
        super().__init__(current().vocabulary, grammar)


class GbnfConstraint(constraints.GbnfConstraint):
    """A sentence of a grammar in llama.cpp's notation."""

    def __init__(self, grammar: str) -> None:
        super().__init__(current().vocabulary, grammar)


class SqlConstraint(constraints.SqlConstraint):
    """A `SELECT` that SQLite can prepare, given these tables and the columns of each."""

    def __init__(self, tables: Mapping[str, Sequence[str]]) -> None:
        super().__init__(current().vocabulary, tables)


class JsonConstraint(constraints.JsonConstraint):
    """JSON that is valid under a JSON Schema, and whose fields match `patterns`, by path."""

    def __init__(
        self,
        schema: Mapping[str, Any] | bool | str,
        *,
        whitespace: str = "flexible",
        extra_keys: bool = False,
        patterns: Mapping[str, str] | None = None,
        max_retries: int = 4,
    ) -> None:
        super().__init__(
            current().vocabulary, schema, whitespace, extra_keys, patterns, max_retries
        )


class DynamicLexer(constraints.DynamicLexer):
    """Free text whose identifiers must have been passed to `add`."""

    def __init__(self, additional_id_chars: str = "") -> None:
        super().__init__(current().vocabulary, additional_id_chars)
