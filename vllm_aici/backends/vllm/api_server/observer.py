"""Follows the requests that have a controller or a preset, from `generate` to their last output."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_aici.api.exchange import current_exchange
from vllm_aici.api.rollout import Observation, Rollout
from vllm_aici.api.shadow import PlainReply
from vllm_aici.backends.vllm.api_server.chat_format import chat_format
from vllm_aici.backends.vllm.api_server.conversation import detach
from vllm_aici.backends.vllm.api_server.errors import to_exception
from vllm_aici.backends.vllm.engine.carriers import SPEC_KEY
from vllm_aici.core.events import RunSpec
from vllm_aici.errors import Refusal
from vllm_aici.protocol import ReplyOptions, RequestInfo
from vllm_aici.registry.presets import Assignment


class Observer:
    """Making one attaches it to the `AsyncLLM`."""

    def __init__(self, engine: Any, rollout: Rollout, has_markers: bool) -> None:
        self._engine = engine
        self._rollout = rollout
        self._has_markers = has_markers
        self._is_stopping = False
        self._loop = asyncio.get_running_loop()
        self._spans = None
        if engine.vllm_config.observability_config.otlp_traces_endpoint:
            from vllm_aici.backends.vllm.api_server.tracing import RunSpans

            self._spans = RunSpans()
        self._generate, engine.generate = engine.generate, self.generate
        self._shutdown, engine.shutdown = engine.shutdown, self.shutdown

    def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> AsyncIterator[Any]:
        outputs = self._generate(prompt, sampling_params, request_id, **options)
        exchange = current_exchange.get()
        assignment = exchange.assignment if exchange else Assignment()
        is_run = SPEC_KEY in (sampling_params.extra_args or ())
        if is_run or assignment.preset or (exchange and exchange.expects_runs):
            return self._follow(outputs, assignment, sampling_params, request_id, options)
        return outputs

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        """vLLM can cancel its reader of outputs before that has told anyone of the engine's end.

        The streams would stay open for ever, and the server would wait for them.
        """
        self._is_stopping = True
        try:
            self._shutdown(*args, **kwargs)
        finally:
            with contextlib.suppress(RuntimeError):  # the loop is closed, and nobody is left
                propagate = self._engine.output_processor.propagate_error
                self._loop.call_soon_threadsafe(propagate, EngineDeadError())
            self._rollout.close()

    async def _follow(
        self,
        outputs: Any,
        assignment: Assignment,
        params: Any,
        request_id: str,
        options: dict[str, Any],
    ) -> AsyncIterator[Any]:
        observation, started_ns = self._rollout.observe(assignment), time.time_ns()
        replies: dict[int, list[int]] = defaultdict(list)
        prompt: list[int] = []
        # Read it now: it is taken out of the parameters on the way to the engine.
        conversation = observation.in_shadow and detach(dict(params.extra_args or {}))
        status = 499
        try:
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    reasons = {choice.finish_reason for choice in output.outputs}
                    # vLLM ends its requests as aborted, which a client would take for an answer.
                    if self._is_stopping and "abort" in reasons and _spec_of(params):
                        raise to_exception(Refusal("the server is shutting down", 500))
                    if any(choice.token_ids for choice in output.outputs):
                        observation.on_text()
                    if observation.in_shadow:
                        prompt = prompt or list(output.prompt_token_ids or ())
                        reply = self._plain_reply(prompt, params, request_id, options, reasons)
                        if reply and conversation:
                            reply = reply._replace(conversation=conversation)
                        _collect(output, params, replies, observation, reply)
                    if output.finished:
                        status = 500 if "error" in reasons else 499 if "abort" in reasons else 200
                    yield output
        except Exception as error:
            status = _status_of(error)
            raise
        finally:
            observation.end(status)
            if self._spans and (spec := _spec_of(params)):
                self._spans.add(spec, request_id, options.get("trace_headers"), started_ns, status)

    def _plain_reply(
        self,
        prompt: list[int],
        params: Any,
        request_id: str,
        options: dict[str, Any],
        reasons: set[str | None],
    ) -> PlainReply | None:
        """All but the tokens, once a choice has ended."""
        if not (prompt and reasons & {"stop", "length"}):
            return None
        config = self._engine.vllm_config
        request = RequestInfo(params.max_tokens or config.model_config.max_model_len - len(prompt))
        asked = ReplyOptions(
            None, params.stop, params.stop_token_ids, params.ignore_eos, params.min_tokens
        )
        given, ended = options.get("reasoning_parser_kwargs"), options.get("reasoning_ended")
        chat = chat_format(config, self._has_markers, given, prompt, ended)
        return PlainReply(request_id, prompt, [], request, asked, chat)


def _collect(
    output: Any,
    params: Any,
    replies: dict[int, list[int]],
    observation: Observation,
    reply: PlainReply | None,
) -> None:
    for choice in output.outputs:
        if params.output_kind != RequestOutputKind.DELTA:
            replies[choice.index].clear()
        replies[choice.index] += choice.token_ids
        if reply and choice.finish_reason in ("stop", "length"):
            observation.on_reply(reply._replace(tokens=replies.pop(choice.index)))


def _spec_of(params: Any) -> RunSpec | None:
    """That of the request's run, if it has one."""
    if type(encoded := (params.extra_args or {}).get(SPEC_KEY)) is bytes:
        return msgspec.msgpack.decode(encoded, type=RunSpec)
    exchange = current_exchange.get()
    return exchange.spec if exchange else None


def _status_of(error: Exception) -> int:
    if isinstance(error, GracefulHTTPError):
        return int(error.http_status)
    return 400 if isinstance(error, VLLMClientError) else 500
