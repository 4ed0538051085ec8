"""Chat templates, rendered as vLLM renders them, but for users' markers, which stay text."""

import json
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from hashlib import sha256
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import jinja2.debug  # Jinja imports this on a template's first error, which the jail would refuse
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vllm_aici.vocabulary import Part, Reasoning, Vocabulary
from vllm_aici.vocabulary.messages import for_template, loops_over_content

# To learn what follows a reply, we render a conversation in which this stands for the reply.
_REPLY = "aici0reply0goes0here"
_OPENING = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
# Arguments that no template gets from its caller, with the value that each has in effect.
FIXED_KWARGS = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "chat_template": None,
    "messages": None,
    "tools": None,
}


def check_kwargs(kwargs: Mapping[str, Any] | None) -> None:
    """Raises `ValueError` for an argument that would be ignored."""
    for name, fixed in FIXED_KWARGS.items():
        if (value := (kwargs or {}).get(name)) is not None and bool(value) != bool(fixed):
            raise ValueError(
                f"chat_template_kwargs cannot set {name!r}: the model's own template renders "
                "the given messages and tools, and then opens a new reply"
            )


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
    special: bool = False,
) -> list[int]:
    """The ids of `messages` in the model's chat template, ready for the assistant's reply.

    With `append`, only the ids that must follow `tokens`, which end in an assistant's reply, with
    or without its EOS. Unless `special` is set, only the template can write a marker. Raises
    `ValueError` if there is no template, or if it refuses the messages.
    """
    if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise ValueError("messages must be a non-empty list of objects, each with a 'role'")
    check_kwargs(kwargs)
    if not append:
        parts = _render(vocabulary, messages, tools, kwargs, special)
        return vocabulary.tokenize_parts(parts, is_prompt=True)

    parts = _render(vocabulary, [*_OPENING, *messages], tools, kwargs, special)
    first = next((i for i, part in enumerate(parts) if _REPLY in part.text), None)
    if first is None:
        raise ValueError("cannot append turns: the chat template leaves out earlier replies")
    parts[: first + 1] = [Part(parts[first].text.partition(_REPLY)[2], is_users=False)]
    # Some tokenizers treat the start of a text specially, so give them a reply to follow.
    reply = vocabulary.tokenize_prompt(_REPLY, add_bos=False)
    both = vocabulary.tokenize_parts([Part(_REPLY, is_users=False), *parts], is_prompt=True)
    turns = both[len(reply) :] if both[: len(reply)] == reply else vocabulary.tokenize_parts(parts)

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
    special: bool,
) -> list[Part]:
    spec = vocabulary.spec
    source = (tools is not None and spec.tool_chat_template) or spec.chat_template
    if not source:
        raise ValueError("the model has no chat template")
    values = {**dict(spec.template_tokens), "documents": None, **(kwargs or {}), "tools": tools}
    try:
        template = _compile(source)
        messages = for_template(messages, template.loops_over_content, template.knows_developer)
        guard = _Guard(vocabulary, [messages, tools, values["documents"]])
        if not special:
            messages = list(map(guard.message, messages))
            values.update(tools=guard.value(tools), documents=guard.value(values["documents"]))
        text = template.jinja.render(values, messages=messages, add_generation_prompt=True)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template failed: {error}") from None
    return guard.parts(text)


class _Guard:
    """Follows users' markers through a template, by a flag behind the first character of each.

    So the template's own tests for a marker do not find it either.
    """

    def __init__(self, vocabulary: Vocabulary, values: Any) -> None:
        self._markers = vocabulary.markers
        # No text can hold its own hash. Digits survive a template's changes of case.
        self._flag = str(int.from_bytes(sha256(ascii(values).encode()).digest()[:16]))
        thinking = vocabulary.spec.reasoning or Reasoning("<think>", "</think>")
        self._thinking = {thinking.open.strip(), thinking.close.strip()}

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """A reply may hold the model's thinking, which many templates look for and leave out."""
        kept = self._thinking if message["role"] == "assistant" else ()
        return {key: self.value(v, kept if key == "content" else ()) for key, v in message.items()}

    def value(self, value: Any, kept: Container[str] = ()) -> Any:
        if isinstance(value, str):
            cuts = [0, *(start + 1 for start in self._markers.starts(value, kept)), len(value)]
            return self._flag.join(value[start:end] for start, end in pairwise(cuts))
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item, kept) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, kept) for item in value]
        return value

    def parts(self, rendered: str) -> list[Part]:
        *flagged, rest = rendered.split(self._flag)
        parts = []
        for text in flagged:
            parts += [Part(text[:-1], is_users=False), Part(text[-1:], is_users=True)]
        return [*parts, Part(rest, is_users=False)]


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only groups."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Template(NamedTuple):
    jinja: jinja2.Template
    loops_over_content: bool
    knows_developer: bool


@cache
def _compile(source: str) -> _Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    tree = environment.parse(source)
    loops = loops_over_content(tree)
    knows_developer = "'developer'" in source.replace('"', "'")
    return _Template(environment.from_string(tree), loops, knows_developer)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
