"""Presets, keys, the dashboard and tracing, on two engines behind two API processes."""

import http.server
import string
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.engine import tiny
from tests.engine.serving import API_KEY, SHARED_CORES, TIMEOUT_S, eventually, serve

pytest.register_assert_rewrite("tests.preset_checks")

from tests.preset_checks import *  # noqa: E402, F403
from tests.preset_checks import (  # noqa: E402
    LATE,
    OTHER_KEY,
    QUESTION,
    Operator,
    ban,
    events_of,
    flags,
    program,
)

TEMPLATE = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{{ messages[0].content }}"


@pytest.fixture(scope="module")
def collector():
    """An OpenTelemetry collector's address, and the spans that it has received."""
    spans = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces", spans
        server.shutdown()


@pytest.fixture(scope="module")
def operator(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("presets")
    with serve(
        folder,
        *(*tiny.SERVER_FLAGS, "--chat-template", TEMPLATE, *flags(folder)),
        *("--data-parallel-size", "2", "--api-server-count", "2"),
        *("--distributed-executor-backend", "mp", "--aici-spare-sandboxes", "4"),
        *("--api-key", API_KEY, OTHER_KEY, "--otlp-traces-endpoint", collector[0]),
        model=tiny.build_model("llama", tmp_path_factory.mktemp("model")),
        env={**SHARED_CORES, "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
    ) as server:
        # Only one of the processes may be up yet.
        log = folder / "server.log"
        eventually(lambda: log.read_text().count("Application startup complete") == 2, TIMEOUT_S)
        # Left alone, this model writes bytes that are no text.
        letters = server.http.post("/tokenize", json={"prompt": string.ascii_lowercase}).json()
        bias = dict.fromkeys(letters["tokens"], 30)
        yield Operator(server, folder, eos=0, processes=2, fields={"logit_bias": bias})


def test_a_preset_s_failure_is_the_server_s_on_every_endpoint(operator):
    operator.write({"late": [program(LATE)]})
    for route, fields in {
        "completions": {"prompt": "a"},
        "responses": {"input": "a"},
        "messages": {},
    }.items():
        assert operator.post(route, model="late", **fields).status_code == 500
        events = events_of(operator.post(route, model="late", stream=True, **fields))
        error = next(event["error"] for event in events if event.get("error"))
        kinds = {error.get("code"), error.get("type")}
        assert kinds & {500, "server_error", "api_error", "internal_error"}, error


def test_an_empty_preset_leaves_to_vllm_what_no_run_can_do(operator):
    operator.write({"banned": [ban("zqxj")]})
    fields = {"structured_outputs": {"choice": ["yes"]}, "logprobs": True, "logprob_token_ids": [5]}
    assert operator.text(**fields) == "yes"
    for own in {"model": "banned"}, {"prediction": {"type": "content", "content": "yes"}}:
        refused = operator.post(**fields, **own)
        assert refused.status_code == 400 and "logprob_token_ids" in refused.text


@pytest.mark.parametrize("model", ["guarded", "banned"])
def test_json_object_that_is_false_is_refused(operator, model):
    operator.write({"banned": [ban("zqxj")]})
    refused = operator.post(model=model, structured_outputs={"json_object": False})
    assert refused.status_code == 400 and "json_object must be" in refused.text


def test_run_renders_tools(operator):
    tools = [{"type": "function", "function": {"name": "wave"}}]
    run = operator.server.client.run("none", tools=tools, max_tokens=1, **QUESTION)
    chat = operator.post(tools=tools, tool_choice="none", return_token_ids=True).json()
    bare = operator.post(return_token_ids=True).json()
    assert run.forks[0].token_ids[:-1] == chat["prompt_token_ids"] != bare["prompt_token_ids"]


def test_an_endpoint_that_takes_no_prediction_says_so(operator):
    prediction = {"type": "content", "content": "a"}
    for route in "responses", "messages":
        refused = operator.post(route, input="a", prediction=prediction)
        assert refused.status_code == 400 and "take a prediction" in refused.text


@pytest.mark.parametrize("route", ["chat/completions", "run"])
def test_a_run_is_a_span_of_its_request(operator, collector, route):
    operator.write({"traced": [ban("zqxj")]})
    trace_id = route.encode().ljust(16, b"-")
    headers = {"traceparent": f"00-{trace_id.hex()}-{'1' * 16}-01"}
    body = {"model": "traced", "max_tokens": 2, "stream": False, **QUESTION}
    operator.server.http.post(f"/v1/{route}", json=body, headers=headers).raise_for_status()

    def spans():
        return {span.name: span for span in collector[1] if span.trace_id == trace_id}

    eventually(lambda: spans().keys() >= {"llm_request", "aici_run"})
    run = spans()["aici_run"]
    assert run.parent_span_id == spans()["llm_request"].span_id
    assert {a.key: a.value.string_value for a in run.attributes}["aici.preset"] == "traced"
