"""Follows the requests that have a controller or a preset, from `generate` to their last output."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_aici.api.exchange import current_exchange
from vllm_aici.api.rollout import Rollout
from vllm_aici.api.shadow import PlainReply
from vllm_aici.backends.vllm.api_server.chat_format import chat_format
from vllm_aici.backends.vllm.api_server.conversation import detach
from vllm_aici.backends.vllm.api_server.errors import to_exception
from vllm_aici.backends.vllm.api_server.options import format_of
from vllm_aici.backends.vllm.engine.carriers import SPEC_KEY
from vllm_aici.core.events import RunSpec
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Conversation, ReplyOptions, RequestInfo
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
        replies = None
        if observation.in_shadow:
            config = self._engine.vllm_config
            # Only vLLM may judge a plain request, even one whose format we cannot read.
            with contextlib.suppress(Refusal, ValueError, RecursionError):
                replies = _Replies(config, self._has_markers, params, request_id, options)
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
                    for reply in replies.ended_by(output) if replies else ():
                        observation.on_reply(reply)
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


class _Replies:
    """Gathers the replies of a plain request, for a preset in shadow."""

    def __init__(
        self, config: Any, has_markers: bool, params: Any, request_id: str, options: dict[str, Any]
    ) -> None:
        """Make it before the request starts, since vLLM then rewrites parts of `params`."""
        given, ended = options.get("reasoning_parser_kwargs"), options.get("reasoning_ended")
        self._chat_format = lambda prompt: chat_format(config, has_markers, given, prompt, ended)
        self._is_delta = params.output_kind == RequestOutputKind.DELTA
        self._tokens: dict[int, list[int]] = defaultdict(list)  # by choice
        reply_format = params.structured_outputs and format_of(params.structured_outputs, config)
        self._reply = PlainReply(
            request_id,
            [],
            [],
            RequestInfo(params.max_tokens or config.model_config.max_model_len),
            ReplyOptions(
                reply_format,
                params.stop,
                params.stop_token_ids,
                params.ignore_eos,
                params.min_tokens,
            ),
            conversation=detach(dict(params.extra_args or {})) or Conversation(),
        )

    def ended_by(self, output: Any) -> Iterator[PlainReply]:
        if output.prompt_token_ids and not self._reply.prompt:
            self._reply = self._reply._replace(prompt=list(output.prompt_token_ids))
        for choice in output.outputs:
            if not self._is_delta:
                self._tokens[choice.index].clear()
            self._tokens[choice.index] += choice.token_ids
            if choice.finish_reason in ("stop", "length") and (prompt := self._reply.prompt):
                tokens = self._tokens.pop(choice.index)
                yield self._reply._replace(tokens=tokens, chat=self._chat_format(prompt))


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
