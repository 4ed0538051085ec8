"""A carrier is the request that a client submitted. It is never scheduled; it reports its run.

So vLLM itself routes runs to engines, aborts them when a client goes away, and passes the reply
through its detokenizer, stop strings and parsers.
"""

import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, FinishReason
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request

from vllm_aici.backends.vllm.engine.segments import media_end
from vllm_aici.core.context import Context
from vllm_aici.core.events import RunSpec, Spliced
from vllm_aici.core.run import Run
from vllm_aici.core.sampling import MIN_TEMPERATURE, overridden
from vllm_aici.errors import Refusal
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.protocol import RequestInfo, Sampling, Step

# In `extra_args`, an encoded `RunSpec`. JSON has no bytes, so an HTTP client cannot forge one.
SPEC_KEY = "aici"
# Also there, an encoded `Sampling` with the request's own top-p, top-k and min-p.
TRUNCATION_KEY = "aici_truncation"
# How a `stop_reason` that holds a controller's result begins.
RESULT_PREFIX = '{"result": '
# In an output's `kv_transfer_params`, from where `frontend` takes them out again.
REPORT_KEY = "aici_report"
OUTCOME_KEY = "aici_outcome"  # in `extra_args` too, where it says who waits for it
METRICS_KEY = "aici_metrics"
# The code of a `RequestError` of ours is this, then the HTTP status.
ERROR_CODE = "aici-"


def is_carrier(request: Request) -> bool:
    extra = (request.sampling_params and request.sampling_params.extra_args) or {}
    return type(extra.get(SPEC_KEY)) is bytes or _unresolved(extra)


def _unresolved(extra: dict[str, Any]) -> bool:
    return "controller" in extra or "controllers" in extra


