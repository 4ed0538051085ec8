"""Sends a case by its route, and reads the reply of any route, whole or streamed, into one form."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aici_bench.backend import BenchError, Refused
from aici_bench.differential.corpus import Case
from aici_bench.live import Live

Json = dict[str, Any]


class Position(NamedTuple):
    """The log probability of a token, and those of the likeliest there, by their text."""

    logprob: float
    top: dict[str, float]


@dataclass
class Choice:
    text: str = ""
    reasoning: str = ""
    calls: dict[int, list[str]] = field(default_factory=dict)  # each one's name and arguments
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    tokens: list[int] = field(default_factory=list)  # on chat and completions
    logprobs: list[Position] = field(default_factory=list)  # the prompt's too, if it has them

    @property
    def is_cut(self) -> bool:
        cut = self.finish_reason in ("length", "max_tokens", "incomplete")
        return cut or isinstance(self.stop_reason, str)

    def add_to_call(self, index: int, name: str | None, arguments: str | None) -> None:
        call = self.calls.setdefault(index, ["", ""])
        call[:] = call[0] + (name or ""), call[1] + (arguments or "")


@dataclass
class Answer:
    choices: dict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    usage: dict[str, int] = field(default_factory=dict)
    prompt: list[int] = field(default_factory=list)  # on chat and completions
    error: str = ""


def ask(live: Live, case: Case, controlled: bool = False) -> Answer:
    path, write, read = _ROUTES[case.route]
    fields = {"temperature": 0, **case.fields}
    if controlled and case.replaces_format:
        del fields["response_format"]
    body = {"model": live.model, "stream": case.stream, **write(case, fields)}
    answer = Answer()
    try:
        content = live.fetch(path, body | dict(case.controlled if controlled else {}))
    except Refused as refusal:
        return Answer(error=str(refusal))
    events = (line[6:] for line in content.split(b"\n") if line.startswith(b"data: {"))
    try:
        for document in map(json.loads, events if case.stream else [content]):
            if document.get("error"):
                return Answer(error=str(document["error"]))
            read(answer, document)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BenchError(f"{path}: unexpected reply: {error!r}") from None
    return answer


# Requests.


def _messages_of(case: Case) -> list[Json]:
    return [{"role": "user", "content": case.question}]


def _with_tokens(case: Case, fields: Json) -> Json:
    usage = {"stream_options": {"include_usage": True}} if case.stream else {}
    return {**fields, **usage, "return_token_ids": True}


def _chat(case: Case, fields: Json) -> Json:
    return {**_with_tokens(case, fields), "messages": _messages_of(case)}


def _completion(case: Case, fields: Json) -> Json:
    fields["logprobs"] = fields.pop("top_logprobs", None)
    return {**_with_tokens(case, fields), "prompt": f"Question: {case.question}\nAnswer:"}


def _response(case: Case, fields: Json) -> Json:
    fields["max_output_tokens"] = fields.pop("max_tokens")
    if wanted := fields.pop("response_format", None):
        fields["text"] = {"format": {"type": wanted["type"], **wanted.get("json_schema", {})}}
    if "tools" in fields:
        fields["tools"] = [{"type": "function", **tool["function"]} for tool in fields["tools"]]
        if isinstance(choice := fields["tool_choice"], dict):
            fields["tool_choice"] = {"type": "function", **choice["function"]}
    return {**fields, "input": _messages_of(case), "store": False}


def _message(case: Case, fields: Json) -> Json:
    fields["stop_sequences"] = fields.pop("stop", None)
    if fields.pop("response_format", None):
        fields["output_config"] = {"format": {"type": "json_schema", "schema": case.schema}}
    if "tools" in fields:
        functions = (tool["function"] for tool in fields["tools"])
        fields["tools"] = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions]
        if isinstance(choice := fields["tool_choice"], dict):
            fields["tool_choice"] = {"type": "tool", **choice["function"]}
        else:
            fields["tool_choice"] = {"type": "any" if choice == "required" else choice}
    return {**fields, "messages": _messages_of(case)}


# Replies. Each function takes a whole reply, or the next event of a stream.


def _read_choices(answer: Answer, document: Json) -> None:
    _add_usage(answer, document)
    for given in document["choices"]:
        choice, part = answer.choices[given["index"]], given.get("message") or given.get("delta")
        answer.prompt = (
            answer.prompt or document.get("prompt_token_ids") or given.get("prompt_token_ids") or []
        )
        choice.text += (part.get("content") if part else given.get("text")) or ""
        choice.reasoning += (part and part.get("reasoning")) or ""
        for index, call in enumerate((part and part.get("tool_calls")) or ()):
            function = call.get("function") or {}
            choice.add_to_call(call.get("index", index), *map(function.get, ("name", "arguments")))
        choice.tokens += given.get("token_ids") or ()
        for row in filter(
            None, document.get("prompt_logprobs") or given.get("prompt_logprobs") or ()
        ):
            top = {token: entry["logprob"] for token, entry in row.items()}
            choice.logprobs.append(Position(min(top.values()), top))
        choice.logprobs += _positions(given.get("logprobs") or {})
        if given.get("finish_reason"):
            choice.finish_reason, choice.stop_reason = (
                given["finish_reason"],
                given.get("stop_reason"),
            )


def _positions(listed: Json) -> Iterable[Position]:
    for entry in listed.get("content") or ():
        top = {other["token"]: other["logprob"] for other in entry["top_logprobs"]}
        yield Position(entry["logprob"], top)
    rows = zip(listed.get("token_logprobs", ()), listed.get("top_logprobs", ()), strict=True)
    yield from (Position(own, top) for own, top in rows if own is not None)


def _read_response(answer: Answer, document: Json) -> None:
    """A stream's last event has the whole response again, but its text is what was streamed."""
    choice, kind = answer.choices[0], document.get("type")
    if kind == "response.output_text.delta":
        choice.text += document["delta"]
    response = document.get("response", {}) if kind else document
    if response.get("status") in (None, "in_progress", "queued"):
        return
    choice.finish_reason = response["status"]
    _add_usage(answer, response)
    for item in response["output"]:
        text = "".join(part.get("text", "") for part in item.get("content") or ())
        if item["type"] == "function_call":
            choice.add_to_call(len(choice.calls), item["name"], item["arguments"])
        elif item["type"] == "reasoning":
            choice.reasoning += text
        elif not kind:
            choice.text += text


