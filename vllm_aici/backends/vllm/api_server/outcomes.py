"""Takes a run's results, logs and warnings from its carrier's output to whoever asked."""

import secrets
import sys
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.v1.engine import EngineCoreRequest

from vllm_aici.api.exchange import Exchange, Prompt, aici_field, current_exchange
from vllm_aici.backends.vllm.engine.carriers import OUTCOME_KEY
from vllm_aici.core.events import Outcome
from vllm_aici.wrapping import wrap

# By a random key: a request's id is its client's to choose, and so could be another's.
_prompts: WeakValueDictionary[str, Prompt] = WeakValueDictionary()
# `vllm run-batch` has no middleware to make an exchange, and gives each line a task of its own.
_batch_line: ContextVar[Exchange | None] = ContextVar("aici_batch_line", default=None)


def install() -> None:
    wrap(OpenAIServingResponses, "responses_full_generator", _keep_on_response)
    if run_batch := sys.modules.get("vllm.entrypoints.launchers.run_batch"):
        wrap(run_batch, "run_request", _keep_on_batch_line)


async def _keep_on_batch_line(run: Any, *args: Any, **kwargs: Any) -> Any:
    _batch_line.set(exchange := Exchange())
    line = await run(*args, **kwargs)
    choices = getattr(line.response and line.response.body, "choices", ())
    for choice, outcome in zip(choices, exchange.choices(), strict=False):
        choice.aici = outcome and aici_field(outcome)
    return line


async def _keep_on_response(respond: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM stores this very object, for a client that fetches it later by its id."""
    response = await respond(*args, **kwargs)
    if (exchange := current_exchange.get()) and (outcome := exchange.last_outcome()):
        response.aici = aici_field(outcome)
    return response


def expect(carrier: EngineCoreRequest) -> None:
    key = carrier.params.extra_args[OUTCOME_KEY] = secrets.token_hex(16)
    if exchange := current_exchange.get() or _batch_line.get():
        _prompts[key] = prompt = Prompt(carrier.request_id, [None] * carrier.params.n)
        exchange.prompts.append(prompt)


def deliver(state: Any, key: str, encoded: bytes) -> None:
    """`state` is vLLM's `RequestState`, unless the request has ended."""
    if state is None:
        return
    outcome = msgspec.msgpack.decode(encoded, type=Outcome)
    if prompt := _prompts.get(key):
        prompt.choices[state.request_index] = outcome
        return

    def with_outcome(*args: Any, **kwargs: Any) -> Any:
        output = type(state)._new_completion_output(state, *args, **kwargs)
        output.aici = aici_field(outcome)
        return output

    state._new_completion_output = with_outcome  # for an offline caller
