"""What a request to an OpenAI-style route has to do with controllers, from its body to its reply.

Those routes are an engine's own, and know nothing of us. So a middleware refuses controller fields
that they would ignore, and writes each run's results into their replies, as the field `aici`.
"""

import contextlib
import json
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_aici.api.bodies import inspecting
from vllm_aici.core.events import Outcome, RunSpec
from vllm_aici.core.transcript import outcome_fields
from vllm_aici.errors import Refusal
from vllm_aici.registry.presets import Assignment, Presets, Table
from vllm_aici.registry.stacks import FIELDS
from vllm_aici.text import RepeatedKey, check_keys, decode_text

_OWN_ROUTES = "/v1/run", "/v1/controllers"
_TAKE_PREDICTIONS = "/completions", "/invocations"
_Predicting = msgspec.defstruct("_Predicting", [("prediction", Any, None)])
_PLACES = "vllm_xargs", "extra_body"
_TopLevel = msgspec.defstruct("_TopLevel", [(name, Any, None) for name in (*FIELDS, *_PLACES)])
# An event without one of these ends no choice and no response, and need not be parsed.
_ENDINGS = b'"finish_reason":"', b'"type":"message_delta"', b'"response":{', b'"choices":[]'


class _Naming(msgspec.Struct):
    model: str = ""


@dataclass
class Prompt:
    name: str  # the engine's, which ends in the prompt's number if there are several
    choices: list[Outcome | None]


@dataclass
class Exchange:
    table: Table = field(default_factory=Table)  # the presets in force when it arrived
    named_preset: str = ""  # its model, if that is one of them
    user: str | None = None
    spec: RunSpec | None = None  # of its latest run
    prompts: list[Prompt] = field(default_factory=list)  # those that run under controllers
    expects_runs: bool = False  # known before a stream starts, as `prompts` is not
    has_prediction: bool = False  # an empty one starts no run, and has its counts all the same
    refusal: Refusal | None = None

    @cached_property
    def assignment(self) -> Assignment:
        return self.table.assign(self.named_preset, self.user)

    def name_preset(self, name: str) -> None:
        if name != self.named_preset:
            self.named_preset = name
            self.assignment = self.table.assign(name, self.user)

    def choices(self) -> list[Outcome | None]:
        prompts = sorted(self.prompts, key=lambda prompt: (len(prompt.name), prompt.name))
        return [outcome for prompt in prompts for outcome in prompt.choices]

    def last_outcome(self) -> Outcome | None:
        """A response that called tools on the server took several runs; the last one answered."""
        return self.choices()[-1] if self.prompts else None


current_exchange: ContextVar[Exchange | None] = ContextVar("aici_exchange", default=None)


def aici_field(outcome: Outcome) -> dict[str, Any]:
    return {**outcome_fields(outcome), "logs": outcome.logs}


def prediction_details(outcomes: Iterable[Outcome | None]) -> dict[str, int]:
    """For the `usage.completion_tokens_details` of a request that has a prediction."""
    counts = [outcome.prediction for outcome in outcomes if outcome and outcome.prediction]
    names = "accepted_prediction_tokens", "rejected_prediction_tokens"
    return {name: sum(pair[place] for pair in counts) for place, name in enumerate(names)}


class ExchangeMiddleware:
    def __init__(self, app: ASGIApp, presets: Presets) -> None:
        self._app = app
        self._presets = presets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or any(own in scope["path"] for own in _OWN_ROUTES):
            current_exchange.set(None)  # a connection's next request can inherit its context
            await self._app(scope, receive, send)
            return
        exchange = Exchange(self._presets.table)
        current_exchange.set(exchange)

        def inspect(body: bytes) -> None:
            _check_body(body)
            if not scope["path"].endswith(_TAKE_PREDICTIONS):
                _refuse_prediction(body)
            if exchange.table.has_shares:
                with contextlib.suppress(ValueError, RecursionError):
                    exchange.user = user_of(msgspec.json.decode(decode_text(body)))
            # vLLM puts a header in the place of this route's `model`, or else drops it.
            if scope["path"].endswith("/invocations") and exchange.table.presets:
                with contextlib.suppress(ValueError, RecursionError):
                    model = msgspec.json.decode(decode_text(body), type=_Naming).model
                    if model in exchange.table.presets:
                        exchange.name_preset(model)

        await self._app(scope, inspecting(receive, inspect), _Annotator(exchange, send).send)


