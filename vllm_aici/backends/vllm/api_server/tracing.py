"""Where vLLM's OpenTelemetry tracing is on, makes each run a span of its request."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from vllm.tracing import SpanAttributes, extract_trace_context

from vllm_aici.core.events import RunSpec
from vllm_aici.core.tally import OTHER

MAX_PARENTS = 4096


class RunSpans(SpanProcessor):
    """vLLM makes a request's span only as the request ends, so ours follows right after."""

    def __init__(self) -> None:
        self._parents: OrderedDict[Any, trace.SpanContext] = OrderedDict()  # by the request's id
        self._tracer = trace.get_tracer("vllm_aici")
        if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
            provider.add_span_processor(self)

    def on_end(self, span: ReadableSpan) -> None:
        if span.name == "llm_request" and span.attributes and span.context:
            self._parents[span.attributes.get(SpanAttributes.GEN_AI_REQUEST_ID)] = span.context
            if len(self._parents) > MAX_PARENTS:
                self._parents.popitem(last=False)

    def add(
        self,
        spec: RunSpec,
        request_id: str,
        headers: Mapping[str, str] | None,
        started_ns: int,
        status: int,
    ) -> None:
        if parent := self._parents.pop(request_id, None):
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
        else:  # vLLM makes no span for a request that fails
            context = extract_trace_context(headers)
        attributes: dict[str, Any] = {
            SpanAttributes.GEN_AI_REQUEST_ID: request_id,
            "aici.preset": spec.stack.preset,
            "aici.controllers": [label or OTHER for label in spec.labels],
            "aici.status": status,
        }
        span = self._tracer.start_span(
            "aici_run", context, attributes=attributes, start_time=started_ns
        )
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end()
