"""No route runs a controller for a client without the key."""

import json

import httpx
import pytest
from fastapi.testclient import TestClient

from tests.engine.serving import MODEL, TIMEOUT_S, eventually, main_of

# Its output is not in its source, which a refusal may quote.
PROGRAM = main_of("await aici.FixedTokens('it' + ' ran')")
CONTROLLER = {"controller": "pyctrl", "controller_arg": PROGRAM}
MESSAGES = [{"role": "user", "content": "hi"}]
BODIES = [
    CONTROLLER,
    {"prompt": "hi", "vllm_xargs": CONTROLLER},
    {"messages": MESSAGES, "vllm_xargs": CONTROLLER},
    {
        "prompt": "hi",
        "vllm_xargs": {"controllers": json.dumps([{"name": "pyctrl", "arg": PROGRAM}])},
    },
    {"input": "hi", "vllm_xargs": CONTROLLER},
    {"token_ids": [1], "sampling_params": {"extra_args": CONTROLLER, "max_tokens": 4}},
]


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.root, timeout=TIMEOUT_S) as client:
        yield client


def application(*flags):
    """From vLLM's own application, less its development mode, whose routes stop the engine."""
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.launchers.app import build_app
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(list(flags))
    return build_app(args, ("generate",))


def mounted_routes(store):
    app = application("--plugin", "aici", "--aici-store", str(store))
    return {(m, route.path) for route in app.routes for m in getattr(route, "methods", None) or ()}


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_a_server_with_the_plugin_switched_off_refuses_a_controller(route):
    body = {"stream": True, "vllm_xargs": CONTROLLER}
    response = TestClient(application()).post(f"/v1/{route}", json=body)
    assert response.status_code == 400 and "--plugin aici" in response.text


def test_so_does_an_offline_engine():
    from vllm import EngineArgs, SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.inputs import tokens_input
    from vllm.v1.engine.input_processor import InputProcessor

    processor = InputProcessor(EngineArgs(MODEL, enforce_eager=True).create_engine_config())

    def process(**extra_args):
        params = SamplingParams(extra_args=extra_args)
        return processor.process_inputs("id", tokens_input([1]), params, ("generate",))

    assert process(theirs=1).sampling_params.extra_args == {"theirs": 1}
    with pytest.raises(VLLMValidationError, match="--plugin aici"):
        process(**CONTROLLER)


def test_each_port_has_its_own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    apps = [application("--plugin", "aici", "--port", port) for port in ("8000", "8001")]
    stores = [app.state.args.additional_config["aici"]["store"] for app in apps]
    assert stores == [str(tmp_path / f"vllm-aici/servers/port-{port}") for port in (8000, 8001)]


def test_no_mounted_route_runs_a_controller_without_the_key(server, stranger, tmp_path):
    routes = mounted_routes(tmp_path)
    assert {("POST", "/invocations"), ("POST", "/v1/run"), ("POST", "/v1/messages")} <= routes
    eventually(server.is_idle)
    before = server.metric("vllm:aici_runs_total")
    for method, path in sorted(routes):
        for body in BODIES:
            for stream in False, True:
                fields = {"model": server.model, "max_tokens": 4, "stream": stream, **body}
                response = stranger.request(method, path, json=fields)
                assert " ran" not in response.text or method == "GET", (method, path, body)
    # The engine reports in order, so once this run is counted any earlier one is too.
    server.run(PROGRAM)
    eventually(lambda: server.metric("vllm:aici_runs_total") > before)
    assert server.metric("vllm:aici_runs_total") == before + 1


@pytest.mark.parametrize("controller", ["pyctrl", "classify", "no-such-tag"])
@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic test-key"])
@pytest.mark.parametrize("stream", [False, True])
def test_an_open_route_answers_401(stranger, controller, header, stream):
    body = {
        "prompt": "hi",
        "stream": stream,
        "vllm_xargs": {**CONTROLLER, "controller": controller},
    }
    response = stranger.post("/invocations", json=body, headers={"Authorization": header})
    assert response.status_code == 401
    assert "--api-key" in response.json()["error"]["message"]


def test_an_open_route_takes_the_key_and_plain_requests_as_before(server, stranger):
    for headers in {"Authorization": f"Bearer {server.api_key}"}, {"api-key": server.api_key}:
        response = stranger.post("/invocations", json=BODIES[1], headers=headers)
        assert response.json()["choices"][0]["text"] == "it ran"
    # On the same connection, which must not remember the key.
    assert stranger.post("/invocations", json=BODIES[1]).status_code == 401
    assert stranger.post("/invocations", json={"prompt": "hi", "max_tokens": 1}).is_success
