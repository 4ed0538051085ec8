"""A controller's errors and a full queue, as each of vLLM's endpoints reports them."""

import contextlib
import json

import openai
import pytest

from tests.engine.serving import eventually, main_of, stream

MESSAGES = [{"role": "user", "content": "Name a fruit."}]
ENDPOINTS = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Say:"},
    "/v1/responses": {"input": "Name a fruit."},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 20},
    "/invocations": {"messages": MESSAGES},
}
RAISES = main_of("await aici.FixedTokens('a')\nawait aici.NextToken()\n{}['/tmp/a/b.txt']")
TRACEBACK = "File \"controller.py\", line 6, in main\n    {}['/tmp/a/b.txt']"

everywhere = pytest.mark.parametrize("path", ENDPOINTS)
both_ways = pytest.mark.parametrize("streamed", [False, True])


def post(server, path, controller, arg, **fields):
    xargs = {"controller": controller, "controller_arg": arg}
    body = {"model": server.model, **ENDPOINTS.get(path, {}), "vllm_xargs": xargs, **fields}
    return server.http.post(path, json=body)


def events_of(response):
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    return [json.loads(line) for line in lines if line.startswith("{")]


def error_of(response):
    (error,) = [event["error"] for event in events_of(response) if event.get("error")]
    return error["message"]


@everywhere
@both_ways
def test_a_traceback_has_its_file_line_and_source(server, path, streamed):
    response = post(server, path, "pyctrl", RAISES, stream=streamed)
    assert response.status_code == (200 if streamed else 400)
    assert TRACEBACK in error_of(response)
    assert error_of(response).endswith("KeyError: '/tmp/a/b.txt'")


@everywhere
@both_ways
@pytest.mark.parametrize(
    ("controller", "arg", "cause"),
    [
        ("classify", '{"labels": 3}', "$.labels"),
        ("ban-phrases", '{"regexes": ["(a"]}', "(a"),
        ("no-such-tag", "", "no-such-tag"),
    ],
)
def test_a_bad_argument_is_one_line(server, path, streamed, controller, arg, cause):
    message = error_of(post(server, path, controller, arg, stream=streamed))
    assert cause in message and "\n" not in message


def test_a_batch_of_chats_reports_the_traceback(server):
    path = "/v1/chat/completions/batch"
    assert TRACEBACK in error_of(post(server, path, "pyctrl", RAISES, messages=[MESSAGES] * 2))


def test_a_failed_stream_of_responses_ends_as_openai_s_do(server):
    *_, error, failed = events = events_of(
        post(server, "/v1/responses", "pyctrl", RAISES, stream=True)
    )
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["status"] == "failed" and TRACEBACK in error["message"]
    xargs = {"vllm_xargs": {"controller": "pyctrl", "controller_arg": RAISES}}
    with pytest.raises(openai.APIError, match="KeyError"):
        list(
            server.openai.responses.create(
                model=server.model, input="Hi", stream=True, extra_body=xargs
            )
        )


@both_ways
def test_a_response_in_the_background_is_stored_as_failed(server, streamed):
    fields = {"background": True, "store": True, "stream": streamed}
    first, *_ = events_of(post(server, "/v1/responses", "pyctrl", RAISES, **fields))
    path = f"/v1/responses/{first.get('response', first)['id']}"
    eventually(lambda: server.http.get(path).json()["status"] == "failed")
    assert TRACEBACK in server.http.get(path).json()["error"]["message"]


@both_ways
@pytest.mark.parametrize("background", [False, True])
def test_a_response_that_is_fetched_by_its_id_has_the_aici_field(server, streamed, background):
    program = main_of("await aici.FixedTokens('a')\naici.set_result(7)")
    fields = {"background": background, "store": True, "stream": streamed}
    first, *_ = events_of(post(server, "/v1/responses", "pyctrl", program, **fields))
    path = f"/v1/responses/{first.get('response', first)['id']}"
    eventually(lambda: server.http.get(path).json()["status"] == "completed")
    assert server.http.get(path).json()["aici"]["result"] == 7


@both_ways
def test_a_result_is_no_stop_sequence(server, streamed):
    def ending(**fields):
        program = main_of("await aici.gen_text(options=['a; b'])\naici.set_result({'ok': 1})")
        response = post(server, "/v1/messages", "pyctrl", program, stream=streamed, **fields)
        parts = (event.get("delta", event) for event in events_of(response))
        (last,) = [part for part in parts if part.get("stop_reason")]
        return last["stop_reason"], last.get("stop_sequence")

    assert ending() == ("end_turn", None)
    assert ending(stop_sequences=[";"]) == ("stop_sequence", ";")


@both_ways
def test_echo(server, streamed):
    fields = {"echo": True, "continue_final_message": True, "add_generation_prompt": False}
    fields |= {"messages": [*MESSAGES, {"role": "assistant", "content": "A ripe"}]}
    program = main_of("await aici.FixedTokens(' fig')")
    response = post(server, "/v1/chat/completions", "pyctrl", program, stream=streamed, **fields)
    choices = [event["choices"][0] for event in events_of(response)]
    parts = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    assert "".join(part.get("content") or "" for part in parts) == "A ripe fig"


@pytest.mark.parametrize("path", ["/v1/run", "/v1/completions"])
@pytest.mark.parametrize("truncation", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_a_greedy_request_s_truncation_holds_when_its_controller_turns_hot(
    server, path, truncation
):
    def text(temperature):
        body = f"aici.set_sampling(temperature={temperature})\nawait aici.gen_text(max_tokens=8)"
        fields = {"prompt": "Once upon a", "temperature": 0, "seed": 1, **truncation}
        if path == "/v1/run":
            return server.run(main_of(body), **fields)["forks"][0]["text"]
        return post(server, path, "pyctrl", main_of(body), **fields).json()["choices"][0]["text"]

    assert text(2) == text(0)


def limit(server, name):
    return server.http.get("/v1/controllers/info").json()["limits"][name]


@pytest.mark.parametrize("prompts", [1, 3])
def test_more_runs_than_could_ever_fit_is_no_429(server, prompts):
    most = 2 * limit(server, "max_sequences")
    fields = {"prompt": ["a"] * prompts, "n": most // prompts + 1, "temperature": 1}
    response = post(server, "/v1/completions", "pyctrl", main_of("pass"), **fields)
    assert response.status_code == 400
    assert f"at most {most}" in error_of(response) and "--aici-max-sequences" in error_of(response)
    eventually(server.is_idle)


def test_a_long_name_is_not_echoed(server):
    body = {"controller": "none", "controller_arg": "a", "model": "m" * 100_000}
    response = server.http.post("/v1/run", json=body)
    assert response.status_code == 404 and len(response.text) < 200


def test_the_gauges_count_runs_that_wait_for_their_client(server):
    with contextlib.ExitStack() as streams:
        for _ in range(10):
            events = streams.enter_context(stream(server, main_of("await aici.ask(0)")))
            next(event for event in events if event["object"] == "ask")
        eventually(lambda: server.metric("vllm:aici_waiting_runs") == 10)
        assert server.metric("vllm:aici_live_sequences") == 10
    eventually(lambda: server.is_idle() and not server.metric("vllm:aici_waiting_runs"))


def test_a_template_argument_that_a_run_would_ignore_is_refused(server):
    kwargs = {"add_generation_prompt": False}
    body = {"controllers": [{"name": "dry"}], "messages": MESSAGES, "chat_template_kwargs": kwargs}
    response = server.http.post("/v1/run", json=body)
    assert response.status_code == 400 and "add_generation_prompt" in response.text
