"""`aici serve` on a tiny model, whose words are noise."""

import contextlib
import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import pyaici
from tests.engine.serving import eventually, main_of, stream
from tests.llama.serving import aici, finish, serve

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
NO_THE = {"name": "ban-phrases", "arg": {"phrases": ["the"]}}
ONLY_THE = {"272": 100}  # the token " the"
SLOW = main_of("import time\nwhile True:\n    time.sleep(0.2)\n    await aici.NextToken()")


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "presets.json").write_text(json.dumps({"no-the": [NO_THE]}))
    flags = "--ctx-size", 512, "--aici-presets", folder / "presets.json"
    with serve(folder, models["llama"], *flags) as server:
        yield server


def under(source):
    return {"vllm_xargs": {"controller": "pyctrl", "controller_arg": source}}


def chat(server, model=None, **options):
    options = {"messages": CAPITAL, "temperature": 0, "max_tokens": 12, **options}
    return server.openai.chat.completions.create(model=model or server.model, **options)


def complete(server, prompt="1, 2,", **options):
    options = {"temperature": 0, "max_tokens": 9, **options}
    return server.openai.completions.create(model=server.model, prompt=prompt, **options)


def test_chat_whole_and_streamed(server):
    whole = chat(server)
    (fork,) = server.run("", "none", messages=CAPITAL, max_tokens=12)["forks"]
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        fork["text"],
        "length",
    )
    assert (whole.usage.completion_tokens, whole.usage.total_tokens) == (12, len(fork["token_ids"]))
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    texts = [chunk.choices[0].delta.content for chunk in chunks]
    assert "".join(texts) == fork["text"] and len(texts) > 7
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert last.usage == whole.usage


def test_usage_in_each_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True, "include_obfuscation": False}
    chunks = chat(server, stream=True, stream_options=options, logit_bias=ONLY_THE)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and set(counts) == set(range(13))


def test_stops(server):
    def ending(**options):
        chunks = [chunk.choices[0] for chunk in complete(server, stream=True, **options)]
        return "".join(c.text for c in chunks), chunks[-1].finish_reason, chunks[-1].stop_reason

    # It begins inside one token and ends inside another.
    assert ending(logit_bias=ONLY_THE, stop=["e the x", "e the t"]) == (" th", "stop", "e the t")
    assert ending(logit_bias=ONLY_THE, stop="the x", max_tokens=2) == (" the the", "length", None)
    assert ending(logit_bias=ONLY_THE, extra_body={"stop_token_ids": [272]}) == ("", "stop", 272)
    assert ending(logit_bias={"2": 100}) == ("", "stop", None)
    assert ending(logit_bias={"2": 100}, extra_body={"ignore_eos": True})[1] == "length"
    forced = under(main_of("await aici.FixedTokens('é日. b')"))
    # A stop counts only where the model wrote it.
    assert ending(stop=".", max_tokens=20, extra_body=forced) == ("é日. b", "stop", None)
    both = under(main_of("await aici.FixedTokens('é the日')\nawait aici.rest()"))
    options = {"logit_bias": ONLY_THE, "max_tokens": 20, "extra_body": both}
    assert ending(stop="the", **options) == ("é the日 ", "stop", "the")


def test_several_prompts_and_seeded_choices(server):
    def texts():
        reply = complete(server, ["I like", "We saw"], n=2, temperature=1.0, seed=7, max_tokens=4)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        return [choice.text for choice in reply.choices]

    assert len(set(first := texts())) == 4 and texts() == first


def test_penalties_reach_the_sampler(server):
    def count(**options):
        return (
            complete(server, logit_bias=ONLY_THE, max_tokens=70, **options)
            .choices[0]
            .text.count(" the")
        )

    assert count() == 70 and 40 < count(frequency_penalty=2) < 70
    assert 1 <= count(extra_body={"repetition_penalty": 100}) < 20


def test_a_stack_around_a_response_format(server):
    schema = {"name": "city", "schema": {"enum": ["Paris", "Lyon"]}}
    options = {"response_format": {"type": "json_schema", "json_schema": schema}, "max_tokens": 40}
    first = json.loads(chat(server, **options).choices[0].message.content)
    stack = json.dumps([{"name": "ban-phrases", "arg": {"phrases": [first]}}])
    choice = chat(server, **options, extra_body={"vllm_xargs": {"controllers": stack}}).choices[0]
    assert {first, json.loads(choice.message.content)} == {"Paris", "Lyon"}
    assert len(choice.aici["results"]) == 1


