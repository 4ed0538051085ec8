"""The requests of the differential. They name no token of any one model's vocabulary."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jsonschema_rs

from aici_bench.differential.schemas import EXTRACTIONS, SWITCH, WEATHER

Route = Literal["chat", "completions", "responses", "messages"]
Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Case:
    kind: str
    question: str
    fields: Fields  # in the form of chat completions, whichever the route
    schema: Any = None  # what a finished reply, or each of its calls, must fit
    pattern: str | None = None  # or else what it must match
    route: Route = "chat"
    stream: bool = False
    controlled: Fields = field(default_factory=dict)  # what puts it under a controller
    replaces_format: bool = False  # that controller brings the schema itself
    # From stock's text, a `prediction` to send beside that controller.
    predict: Callable[[str], str] | None = None

    @property
    def name(self) -> str:
        return f"{self.kind} on {self.route}" + ", streamed" * self.stream

    @property
    def has_format(self) -> bool:
        return self.schema is not None or self.pattern is not None

    def accepts(self, text: str) -> bool:
        if self.schema is None:
            return self.pattern is None or re.fullmatch(self.pattern, text) is not None
        try:
            value = json.loads(text, object_pairs_hook=_without_repeats)
            return jsonschema_rs.is_valid(self.schema, value, validate_formats=True)
        except ValueError:
            return False

    def given(self, stock_text: str) -> "Case":
        if self.predict is None:
            return self
        prediction = {"type": "content", "content": self.predict(stock_text)}
        return replace(self, controlled={**self.controlled, "prediction": prediction})

    def first_token(self) -> "Case":
        return replace(self, fields={**self.fields, "max_tokens": 1})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is written twice")
    return value


def stack(*entries: Fields) -> Fields:
    return {"vllm_xargs": {"controllers": json.dumps(entries)}}


def _ban(**arg: Any) -> Fields:
    return {"name": "ban-phrases", "arg": arg}


_PYTHON = {"name": "pyctrl", "arg": "import pyaici.server as aici\naici.start(aici.rest())"}
_JAVASCRIPT = {"name": "jsctrl", "arg": 'import { rest } from "aici"; start(rest);'}
# Replies often begin to spell these, so that their text is held back for a while.
_NEAR_MISSES = ["The capital of Narnia", " is zqxj", '"name": "zqxj', "1, 2, zqxj", " the zqxj"]
IDLE_CONTROLLERS = [
    stack(_ban(phrases=["zqxj"])),
    stack(_PYTHON),
    stack(_ban(phrases=_NEAR_MISSES, ignore_case=True)),
    stack(_ban(regexes=[r"\w+@zqxj\.example"])),
    stack(_JAVASCRIPT),
    stack(_ban(phrases=_NEAR_MISSES), _PYTHON),
    stack(_ban(phrases=["zqxj"]), {"name": "none"}),
]

_CAPITAL, _COUNT = "What is the capital of France?", "Count from 1 to 9, with commas."
_QUESTIONS = [
    _CAPITAL,
    _COUNT,
    "Say only yes or no: is ice cold?",
    "Repeat exactly: Köln, 日本語, 🙂",
    "Write a Python function that adds two numbers.",
]
_LOGPROBS = {"logprobs": True, "top_logprobs": 5}
_OPTIONS: dict[str, list[Fields]] = {
    "plain": [{}, {"max_tokens": 1}, {"max_tokens": 14}, {"skip_special_tokens": False}],
    "stop": [
        {"stop": [" is", ","]},
        {"stop": ["apital of F", "2, 3", "\n"]},
        {"stop": ["e", " "], "include_stop_str_in_output": True},
        {"stop": [" is Madrid", ", 3, zero"]},
        {"stop": [".", ","], "max_tokens": 7},
        {"stop": [" "], "min_tokens": 3},
    ],
    "stop tokens": [{"stop_token_ids": [*range(24, 74), *range(260, 330)]}],
    "min_tokens": [{"min_tokens": 10, "max_tokens": 12}, {"ignore_eos": True, "max_tokens": 12}],
    "penalties": [
        {"frequency_penalty": 2},
        {"presence_penalty": -1.5, "frequency_penalty": 0.5},
        {"repetition_penalty": 1.8},
    ],
    "token limits": [
        {"logit_bias": {str(token): 6 for token in range(200, 256)}},
        {"bad_words": ["Paris", "of France", "2"]},
        {"allowed_token_ids": list(range(30, 250)), "max_tokens": 4},
    ],
    "logprobs": [_LOGPROBS, {**_LOGPROBS, "stop": [" of", "3"]}],
    "echo": [{"echo": True, "max_tokens": 3}, {**_LOGPROBS, "echo": True, "max_tokens": 3}],
    "repetition": [
        {
            "repetition_detection": {"max_pattern_size": 2, "min_count": 2},
            "presence_penalty": -2,
            "frequency_penalty": -2,
            "allowed_token_ids": [70, 71],
        }
    ],
    "seed": [
        {"seed": 1, "temperature": 1},
        {"seed": 2, "temperature": 1.5, "n": 2, "max_tokens": 4},
        {"seed": 3, "temperature": 1.2, "top_p": 0.9, "top_k": 20, "max_tokens": 3},
    ],
}
# Each goes with several schemas.
_JSON_OPTIONS: list[Fields] = [
    {},
    _LOGPROBS,
    {"max_tokens": 9},
    {},
    {"stop": [","]},
    {"frequency_penalty": 0.7},
    {"seed": 4, "temperature": 0.8},
    {"min_tokens": 40},
    {"stop_token_ids": [28, 30]},
]
_GRAMMARS: list[tuple[str, str, Any, str]] = [
    (_CAPITAL, "regex", r"It is [A-Z][a-z]{2,6}\.", r"It is [A-Z][a-z]{2,6}\."),
    (_COUNT, "regex", r"[0-9](, [0-9]){1,3}", r"[0-9](, [0-9]){1,3}"),
    (_CAPITAL, "regex", r"Réponse: (oui|non)", r"Réponse: (oui|non)"),
    (_CAPITAL, "regex", r"[A-Za-z ]+\.?", r"[A-Za-z ]+\.?"),
    (_CAPITAL, "choice", ["Rome", "Paris", "Paris, France"], "Rome|Paris|Paris, France"),
    (_COUNT, "choice", ["uncountable", "1, 2, 3", "日本"], "uncountable|1, 2, 3|日本"),
    (_CAPITAL, "grammar", 'root ::= "City: " ("Oslo" | "Paris")', "City: (Oslo|Paris)"),
    (_COUNT, "grammar", 'root ::= n ("+" n)*\nn ::= [0-9] | "(" [a-z] ")"', r"[0-9a-z()+]+"),
    (_COUNT, "grammar", 'start: "x=" /[0-9]{2}/', "x=[0-9]{2}"),
]
# The fields that each route can carry, where that is not all of them.
_SHARED = {"max_tokens", "stop", "response_format", "tools", "tool_choice"}
_ROUTE_FIELDS = {
    "responses": _SHARED | {"seed", "temperature", "frequency_penalty", "structured_outputs"},
    "messages": _SHARED | {"min_tokens"},
}


def cases(controllers: Sequence[Fields] = IDLE_CONTROLLERS) -> list[Case]:
    """Over 200, mixed so that any first few are of many kinds.

    Each of `controllers` is what to add to a request: a `stack`, or a preset as the `model`.
    """
    turns, by_kind = itertools.cycle(controllers), dict[str, list[Case]]()
    for case in itertools.chain(_texts(), _formats(), _calls(), _predictions()):
        by_kind.setdefault(case.kind, []).append(
            replace(case, controlled=case.controlled or next(turns))
        )
    rounds = itertools.zip_longest(*by_kind.values())
    return [case for each in rounds for case in each if case]


def _on_routes(case: Case, turn: int, routes: int) -> Iterator[Case]:
    """On this many of the routes that can carry it, streamed on every other one."""
    names: list[Route] = ["chat", "completions", "responses", "messages"]
    fit = [name for name in names if case.fields.keys() <= _ROUTE_FIELDS.get(name, {*case.fields})]
    if "tools" in case.fields:
        fit.remove("completions")
    for step in range(min(routes, len(fit))):
        route = fit[(turn + step) % len(fit)]
        yield replace(case, route=route, stream=(turn // len(fit) + step) % 2 == 1)


def _texts() -> Iterator[Case]:
    turns = itertools.count()
    for kind, variants in _OPTIONS.items():
        for fields in variants:
            other = _QUESTIONS[1 + (turn := next(turns)) % (len(_QUESTIONS) - 1)]
            for shift, question in enumerate((_CAPITAL, _COUNT if kind == "stop" else other)):
                case = Case(kind, question, {"max_tokens": 8, **fields})
                yield from _on_routes(case, turn + 2 * shift, routes=2)
    yield Case("empty stack", _CAPITAL, {"max_tokens": 8}, controlled=stack())


def _formats() -> Iterator[Case]:
    options = itertools.cycle(_JSON_OPTIONS)
    for turn, (question, schema) in enumerate(EXTRACTIONS):
        named = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        fields = {"max_tokens": 40, "response_format": named}
        yield from _on_routes(Case("schema", question, fields, schema), turn, routes=1)
        varied = Case("schema", question, {**fields, **next(options)}, schema)
        yield from _on_routes(varied, turn + 5, routes=1)
        if turn % 2 == 0:
            ours = stack({"name": "json", "arg": {"schema": schema}})
            yield Case("json", question, fields, schema, controlled=ours, replaces_format=True)
    for turn, (question, _) in enumerate(EXTRACTIONS[:3]):
        fields = {"max_tokens": 16, "response_format": {"type": "json_object"}}
        case = Case("json_object", question, fields, {"type": "object"})
        yield from _on_routes(replace(case, stream=turn == 1), 4 * turn, routes=2)
    # A format writes round a stop token until it is complete. Some of these are in most replies.
    stops = {"max_tokens": 12, "stop_token_ids": [*range(26, 32), *range(280, 330)]}
    for turn, pattern in enumerate([r"[^\n]{12,20}!", r"[A-Za-z ]{3,}"]):
        fields = {**stops, "structured_outputs": {"regex": pattern}}
        case = Case("stop tokens", _QUESTIONS[1 - turn], fields, pattern=pattern)
        yield from _on_routes(case, turn, routes=2)
    options = itertools.cycle([_LOGPROBS, {"max_tokens": 3}, {"seed": 5, "temperature": 1}, {}])
    for turn, (question, kind, source, pattern) in enumerate(_GRAMMARS):
        for shift, more in enumerate(({}, next(options))):
            fields = {"max_tokens": 12, "structured_outputs": {kind: source}, **more}
            case = Case(kind, question, fields, pattern=pattern)
            yield from _on_routes(case, turn + shift, routes=2 - shift)


def _calls() -> Iterator[Case]:
    def tool(name: str, schema: Any) -> Fields:
        return {"type": "function", "function": {"name": name, "parameters": schema}}

    named = {"type": "function", "function": {"name": "weather"}}
    for turn, choice in enumerate([named, "required", "auto", "none"]):
        tools = [tool("weather", WEATHER), tool("switch", SWITCH)]
        fields = {"max_tokens": 48 if turn < 2 else 6, "tools": tools, "tool_choice": choice}
        schema = {"anyOf": [WEATHER, SWITCH]} if turn < 2 else None
        case = Case("tools", "What is the weather in Oslo?", fields, schema)
        yield from _on_routes(case, 3 * turn, routes=3)


def _predictions() -> Iterator[Case]:
    guesses: dict[str, Callable[[str], str]] = {
        "right": lambda text: f"{text} And more.",
        "half-right": lambda text: f"{text[: len(text) // 3]} zqxj{text[len(text) // 2 :]}",
        "wrong": lambda text: f"zqxj {text[::-1]}",
    }
    variants: list[Fields] = [{}, {**_LOGPROBS, "frequency_penalty": 1}, {"stop": ["5"]}]
    for name, predict in guesses.items():
        for turn, fields in enumerate(variants):
            case = Case(f"{name} prediction", _COUNT, {"max_tokens": 14, **fields}, predict=predict)
            # The first has no controller but the prediction.
            yield replace(case, stream=turn == 2, controlled={} if turn else stack())
