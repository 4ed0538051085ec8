"""The clients and the command against the real server."""

import asyncio
import json

import pytest
import requests

import pyaici
from pyaici import cli, rest
from tests.uploads import PYTHON

FORKS = """
import pyaici.server as aici

async def main():
    await aici.FixedTokens("A digit:")
    label = aici.Label()
    await aici.FixedTokens(" none")
    branch = await aici.fork(2)
    await aici.FixedTokens(" é ", following=label)
    await aici.gen_text(regex=f"[{branch}-4]", store_var=f"digit{branch}", max_tokens=1)
    print('JSON-OUT: {"branch": %d}' % branch)

aici.start(main())
"""
ASKS = """
import pyaici.server as aici

async def main():
    aici.set_result(await aici.ask(20))

aici.start(main())
"""


@pytest.fixture
def environment(server, monkeypatch):
    url = f"{server.url}#key={server.api_key}"
    monkeypatch.setenv("AICI_API_BASE", url)
    monkeypatch.setattr(rest, "base_url", url)


def read_as_aici_does(server, program):
    """Fails wherever AICI's own client would. It shares no code with ours."""
    body = {"controller": "gh:microsoft/aici/pyctrl", "controller_arg": program, "prompt": ""}
    headers = {"api-key": server.api_key}
    response = requests.post(f"{server.url}run", json=body, headers=headers, timeout=300)
    assert response.status_code == 200
    *lines, last = [line for line in response.content.splitlines() if line]
    assert last == b"data: [DONE]"
    assert all(line.startswith(b"data: {") for line in lines)
    events = [event for line in lines if "forks" in (event := json.loads(line[6:]))]
    assert isinstance(events[0]["usage"]["ff_tokens"], int)
    assert isinstance(events[-1]["usage"]["sampled_tokens"], int)
    forks = [fork for event in events for fork in event["forks"]]
    for fork in forks:
        assert [type(fork[key]) for key in ("index", "text", "logs")] == [int, str, str]
        for command in fork.get("storage", []):
            bytes.fromhex(command["WriteVar"]["value"])
        for line in fork["logs"].split("\n"):
            if line.startswith("JSON-OUT: "):
                json.loads(line[10:])
    return forks


def test_stream_suits_aicis_client(server):
    forks = read_as_aici_does(server, FORKS)
    assert not any(fork.get("error") for fork in forks)
    text = "".join(fork["text"] for fork in forks if fork["index"] == 1)
    assert text.startswith("A digit: none ↩  é ")
    assert "ZeroDivisionError" in read_as_aici_does(server, "1 / 0")[-1]["error"]


def test_rest(environment):
    result = rest.run_controller(controller="pyctrl-latest", controller_arg=FORKS)
    assert result["error"] is None
    assert result["json_out"] == [[{"branch": 0}], [{"branch": 1}]]
    assert result["storage"]["digit1"] in list("1234")


def test_folded_stream_equals_the_plain_result(server):
    plain = server.client.run("pyctrl", FORKS)
    folded = server.client.run("pyctrl", FORKS, on_ask=str)
    assert (folded.forks, folded.variables) == (plain.forks, plain.variables)


def test_ask(server):
    async def double(value):
        return 2 * value

    async def run():
        async with pyaici.AsyncClient(server.url, server.api_key) as client:
            return await client.run("pyctrl", ASKS, on_ask=double)

    assert asyncio.run(run()).result == 40
    assert server.client.run("pyctrl", ASKS, on_ask=lambda value: [value]).result == [20]


def test_errors(server):
    with pytest.raises(pyaici.ControllerFailed, match="ZeroDivisionError"):
        server.client.run("pyctrl", "1 / 0")
    with pytest.raises(pyaici.APIError, match="no-such-tag"):
        server.client.run("no-such-tag")
    with pytest.raises(pyaici.APIError) as caught:
        pyaici.Client(server.url, "wrong").tags()
    assert caught.value.status == 401


def test_folder_is_published_and_called_by_name(server, environment, tmp_path, capsys):
    (tmp_path / "main.py").write_text("import echo")
    (tmp_path / "echo.py").write_bytes(PYTHON)
    assert cli.main(["upload", str(tmp_path), "--release", "client-echo"]) == 0
    assert cli.main(["run", "--ctrl", "client-echo-latest", "--arg", "it"]) == 0
    assert "[Response] got it\n" in capsys.readouterr().out
    assert "client-echo" in [tag["tag"] for tag in rest.list_tags()]
    reply = server.openai.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": "Hi"}],
        extra_body={"vllm_xargs": {"controller": "client-echo", "controller_arg": "that"}},
    )
    assert reply.choices[0].message.content == "got that"


def test_result_of_an_openai_choice(server):
    program = ASKS.replace("await aici.ask(20)", "{'n': 1}")
    reply = server.openai.completions.create(
        model=server.model,
        prompt="Hi",
        extra_body={"vllm_xargs": {"controller": "pyctrl", "controller_arg": program}},
    )
    assert pyaici.result_of(reply.choices[0]) == {"n": 1}


def test_infer(environment, capsys):
    assert cli.main(["infer", "Once upon a", "-t", "2", "--json"]) == 0
    (fork,) = json.loads(capsys.readouterr().out)["forks"]
    assert fork["text"] and fork["finish_reason"] == "length"