def test_a_json_object_keeps_to_its_schema(server):
    asked = {"type": "json_object", "schema": {"const": {"a": 1}}, "strict": True}
    reply = chat(server, response_format={**asked, "json_schema": None}, max_tokens=200)
    assert json.loads(reply.choices[0].message.content) == {"a": 1}


def test_a_controllers_result_reaches_the_client(server):
    (choice,) = chat(server, extra_body=under(main_of("print('hi')\naici.set_result([7])"))).choices
    assert pyaici.result_of(choice) == choice.aici["result"] == [7]
    assert choice.stop_reason is None and "hi" in choice.aici["logs"]


def test_a_preset_is_a_model(server):
    assert [model.id for model in server.openai.models.list()] == [server.model, "no-the"]
    reply = chat(server, "no-the", logit_bias=ONLY_THE)
    text = reply.choices[0].message.content
    assert reply.model == "no-the" and text and "the" not in text


def test_compare_sends_a_logged_requests_options(server, tmp_path, monkeypatch):
    row = {"prompt": "1, 2,", "max_tokens": 3, "logit_bias": ONLY_THE}
    (tmp_path / "log.jsonl").write_text(json.dumps(row))
    monkeypatch.setenv("AICI_API_KEY", server.api_key)
    done = finish(
        aici("compare", "no-the", tmp_path / "log.jsonl", "--url", f"{server.root}/v1/", "--json")
    )
    assert '" the the the"' in done.stdout, done.stderr


