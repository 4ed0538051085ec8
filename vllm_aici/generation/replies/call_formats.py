"""How models write a tool call, by the name of vLLM's parser for each."""

from typing import Literal, NamedTuple

from vllm_aici.vocabulary import Vocabulary


class CallFormat(NamedTuple):
    """A call is `opener`, `head`, a name, `name_end`, arguments, `tail` and `closer`.

    In an "envelope", one JSON object has both the name and the arguments. A "list" is of envelopes.
    """

    opener: str
    closer: str  # if empty, the next call or the reply's end closes it
    body: Literal["envelope", "list", "json", "xml", "harmony"]
    name_end: str = ""
    style: str = ""  # of XML
    section: tuple[str, ...] = ()  # what opens and closes one call or more
    head: str = ""
    tail: str = ""


def _invoking(mark: str, section: str, style: str) -> CallFormat:
    around = f"<{section}>", f"</{section}>"
    return CallFormat(f'<{mark}invoke name="', f"</{mark}invoke>", "xml", '">', style, around)


_QWEN_XML = CallFormat(
    "<function=", "</function>", "xml", ">", "qwen_xml", ("<tool_call>", "</tool_call>")
)
_GLM = CallFormat("<tool_call>", "</tool_call>", "xml", style="glm_xml")
_DEEPSEEK = CallFormat(
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "json",
    "<｜tool▁sep｜>",
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
_MISTRAL = CallFormat("[TOOL_CALLS]", "", "json", "[ARGS]")
#: In Harmony every part is a message, whose header says what it is.
HARMONY = CallFormat("<|start|>", "<|call|>", "harmony", "<|message|>")

PARSERS = {
    "hermes": CallFormat("<tool_call>", "</tool_call>", "envelope"),
    "longcat": CallFormat("<longcat_tool_call>", "</longcat_tool_call>", "envelope"),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "glm45": _GLM,
    "glm47": _GLM,
    "minimax_m2": _invoking("", "minimax:tool_call", "minimax_xml"),
    "deepseek_v3": _DEEPSEEK._replace(
        head="function<｜tool▁sep｜>", name_end="\n```json\n", tail="\n```"
    ),
    "deepseek_v31": _DEEPSEEK,
    "deepseek_v32": _invoking("｜DSML｜", "｜DSML｜function_calls", "deepseek_xml"),
    "deepseek_v4": _invoking("｜DSML｜", "｜DSML｜tool_calls", "deepseek_xml"),
    "deepseek_v41": _invoking("｜DSML｜ ", "｜DSML｜ calls", "deepseek_v4_1_xml"),
    "mistral": _MISTRAL,
    "openai": HARMONY,
}


def check_parser(name: str | None) -> None:
    """Raise `ValueError` if the server has a tool parser whose calls we cannot read."""
    if name is not None and name not in PARSERS:
        known = ", ".join(PARSERS)
        raise ValueError(f"calls for the tool parser {name!r} cannot be followed; {known} can")


def format_of(vocabulary: Vocabulary) -> CallFormat | None:
    check_parser(name := vocabulary.spec.tool_parser)
    found = PARSERS[name] if name else None
    # Mistral's tokenizers before version 11 have no token between a name and its arguments.
    if found is _MISTRAL and _MISTRAL.name_end not in dict(vocabulary.spec.special_tokens):
        return _MISTRAL._replace(body="list", name_end="")
    return found


def parser_for(template: str) -> str | None:
    """The parser whose markers a chat template writes, for a server that is not told."""

    def fits(name: str) -> bool:
        found = PARSERS[name]
        own = {"glm_xml": "<arg_key>"}.get(found.style, found.tail.strip())
        # A template may put a marker of DeepSeek's together from pieces.
        marks = (found.opener, own, *found.section[:1])
        return all(piece in template for mark in marks for piece in mark.partition("｜DSML｜"))

    # Other formats have Hermes's markers too, so it comes last.
    names = sorted(PARSERS.keys() - {"openai"}, key=lambda name: (name == "hermes", name))
    return "openai" if "<|channel|>" in template else next(filter(fits, names), None)