def _read_message(answer: Answer, document: Json) -> None:
    choice, delta = answer.choices[0], document.get("delta") or {}
    _add_usage(answer, document)
    started = [document["content_block"]] if "content_block" in document else []
    for index, block in enumerate(document.get("content") or [*started, delta]):
        choice.text += block.get("text") or ""
        choice.reasoning += block.get("thinking") or ""
        if block.get("type") in ("tool_use", "input_json_delta"):
            arguments = (
                json.dumps(block["input"]) if block.get("input") else block.get("partial_json")
            )
            choice.add_to_call(document.get("index", index), block.get("name"), arguments)
    if (ending := delta or document).get("stop_reason"):
        choice.finish_reason, choice.stop_reason = (
            ending["stop_reason"],
            ending.get("stop_sequence"),
        )


def _add_usage(answer: Answer, document: Json) -> None:
    """How much of a prompt was cached depends on what ran before, so only its length is kept."""
    if not (usage := document.get("usage")):
        return
    prompt = (
        "prompt_tokens",
        "input_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
    )
    answer.usage = {
        "prompt": sum(usage.get(name) or 0 for name in prompt),
        "reply": usage.get("completion_tokens") or usage.get("output_tokens") or 0,
    }


_ROUTES = {
    "chat": ("chat/completions", _chat, _read_choices),
    "completions": ("completions", _completion, _read_choices),
    "responses": ("responses", _response, _read_response),
    "messages": ("messages", _message, _read_message),
}