def user_of(fields: Any) -> str | None:
    """Who a request is for, as OpenAI's or Anthropic's clients say it."""
    match fields:
        case {"user": str(user)} if user:
            return user
        case {"safety_identifier": str(user)} if user:
            return user
        case {"metadata": {"user_id": str(user)}}:
            return user
    return None


def names_controller(body: bytes) -> bool:
    """Whether this request asks for a controller, in the right place or a wrong one."""
    given = _controller_fields(body)
    places = given, given.get("vllm_xargs"), given.get("extra_body")
    return any(isinstance(place, dict) and place.keys() & FIELDS for place in places)


def _controller_fields(body: bytes) -> dict[str, Any]:
    """The top-level fields that could hold a controller."""
    if b'"controller' not in body:
        return {}
    try:
        given = msgspec.json.decode(decode_text(body), type=_TopLevel)
    except (ValueError, RecursionError):
        return {}  # the route says what is wrong with it
    fields = msgspec.structs.asdict(given)
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_prediction(body: bytes) -> None:
    if b'"prediction"' in body:
        with contextlib.suppress(ValueError, RecursionError):
            if msgspec.json.decode(decode_text(body), type=_Predicting) != _Predicting():
                raise HTTPException(400, "only chat, completions and /v1/run take a prediction")


def _check_body(body: bytes) -> None:
    given = _controller_fields(body)
    if name := next((name for name in FIELDS if name in given), None):
        example = json.dumps({"vllm_xargs": {name: "..."}})
        raise HTTPException(400, f"{name} belongs inside vllm_xargs, as in {example}")
    if isinstance(extra := given.get("extra_body"), dict) and extra.keys() & {*_PLACES, *FIELDS}:
        raise HTTPException(
            400, "extra_body is an argument of client libraries: put vllm_xargs at the top level"
        )
    if "vllm_xargs" in given:
        try:
            check_keys(decode_text(body))
        except RepeatedKey as error:
            raise HTTPException(400, str(error)) from None


class _Annotator:
    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange = exchange
        self._send = send
        self._start: Message | None = None  # held until the new length of the body is known
        self._pending = b""

    async def send(self, message: Message) -> None:
        if not (self._exchange.prompts or self._exchange.has_prediction):
            await self._send(message)
        elif message["type"] == "http.response.start":
            kind = MutableHeaders(scope=message).get("content-type", "")
            if kind.startswith("application/json"):
                self._start = message
            else:
                await self._send(message)
        elif self._start is not None:
            self._pending += message.get("body", b"")
            if not message.get("more_body"):
                body = self._annotated(self._pending)
                MutableHeaders(scope=self._start)["content-length"] = str(len(body))
                await self._send(self._start)
                await self._send({**message, "body": body})
        elif any(ending in message.get("body", b"") for ending in _ENDINGS):
            lines = message["body"].split(b"\n")
            for number, line in enumerate(lines):
                if line.startswith(b"data: {"):
                    lines[number] = b"data: " + self._annotated(line[6:])
            await self._send({**message, "body": b"\n".join(lines)})
        else:
            await self._send(message)

    def _annotated(self, text: bytes) -> bytes:
        document = json.loads(text)
        if "choices" in document:
            ended = (choice for choice in document["choices"] if choice.get("finish_reason"))
            if self._exchange.has_prediction and (usage := document.get("usage")):
                details = prediction_details(self._exchange.choices())
                known = usage.get("completion_tokens_details") or {}
                usage["completion_tokens_details"] = known | details
            by_index = dict(enumerate(self._exchange.choices()))
            places = [(choice, by_index.get(choice.get("index", 0))) for choice in ended]
        elif not document.get("error"):
            places = [(document.get("response", document), self._exchange.last_outcome())]
        else:
            return text
        for place, outcome in places:
            if outcome is not None:
                place["aici"] = aici_field(outcome)
        return json.dumps(document, separators=(",", ":")).encode()
