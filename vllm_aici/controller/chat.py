"""Chat templates, rendered as Transformers renders them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2.debug  # Jinja imports this on a template's first error, which the jail would refuse
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vllm_aici.vocabulary import Vocabulary

# To learn what follows a reply, we render a conversation in which this stands for the reply.
_REPLY = "aici0reply0goes0here"
_OPENING = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]


def preload(vocabulary: Vocabulary) -> None:
    """Compile the model's templates once, in the zygote."""
    for source in filter(None, (vocabulary.spec.chat_template, vocabulary.spec.tool_chat_template)):
        with suppress(jinja2.TemplateError):  # only a run that uses it should fail
            _compile(source)


def render_chat(
    vocabulary: Vocabulary,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    append: bool = False,
    tokens: Sequence[int] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """The ids of `messages` in the model's chat template, ready for the assistant's reply.

    With `append`, only the ids that must follow `tokens`, which end in an assistant's reply, with
    or without its EOS. Raises `ValueError` if there is no template, or if it refuses the messages.
    """
    if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise ValueError("messages must be a non-empty list of objects, each with a 'role'")
    if not append:
        text = _render(vocabulary, messages, tools, kwargs)
        return vocabulary.tokenize_prompt(text, add_bos=False)

    _, found, text = _render(vocabulary, [*_OPENING, *messages], tools, kwargs).partition(_REPLY)
    if not found:
        raise ValueError("cannot append turns: the chat template leaves out earlier replies")
    # Some tokenizers treat the start of a text specially, so give them a reply to follow.
    reply = vocabulary.tokenize_prompt(_REPLY, add_bos=False)
    both = vocabulary.tokenize_prompt(_REPLY + text, add_bos=False)
    turns = both[len(reply) :] if both[: len(reply)] == reply else vocabulary.tokenize(text)

    if tokens and tokens[-1] in vocabulary.eos_ids:
        for position, token in enumerate(turns):
            if token in vocabulary.eos_ids:
                return turns[position + 1 :]
            if not vocabulary.token_bytes(token).isspace():
                break
    return turns


def _render(
    vocabulary: Vocabulary,
    messages: Sequence[Any],
    tools: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
) -> str:
    spec = vocabulary.spec
    source = (tools is not None and spec.tool_chat_template) or spec.chat_template
    if not source:
        raise ValueError("the model has no chat template")
    try:
        return _compile(source).render(
            {**dict(spec.template_tokens), "documents": None, **(kwargs or {})},
            messages=messages,
            tools=tools,
            add_generation_prompt=True,
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template failed: {error}") from None


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only groups."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
