"""A carrier is the request that a client submitted. It is never scheduled; it reports its run.

So vLLM itself routes runs to engines, aborts them when a client goes away, and passes the reply
through its detokenizer, stop strings and parsers.
"""

import time
from array import array
from functools import partial
from typing import Any

import msgspec
import numpy as np
from vllm.outputs import RequestError
from vllm.v1.core.sched.utils import check_sequence_repetition
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, FinishReason
from vllm.v1.outputs import LogprobsLists, LogprobsTensors
from vllm.v1.request import Request

from vllm_aici.backends.vllm.compat import with_logprobs
from vllm_aici.backends.vllm.engine.segments import media_end
from vllm_aici.core.context import Context
from vllm_aici.core.events import RunSpec, Spliced
from vllm_aici.core.outlet import Outlet
from vllm_aici.core.run import Run
from vllm_aici.core.sampling import overridden
from vllm_aici.errors import ControllerError, Refusal
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.protocol import RequestInfo, Sampling, Step

# In `extra_args`, an encoded `RunSpec`. JSON has no bytes, so an HTTP client cannot forge one.
SPEC_KEY = "aici"
# Also there, an encoded `Sampling` with the request's own top-p, top-k and min-p.
TRUNCATION_KEY = "aici_truncation"
# In an output's `kv_transfer_params`, from where `frontend` takes them out again.
REPORT_KEY = "aici_report"
OUTCOME_KEY = "aici_outcome"  # in `extra_args` too, where it says who waits for it
EXEMPT_KEY = "aici_exempt"  # how many of the reply's first tokens no stop string may end in
METRICS_KEY = "aici_metrics"
# The code of a `RequestError` of ours is this, then the HTTP status.
ERROR_CODE = "aici-"


def is_carrier(request: Request) -> bool:
    extra = (request.sampling_params and request.sampling_params.extra_args) or {}
    return type(extra.get(SPEC_KEY)) is bytes or _unresolved(extra)


def _unresolved(extra: dict[str, Any]) -> bool:
    return "controller" in extra or "controllers" in extra


class Carrier:
    def __init__(self, request: Request, run: Run, refusal: Refusal | None = None) -> None:
        self.request = request
        self.run = run
        self.refusal = refusal
        self.num_cached_tokens: int | None = None  # of the prompt, once a segment is scheduled
        params = request.sampling_params
        # The prompt's first token has no log probability.
        self.awaits_prompt_logprobs = (
            params.prompt_logprobs is not None
            and request.num_prompt_tokens > 1 + (params.prompt_logprob_start or 0)
        )
        self._prompt_logprobs: LogprobsTensors | None = None  # until the first output takes them
        loops = params.repetition_detection
        self._outlet = Outlet(run, loops and partial(check_sequence_repetition, params=loops))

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
        prompt = array("i", b"" if spec.empty_prompt else request._all_token_ids.tobytes())
        info = RequestInfo(
            request.max_tokens,
            params.temperature,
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

    def on_prompt_logprobs(self, logprobs: LogprobsTensors) -> None:
        self.awaits_prompt_logprobs, self._prompt_logprobs = False, logprobs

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
        if self.awaits_prompt_logprobs and not self.run.error:
            return []
        exempt = self._outlet.exempt
        try:
            tokens, steps, ending = self._outlet.take()
        except ControllerError as error:
            return [self._error(str(error), self.run.status)]
        if not (tokens or ending):
            return []
        params = self.request.sampling_params
        if ending is None:
            outputs = [self._output(tokens)]
        else:
            # vLLM names every stop but the tokenizer's own EOS.
            is_named = isinstance(ending.stop, str) or (
                ending.stop != params.eos_token_id and ending.stop in params.stop_token_ids
            )
            why = FinishReason[ending.reason.upper()], ending.stop if is_named else None
            if ending.reason == "repetition":
                why = FinishReason.REPETITION, "repetition_detected"
            # The detokenizer takes the last token of a stopped output for one that has no text.
            if tokens and ending.reason == "stop" and not isinstance(ending.stop, int):
                outputs = [self._output(tokens), self._output([], *why)]
            else:
                outputs = [self._output(tokens, *why)]
        if steps:
            rows = _as_rows(steps, self.run.spec.stack.options.logprobs or 0)
            outputs[0] = with_logprobs(outputs[0], rows)
        first, ours = outputs[0], dict[str, Any]()
        first.new_prompt_logprobs_tensors, self._prompt_logprobs = self._prompt_logprobs, None
        if self._outlet.exempt > exempt:
            ours[EXEMPT_KEY] = self._outlet.exempt
        if ending:
            ours[OUTCOME_KEY] = params.extra_args.get(OUTCOME_KEY, ""), _encode(ending.outcome)
        first.kv_transfer_params = ours or None
        return outputs

    def _error(self, message: str, status: int) -> EngineCoreOutput:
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
    """A token's rank is known only among the top `k`. Past those it is given as `k + 1`.

    A step that lists no others repeats its own token, which vLLM then lists once.
    """
    owns = [(step.token, step.logprob) for step in steps]
    rows = [[own, *(step.top[:k] or [own] * k)] for own, step in zip(owns, steps, strict=True)]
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
