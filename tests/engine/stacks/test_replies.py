"""The `aici` field on each endpoint, and presets."""

import json

import pytest

import pyaici
from tests.engine import tiny
from tests.engine.serving import serve
from tests.engine.stacks.asking import (
    CITY_FORMAT,
    QUESTION,
    ban,
    chat,
    choice,
    events,
    post,
    program,
    refusal,
    streamed,
    text_of,
    xargs,
)
from tests.engine.stacks.conftest import PRESETS

TELLER = program("aici.warn('mind')\nprint('hi')\naici.set_result(len(await aici.rest()))")


def check(found, text):
    assert sorted(found.pop("logs").splitlines()) == ["hi", "warning: mind"]
    assert found == {
        "result": len(text),
        "results": [{"rewinds": 0}, len(text)],
        "warnings": ["mind"],
    }


def test_the_field_is_on_a_choice_or_its_last_chunk(server):
    whole = choice(server, ban("zebra"), TELLER)
    assert whole["stop_reason"] is None
    check(whole["aici"], whole["message"]["content"])
    *chunks, last = streamed(server, ban("zebra"), TELLER)
    assert not any("aici" in chunk for chunk in chunks)
    check(last["aici"], whole["message"]["content"])
    assert "aici" not in choice(server)


def test_each_choice_has_its_own_field(server):
    entry = program("aici.set_result([len(await aici.GetPrompt()), await aici.rest()])")
    prompts = [[504] * length for length in range(1, 12)]
    options = {"n": 2, "temperature": 1, "max_tokens": 1, "skip_special_tokens": True}
    choices = post(server, "completions", entry, prompt=prompts, **options).json()["choices"]
    assert [c["aici"]["result"][0] for c in choices] == [1 + c["index"] // 2 for c in choices]
    assert all(c["aici"]["result"][1].strip("�") in c["text"] for c in choices)


@pytest.mark.parametrize("stream", [False, True])
def test_the_field_is_on_a_response_and_a_message(server, stream):
    text = choice(server)["message"]["content"]
    body = {
        "model": server.model,
        "temperature": 0,
        "stream": stream,
        **xargs(ban("zebra"), TELLER),
    }
    response = server.http.post(
        "/v1/responses", json={"input": QUESTION, "max_output_tokens": 16, **body}
    )
    check((events(response)[-1]["response"] if stream else response.json())["aici"], text)
    message = server.http.post(
        "/v1/messages", json={"messages": QUESTION, "max_tokens": 16, **body}
    )
    check((events(message)[-2] if stream else message.json())["aici"], text)


def test_a_stop_string_keeps_the_result(server):
    reply = choice(server, TELLER, stop=" of")
    assert (reply["message"]["content"], reply["stop_reason"]) == ("The capital", " of")
    assert pyaici.result_of(reply) == len("The capital of")
    writer = program("aici.set_result(1)\nawait aici.gen_text(max_tokens=50)\naici.set_result(2)")
    last = streamed(server, writer, stop=" of", max_tokens=50)[-1]
    assert last["aici"]["result"] == 1 and "before its controller" in last["aici"]["warnings"][0]
    late = program("aici.set_result(await aici.gen_text(max_tokens=6))")
    for reply in choice(server, late, stop=" of"), streamed(server, late, stop=" of")[-1]:
        assert reply["stop_reason"] == " of"
        assert pyaici.result_of(reply) == "The capital of France is Paris"


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_in_a_controllers_own_text_does_not_count(server, stream):
    budget = {"name": "reasoning-budget", "arg": {"max_tokens": 2, "wrap_up": " END of it."}}
    lead = program("await aici.FixedTokens('As of now: ')\nawait aici.gen_text(regex='a of b')")
    for entry, stop, part in (budget, "END", " END of it.</think>\n\n"), (lead, " of", "now: a"):
        if stream:
            text = text_of(streamed(server, entry, stop=stop, max_tokens=20))
        else:
            text = choice(server, entry, stop=stop, max_tokens=20)["message"]["content"]
        assert part in text and text.endswith(part) == (entry is lead)


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1e39},
        {"repetition_penalty": 1e-46},
        {"seed": 2**63 - 1, "n": 2, "temperature": 1},
        {"allowed_token_ids": list(range(1025))},
        {"logit_bias": dict.fromkeys(range(1025), 1)},
        {"stop_token_ids": list(range(129)), "min_tokens": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_would_stop_the_engine_is_refused(server, fields):
    assert next(iter(fields)) in refusal(server, ban("zebra"), **fields)


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
@pytest.mark.parametrize("name", ["controller", "controllers"])
def test_a_misplaced_controller_is_refused(server, route, name):
    response = post(server, route, prompt="a", input="a", **{name: "ban-phrases"})
    assert response.status_code == 400
    assert f"{name} belongs inside vllm_xargs" in response.text


def test_a_pair_that_cannot_combine_is_refused_even_in_a_stream(server):
    stack = {"name": "classify", "arg": {"labels": ["a"]}}, ban("b")
    for stream in False, True:
        assert "classify never calls rest(), so ban-phrases" in refusal(
            server, *stack, stream=stream
        )


def test_run_takes_a_stack_and_the_options_of_a_reply(server):
    options = {"messages": QUESTION, "max_tokens": 30}
    result = server.client.run([ban("Paris"), TELLER], response_format=CITY_FORMAT, **options)
    assert json.loads(text := result.forks[0].text)["city"] and "Paris" not in text
    assert (result.results[1], result.warnings) == (len(text), ["mind"])
    assert server.client.run("none", stop=" is", **options).forks[0].text == "The capital of France"
    misspelt = {"controller": "none", "controller_arg": "", "stpo": "x"}
    assert "stpo" in server.http.post("/v1/run", json=misspelt).json()["message"]


def test_a_preset_is_a_model(server):
    assert [model.id for model in server.openai.models.list()] == [server.model, *PRESETS]
    assert "Paris" in choice(server)["message"]["content"]
    reply = chat(server, model="no-paris")
    assert reply["model"] == "no-paris"
    assert reply["choices"][0]["message"] == choice(server, ban("Paris"))["message"]
    inside = choice(server, ban("capital"), model="no-paris")
    assert len(inside["aici"]["results"]) == 2 and "capital" not in inside["message"]["content"]


def test_a_client_cannot_read_a_preset_or_get_round_it(server):
    preset = {"model": "no-paris"}
    assert "cannot run inside" in refusal(server, program("pass"), status=403, **preset)
    module = server.client.upload(program("pass")["arg"].encode(), "mine.py").module_id
    server.client.tag(module, "mine")
    for name in module, "mine":
        assert "cannot run inside" in refusal(server, {"name": name}, status=403, **preset)
    assert "beam search" in refusal(server, use_beam_search=True, **preset)
    assert "Paris" not in text_of(streamed(server, {"name": "none"}, **preset))
    for message in (
        refusal(server, {"name": "heal", "arg": {"prefill": "hidden-phrase"}}, **preset),
        refusal(server, structured_outputs={"choice": ["hidden-phrase"]}, **preset),
    ):
        assert "the preset no-paris" in message and "hidden" not in message
    run = post(server, "run", **preset)
    assert events(run)[0]["model"] == "no-paris"
    assert "The capital" in "".join(f["text"] for e in events(run)[1:] for f in e.get("forks", ()))
    assert "Paris" not in run.text and "↩" not in run.text
    assert "presets" not in server.client.info()["limits"]


def test_a_default_preset_covers_every_request(tmp_path):
    model = tiny.build_model("llama", tmp_path / "model")
    mark = program("aici.warn('marked')\nawait aici.FixedTokens(aici.get_arg())\nawait aici.rest()")
    presets = {"first": [{**mark, "input": "1:"}], "second": [{**mark, "input": "2:"}]}
    presets["broken"] = [program("await aici.fork(2)\nraise KeyError('hidden')")]
    (tmp_path / "presets.json").write_text("\ufeff" + json.dumps(presets), encoding="utf-8")
    flags = "--aici-presets", str(tmp_path / "presets.json"), "--aici-default-preset", "first"
    with serve(tmp_path, *tiny.SERVER_FLAGS, *flags, "--aici-tagged-only", model=model) as server:
        for name, start in (model, "1:"), ("second", "2:"):
            reply = post(server, "completions", prompt="a", model=name).json()
            assert reply["model"] == name and reply["choices"][0]["text"].startswith(start)
            assert reply["choices"][0]["aici"]["logs"] == ""
        assert server.run("a", "none", max_tokens=4)["forks"][0]["text"].startswith("1:")
        assert post(server, "completions", prompt="a", use_beam_search=True).status_code == 400
        response = post(server, "completions", ban("b"), program("pass"), prompt="a")
        assert response.status_code == 403 and "tagged" in response.text
        response = post(server, "completions", prompt="a", model="broken")
        assert "the preset broken failed" in response.text and "hidden" not in response.text
    log = (tmp_path / "server.log").read_text()
    assert log.count("KeyError: 'hidden'") == 1
    (warned,) = (line for line in log.splitlines() if "The preset first warns" in line)
    assert "WARNING" in warned  # in vLLM's own format