@dataclass(eq=False)
class Carrier:
    request: Request
    run: Run
    refusal: Refusal | None = None
    num_cached_tokens: int | None = None  # of the prompt, once a segment is scheduled
    _tail: list[int] = field(default_factory=list)  # of the reply

    @classmethod
    def of(cls, request: Request, context: Context) -> "Carrier":
        params = request.sampling_params
        if _unresolved(params.extra_args):
            # Only vLLM's Python front end resolves the name. Never run without the controller.
            spec, refusal = RunSpec(None), Refusal("this front end cannot run controllers")
        else:
            spec, refusal = msgspec.msgpack.decode(params.extra_args[SPEC_KEY], type=RunSpec), None
        if request.mm_features:
            spec = msgspec.structs.replace(spec, media_end=media_end(request))
        prompt = [] if spec.empty_prompt else list(request.prompt_token_ids)
        # On its own endpoints vLLM has raised any lower temperature to this one by now.
        was_greedy = spec.reply and params.temperature <= MIN_TEMPERATURE
        info = RequestInfo(
            request.max_tokens,
            0.0 if was_greedy else params.temperature,
            params.top_p,
            params.top_k,
            params.min_p,
            params.seed,
            request.cache_salt,
        )
        if type(truncation := params.extra_args.get(TRUNCATION_KEY)) is bytes:
            info = overridden(info, msgspec.msgpack.decode(truncation, type=Sampling))
        request.record_event(EngineCoreEventType.QUEUED)
        return cls(request, Run(context, spec, prompt, info), refusal)

    def on_scheduled(self, num_cached_tokens: int) -> None:
        if self.num_cached_tokens is None:
            self.num_cached_tokens = min(num_cached_tokens, self.request.num_prompt_tokens)
            self.request.record_event(EngineCoreEventType.SCHEDULED)

    def take_outputs(self) -> list[EngineCoreOutput]:
        """Return what is new. If the last one is finished, so is the carrier."""
        if self.refusal:
            return [self._error(str(self.refusal), self.refusal.status)]
        return self._event_outputs() if self.run.spec.run_id else self._reply_outputs()

    def _event_outputs(self) -> list[EngineCoreOutput]:
        report = self.run.report()
        # Nobody reads these tokens; they keep vLLM's token counts and latencies true.
        spliced = (event for event in report.events if isinstance(event, Spliced))
        tokens = [token for event in spliced if not event.forced for token in event.tokens]
        cut = self.run.sequences[0].finish_reason == "length"
        reason = FinishReason.LENGTH if cut else FinishReason.STOP
        if self.run.error:
            reason = FinishReason.ERROR
        output = self._output(tokens, reason if report.done else None)
        output.kv_transfer_params = {REPORT_KEY: (self.run.spec.run_id, _encode(report))}
        return [output]

    def _reply_outputs(self) -> list[EngineCoreOutput]:
        run, params = self.run, self.request.sampling_params
        tokens = run.release()
        if run.error:
            return [self._error(run.error)]
        assert run.reply is not None
        steps, done = run.reply.steps, run.done and not run.reply.unscored
        if done and run.chosen is None:
            return [self._error("the controller cancelled every fork")]

        def output(start: int, stop: int, *ending: Any) -> EngineCoreOutput:
            made = self._output(tokens[start:stop], *ending)
            if listed := steps[start:stop]:
                made.new_logprobs = _as_rows(listed, run.spec.stack.options.logprobs or 0)
            return made

        count = len(tokens)
        if done and tokens and tokens[-1] in run.context.vocabulary.eos_ids:
            count -= 1
        for index, token in enumerate(tokens[:count]):
            if token in params.stop_token_ids:
                return [self._concluding(output(0, index + 1, FinishReason.STOP, token))]
        outputs = [output(0, count)] if count else []
        if done and run.chosen is not None:
            # `stop_reason` reaches even a caller that drops the fields that it does not know.
            json = run.outcome().result
            result = json and RESULT_PREFIX + json.decode(errors="replace") + "}"
            # An output of its own, because the detokenizer drops the last token of a stop.
            cut = run.chosen.finish_reason == "length"
            reason = FinishReason.LENGTH if cut else FinishReason.STOP
            outputs.append(output(count, len(tokens), reason, result or None))
        if done or (params.stop and self._holds_stop(tokens)):
            self._concluding(outputs[0])
        return outputs

    def _holds_stop(self, tokens: list[int]) -> bool:
        """Whether the detokenizer may end the request at these tokens, before the run has ended."""
        stops, vocabulary = self.request.sampling_params.stop, self.run.context.vocabulary
        # No stop has more tokens than bytes.
        self._tail = self._tail[-4 * max(map(len, stops)) :] + tokens
        texts = (
            vocabulary.spell(self._tail),
            vocabulary.detokenize(self._tail).decode(errors="ignore"),
        )
        return bool(tokens) and any(stop in text for stop in stops for text in texts)

    def _concluding(self, output: EngineCoreOutput) -> EngineCoreOutput:
        outcome = self.run.outcome()
        if not self.run.done:
            outcome.warnings.append("a stop ended the reply before its controller had finished")
        key = self.request.sampling_params.extra_args.get(OUTCOME_KEY, "")
        output.kv_transfer_params = {OUTCOME_KEY: (key, _encode(outcome))}
        return output

    def _error(self, message: str, status: int = 400) -> EngineCoreOutput:
        output = self._output([], FinishReason.ERROR, message)
        output.error = RequestError(f"{ERROR_CODE}{status}", message)
        return output

    def _output(
        self, tokens: list[int], reason: FinishReason | None = None, stop_reason: Any = None
    ) -> EngineCoreOutput:
        request = self.request
        output = EngineCoreOutput(
            request.request_id,
            tokens,
            finish_reason=reason,
            stop_reason=stop_reason,
            trace_headers=request.trace_headers,
        )
        # vLLM sees only outputs that have tokens or are the last, and times the first of them.
        if tokens or reason is not None:
            if stats := request.take_prefill_stats():
                self.on_scheduled(0)
                stats.set(request.num_prompt_tokens, self.num_cached_tokens, 0)
                output.prefill_stats = stats
            output.events = request.take_events()
        return output


def _as_rows(steps: list[Step], k: int) -> LogprobsLists:
    """A token's rank is known only among the top `k`. Past those it is given as `k + 1`."""
    rows = [[(step.token, step.logprob), *step.top[:k]] for step in steps]
    ids = np.array([[token for token, _ in row] for row in rows])
    logprobs = np.array([[logprob for _, logprob in row] for row in rows], np.float32)
    return LogprobsLists(ids, logprobs, 1 + (logprobs[:, 1:] > logprobs[:, :1]).sum(axis=1))


_encode = msgspec.msgpack.Encoder().encode


class MetricsFeed:
    """Sends the engine's counts to an API process, on an output that belongs to no request."""

    INTERVAL_S = 0.5

    def __init__(self, supervisor: Supervisor, engine_index: int) -> None:
        self._supervisor = supervisor
        self._engine_index = engine_index
        self._due = 0.0
        self._gauges: dict[str, int] = {}

    def take_output(self, force: bool) -> EngineCoreOutput | None:
        if not (force or time.monotonic() > self._due):
            return None
        self._due = time.monotonic() + self.INTERVAL_S
        counts, gauges = self._supervisor.context.counts, self._supervisor.gauges()
        if not counts and gauges == self._gauges:
            return None
        self._gauges = gauges
        values = self._engine_index, gauges, dict(counts)
        counts.clear()
        return EngineCoreOutput(METRICS_KEY, [], kv_transfer_params={METRICS_KEY: values})
