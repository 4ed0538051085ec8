"""Replies with tool calls, as each family of models writes them."""

import json

from msgspec.structs import replace

from vllm_aici.vocabulary import Reasoning, Vocabulary, byte_spec

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 1},
    "tags": {"type": "array", "items": {"type": "string"}},
}
WEATHER = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("weather", {"city": 'Köln "12"\nOst', "days": 3, "tags": ["é"]}), ("now", {})]
SPECIALS = {
    "mistral": ["[TOOL_CALLS]", "[ARGS]"],
    "old-mistral": ["[TOOL_CALLS]"],
    "glm47": ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>"],
    "openai": [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")],
}


def vocabulary_for(parser, reasoning=None):
    """One of bytes, with the special tokens that the format has."""
    spec, names = byte_spec(), SPECIALS.get(parser, [])
    specials = (*spec.special_tokens, *((name, 258 + i) for i, name in enumerate(names)))
    reasoning = reasoning or (None if parser == "openai" else Reasoning("<think>", "</think>"))
    own = {"tool_parser": parser.removeprefix("old-"), "reasoning": reasoning}
    return Vocabulary(replace(spec, vocab_size=258 + len(names), special_tokens=specials, **own))


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _xml(element, arguments):
    texts = {
        key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()
    }
    raw = {key: _json(isinstance(value, str)) for key, value in arguments.items()}
    return "".join(element.format(key=key, text=texts[key], raw=raw[key]) for key in arguments)


def _invoking(mark, section, attribute=""):
    element = f'<{mark}parameter name="{{key}}"{attribute}>{{text}}</{mark}parameter>\n'
    return (
        f"<{section}>\n",
        lambda name, own: f'<{mark}invoke name="{name}">\n{_xml(element, own)}</{mark}invoke>',
        "\n",
        f"\n</{section}>",
    )


def _envelope(name, own):
    return _json({"name": name, "arguments": own})


def _deepseek(body):
    def call(name, own):
        return f"<｜tool▁call▁begin｜>{body.format(name, _json(own))}<｜tool▁call▁end｜>"

    return "<｜tool▁calls▁begin｜>", call, "", "<｜tool▁calls▁end｜>"


def _qwen(name, own):
    elements = _xml("<parameter={key}>\n{text}\n</parameter>\n", own)
    return f"<tool_call>\n<function={name}>\n{elements}</function>\n</tool_call>"


def _glm(name, own):
    elements = _xml("<arg_key>{key}</arg_key><arg_value>{text}</arg_value>", own)
    return f"<tool_call>{name}{elements}</tool_call>"


def _harmony(name, own):
    header = f"<|start|>assistant<|channel|>commentary to=functions.{name} <|constrain|>json"
    return f"{header}<|message|>{_json(own)}"


_STRING = ' string="{raw}"'
# What stands before the calls, one call, what stands between two, and what stands after them.
FORMATS = {
    "hermes": ("", lambda *call: f"<tool_call>\n{_envelope(*call)}\n</tool_call>", "\n", ""),
    "qwen3_coder": ("", _qwen, "\n", ""),
    "glm47": ("", _glm, "", ""),
    "minimax_m2": _invoking("", "minimax:tool_call"),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>{}\n```json\n{}\n```"),
    "deepseek_v31": _deepseek("{}<｜tool▁sep｜>{}"),
    "deepseek_v32": _invoking("｜DSML｜", "｜DSML｜function_calls", _STRING),
    "deepseek_v4": _invoking("｜DSML｜", "｜DSML｜tool_calls", _STRING),
    "deepseek_v41": _invoking("｜DSML｜ ", "｜DSML｜ calls", _STRING),
    "mistral": ("", lambda name, own: f"[TOOL_CALLS]{name}[ARGS]{_json(own)}", "", ""),
    "old-mistral": ("[TOOL_CALLS] [", _envelope, ", ", "]"),
    "openai": ("", _harmony, "<|end|>", ""),
}


def reply(parser, calls=CALLS, text="Let me see.", thinking=None):
    before, spell, between, after = FORMATS[parser]
    if parser == "openai":
        thought = f"<|channel|>analysis<|message|>{thinking}<|end|><|start|>assistant"
        text = f"{thought if thinking else ''}<|channel|>commentary<|message|>{text}<|end|>"
    elif thinking:
        text = f"<think>{thinking}</think>{text}"
    return text + before + between.join(spell(*call) for call in calls) + after