def test_a_controllers_error_ends_its_request_alone(server):
    failing = {"vllm_xargs": {"controller": "pyctrl", "controller_arg": main_of("1 / 0")}}
    with pytest.raises(openai.BadRequestError, match="ZeroDivisionError"):
        chat(server, extra_body=failing)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(chat(server, extra_body=failing, stream=True))


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"prompt": "a " * 3000}, 400, r"context of 512 \(--ctx-size\)"),
        ({"prompt": "a" * 10_000_000}, 400, r"context of 512 \(--ctx-size\)"),
        ({"prompt": " " * 3000 + "a " * 500}, 400, r"context of 512 \(--ctx-size\)"),
        ({"max_tokens": 512}, 400, "max_tokens of 512"),
        ({"prompt": [1, 600]}, 400, "600 is not in the model's vocabulary"),
        ({"stop_token_ids": [600]}, 400, "stop_token_ids: token id 600 is not in"),
        ({"prompt": {}}, 400, "prompt must be"),
        ({"model": "other"}, 404, "'other' does not exist"),
        ({"logit_bias": {"x": 1}}, 400, "not a token id"),
        ({"temperature": 3}, 400, "temperature"),
        ({"stream_options": {"include_usge": True}}, 400, "include_usge"),
        ({"stream_options": {"include_obfuscation": True}}, 400, "include_obfuscation"),
        ({"response_format": {"type": "json_object", "shema": {}}}, 400, "does not take 'shema'"),
        ({"response_format": {"type": "json_object", "schema": "{}"}}, 400, "must be an object"),
        ({"response_format": {"type": "text", "schema": {}}}, 400, "text does not take 'schema'"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {}, "required": []},
                }
            },
            400,
            "json_schema does not take 'required'",
        ),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, 400, "cannot set"),
        (
            {"response_format": {"type": "json_object", "schema": {"type": 1}}},
            400,
            "^response_format: bad JSON Schema",
        ),
        ({"prompt": []}, 400, "prompt is an empty list"),
        ({"best_of": 2}, 400, "does not support 'best_of'"),
        ({"controller": "json"}, 400, "inside vllm_xargs"),
        ({"vllm_xargs": {"controller": "nope"}}, 400, "unknown controller"),
        ({"n": 100, "prompt": ["a", "b"]}, 400, "128 choices"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_requests(server, fields, status, message):
    response = server.http.post("/v1/completions", json={"prompt": "a", **fields})
    assert response.status_code == status
    assert re.search(message, response.json()["error"]["message"])


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/run"])
@pytest.mark.parametrize("half", [r"\ud800", r"\uDC00"])
def test_a_lone_surrogate_is_named(server, path, half):
    body = rf'{{"prompt": "\ud83d\ude00 \\ud801", "stop": "{half}"}}'
    response = server.http.post(path, content=body, headers={"content-type": "application/json"})
    assert response.status_code == 400
    assert f"{half} is a lone surrogate" in response.text


def test_fields_that_ask_for_nothing_and_the_developer_role(server):
    def ids(role, **fields):
        messages = [{"role": role, "content": "Be brief."}, *CAPITAL]
        reply = chat(server, messages=messages, extra_body={"return_token_ids": True, **fields})
        return reply.prompt_token_ids, reply.choices[0].token_ids

    no_ops = {"min_tokens": 0, "top_logprobs": 0, "logprobs": False, "tools": [], "bad_words": []}
    no_ops |= {"tool_choice": "auto", "skip_special_tokens": True, "length_penalty": 1, "stop": ""}
    prompt, reply = ids("system")
    assert ids("developer", **no_ops) == (prompt, reply) and len(reply) == 12
    messages = [{"role": "system", "content": "Be brief."}, *CAPITAL]
    first, *rest = chat(
        server, messages=messages, stream=True, extra_body={"return_token_ids": True}
    )
    assert first.prompt_token_ids == prompt
    assert [token for chunk in rest for token in chunk.choices[0].token_ids] == reply
    with pytest.raises(openai.BadRequestError, match="min_tokens"):
        ids("system", min_tokens=1)


def test_the_client_refuses_what_json_cannot_carry(server, tmp_path):
    with pyaici.Client(str(server.http.base_url), timeout=30) as client:
        with pytest.raises(ValueError, match="temperature must be a finite number, not nan"):
            client.run("none", temperature=float("nan"), max_tokens=1)
        for arguments in [tmp_path], ["pyctrl", tmp_path]:
            with pytest.raises(TypeError, match="a run takes no path"):
                client.run(*arguments)


def test_the_responses_api_points_to_chat(server):
    with pytest.raises(openai.NotFoundError, match="no /v1/responses; use /v1/chat/completions"):
        server.openai.responses.create(model=server.model, input="Hi")


def test_images_are_refused(server):
    content = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(openai.BadRequestError, match="must be text"):
        chat(server, messages=[{"role": "user", "content": content}])


def test_the_key_guards_all_but_the_public_pages(server):
    with httpx.Client(base_url=server.root, timeout=60) as stranger:
        for path in "/health", "/metrics", "/aici":
            assert stranger.get(path).status_code == 200
        for path in "/v1/models", "/v1/controllers/tags", "/v1/controllers/info":
            assert stranger.get(path).status_code == 401
        for path in "run", "completions", "chat/completions", "controllers", "run/x/answers":
            assert stranger.post(f"/v1/{path}", json={}).status_code == 401


def test_ask_modules_and_metrics(server, tmp_path):
    (tmp_path / "asks.py").write_text(main_of("aici.set_result(await aici.ask('n?') + 1)"))
    module = server.client.upload(tmp_path / "asks.py").module_id
    server.client.tag(module, "asks")
    before = server.metric("vllm:aici_runs_total", finished_reason="aici-stop")
    with stream(server, "", controller="asks") as events:
        ask = next(event for event in events if event["object"] == "ask")
        assert server.metric("vllm:aici_waiting_runs") == 1
        answer = {"ask_id": ask["ask_id"], "value": 41}
        assert server.http.post(f"/v1/run/{ask['run_id']}/answers", json=answer).is_success
        assert list(events)[-1]["result"] == 42
    assert server.metric("vllm:aici_runs_total", finished_reason="aici-stop") == before + 1
    assert "seccomp" in " ".join(server.http.get("/v1/controllers/info").json()["sandbox"])


@pytest.mark.parametrize("streamed", [True, False])
def test_a_client_that_leaves_ends_its_run(server, streamed):
    body = {"prompt": "a", "max_tokens": 500, "stream": streamed, **under(SLOW)}
    before = server.metric("vllm:aici_runs_total", finished_reason="abort")
    address = server.http.base_url.host, server.http.base_url.port
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"api-key": server.api_key})
        eventually(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    eventually(lambda: server.metric("vllm:aici_runs_total", finished_reason="abort") > before)
    eventually(server.is_idle)


def test_overload_other_sites_and_shutdown(models, tmp_path):
    flags = "--aici-max-sequences", 1, "--ctx-size", 64
    with serve(tmp_path, models["llama"], *flags, api_key="") as server:
        for headers in {"Origin": "http://other.invalid"}, {"Host": "other.invalid"}:
            assert server.http.post("/v1/run", headers=headers, json={}).status_code == 403
        assert server.http.get("/v1/models", headers={"Origin": server.root}).is_success

        with stream(server, SLOW) as running, stream(server, SLOW) as queued:
            body = {"prompt": "a", "max_tokens": 1}
            assert server.http.post("/v1/completions", json=body).status_code == 429
            server.process.terminate()
            with ThreadPoolExecutor() as pool:
                ends = [events[-1]["forks"][0] for events in pool.map(list, [running, queued])]
        assert [end["error"] for end in ends] == ["the server is shutting down"] * 2
        server.process.wait(30)
