"""Servers of other shapes, and how they end. Each test starts its own, with a tiny model."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

import pyaici
from tests.engine.serving import (
    SHARED_CORES,
    TIMEOUT_S,
    engine_flags,
    eventually,
    main_of,
    serve,
    stream,
)

ENDLESS = main_of("await aici.fork(3)\nawait aici.ask('anyone?')")
BUSY = main_of("import time\nwhile True:\n    await aici.Noop()\n    print(time.sleep(0.1))")
PARSERS = "--reasoning-parser=granite", "--tool-call-parser=hermes", "--enable-auto-tool-choice"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    from tests.engine import tiny

    return tiny.build_model("llama", tmp_path_factory.mktemp("model"))


def tiny_flags():
    from tests.engine import tiny

    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    return *tiny.SERVER_FLAGS, "--chat-template", template


@pytest.fixture(scope="module")
def tiny_server(tiny_model):
    def start(folder, *flags, env=None):
        return serve(folder, *tiny_flags(), *flags, model=tiny_model, env=env)

    return start


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def assert_all_end(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, processes)))


def wait_for_asks(events, count):
    for _ in range(count):
        next(event for event in events if event["object"] == "ask")


def assert_full(server, program):
    controller = {"controller": "pyctrl", "controller_arg": program}
    chat = {"messages": [{"role": "user", "content": "hi"}], "vllm_xargs": controller}
    bodies = {
        "/v1/run": controller,
        "/v1/completions": {"prompt": "hi", "vllm_xargs": controller},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "hi", "vllm_xargs": controller},
    }
    for path, body in bodies.items():
        for streamed in False, True:
            fields = {"model": server.model, "max_tokens": 9, "stream": streamed}
            refused = server.http.post(path, json=body | fields)
            assert "--aici-max-sequences" in refused.text
            if path == "/v1/responses" and streamed:  # vLLM has sent its first events by then
                assert "rate_limit_exceeded" in refused.text
            else:
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
                assert refused.json()


def test_data_parallel_engines_behind_two_api_processes(tiny_server, tmp_path):
    program = main_of("""await aici.fork(2)
await aici.FixedTokens(await aici.ask("what?"))
await aici.gen_text(regex="[a-z]{8}")""")
    flags = (
        "--data-parallel-size",
        "2",
        "--api-server-count",
        "2",
        "--distributed-executor-backend",
        "mp",
    )
    with tiny_server(tmp_path, *flags, env=SHARED_CORES) as server:

        def run(_):
            # A client of its own, so that runs and answers reach either API process.
            with pyaici.Client(server.url, api_key=server.api_key, timeout=TIMEOUT_S) as client:
                result = client.run("pyctrl", program, prompt="hi", on_ask=lambda _: "this")
            return [fork.text for fork in result.forks]

        with ThreadPoolExecutor(8) as threads:
            texts = list(threads.map(run, range(24)))
        assert all(pair == [texts[0][0]] * 2 for pair in texts)
        assert texts[0][0].startswith("this")
        eventually(lambda: server.metric("vllm:aici_runs_total") == 24)
        xargs = {"controller": "pyctrl", "controller_arg": main_of("await aici.FixedTokens('ok')")}
        reply = server.http.post("/v1/completions", json={"prompt": "hi", "vllm_xargs": xargs})
        assert reply.json()["choices"][0]["text"] == "ok"
        assert all(server.metric("vllm:aici_runs_total", engine=e) for e in "01")
        eventually(server.is_idle)


def test_limits_keys_and_tags_across_a_restart(tiny_server, tmp_path):
    greeter = main_of("await aici.FixedTokens('hello ' + aici.get_arg())")
    flags = "--aici-admin-key", "admin-secret", "--aici-max-sequences", "1"
    with tiny_server(tmp_path, *flags) as server:
        module = server.client.upload(greeter.encode(), "greeter.py")
        tags = {"module_id": module.module_id, "tags": ["greeter"]}
        assert server.http.post("/v1/controllers/tags", json=tags).status_code == 403
        as_admin = {"Authorization": "Bearer admin-secret"}
        server.http.post("/v1/controllers/tags", json=tags, headers=as_admin).raise_for_status()

        # One run has the only sandbox, one waits for it, and the next is turned away.
        with contextlib.ExitStack() as busy:
            first = busy.enter_context(stream(server, BUSY))
            next(event for event in first if event.get("forks"))
            with stream(server, greeter) as second, ThreadPoolExecutor(1) as thread:
                eventually(lambda: server.metric("vllm:aici_queued_runs") == 1)
                assert_full(server, greeter)
                # One that is a run only for its drafts waits, as it would in stock.
                guess = {"prompt": "hi", "prediction": {"type": "content", "content": "ho"}}
                patient = thread.submit(server.http.post, "/v1/completions", json=guess)
                eventually(lambda: server.metric("vllm:aici_queued_runs") == 2)
                busy.close()
                assert patient.result().status_code == 200
                assert "".join(f["text"] for e in second for f in e.get("forks", [])) == "hello "
        eventually(server.is_idle)

        # Runs that wait for a client hold up nobody, and are told when the server stops.
        with contextlib.ExitStack() as streams:
            waiting = []
            for _ in range(5):
                waiting.append(streams.enter_context(stream(server, ENDLESS)))
                wait_for_asks(waiting[-1], 3)
            with stream(server, ENDLESS) as events:
                errors = [fork["error"] for e in events for fork in e.get("forks", [])]
            assert "--aici-max-waiting" in "".join(errors)
            assert server.run(greeter)["forks"][0]["text"] == "hello "
            processes = descendants(server)
            own = {"controller": "pyctrl", "controller_arg": BUSY}
            body = {"prompt": "hi", "stream": True, "vllm_xargs": own}
            text = streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))
            server.process.terminate()
            for events in map(list, waiting):
                ends = [f for e in events for f in e.get("forks", []) if f["finish_reason"]]
                assert [fork["finish_reason"] for fork in ends] == ["fail"] * 3
                assert events[-1]["status"] == 500 and "shutting down" in ends[0]["error"]
            last = json.loads(next(text.iter_lines()).removeprefix("data: "))
            assert last["error"]["code"] == 500
            server.process.wait(TIMEOUT_S)
        assert_all_end(processes)
    assert "admin-secret" not in (tmp_path / "server.log").read_text()

    with tiny_server(tmp_path, *flags, "--aici-tagged-only", *PARSERS) as server:
        # The tag has survived, and vLLM's parsers read what its controller forces.
        said = "Here is my thought process:greet.Here is my response:done"
        said += '<tool_call>{"name": "wave", "arguments": {"n": 2}}</tool_call>'
        reply = server.openai.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": "hi"}],
            tools=[{"type": "function", "function": {"name": "wave"}}],
            extra_body={"vllm_xargs": {"controller": "greeter", "controller_arg": said}},
        )
        message = reply.choices[0].message
        assert (message.reasoning, message.content) == ("greet.", "done")
        (call,) = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("wave", '{"n": 2}')
        body = {"controller": "pyctrl", "controller_arg": ENDLESS}
        assert server.http.post("/v1/run", json=body).status_code == 403
        inline = {"prompt": "hi", "vllm_xargs": body}
        refused = server.http.post("/v1/completions", json=inline)
        assert refused.status_code == 403 and "--aici-tagged-only" in refused.text

        # After `kill -9` of the engine, the client is told and no sandbox is left.
        server.http.headers["x-aici-admin-key"] = "admin-secret"
        with stream(server, ENDLESS) as events:
            wait_for_asks(events, 3)
            engine = next(
                p for p in descendants(server) if "EngineCore" in p.name() + p.cmdline()[0]
            )
            sandboxes = [p for p in engine.children(recursive=True) if "VLLM" not in p.name()]
            assert len(sandboxes) >= 4  # the zygote and three forks
            engine.kill()
            try:
                errors = [fork["error"] for event in events for fork in event.get("forks", [])]
            except httpx.TransportError as error:
                errors = [str(error)]
            assert any(errors)
        assert_all_end(sandboxes)


def test_a_batch_file(tiny_model, tmp_path):
    def line(name, body, **fields):
        xargs = {"controller": "pyctrl", "controller_arg": main_of(body)}
        fields |= {"model": tiny_model, "max_tokens": 9, "vllm_xargs": xargs}
        fields["messages"] = [{"role": "user", "content": "hi"}]
        request = {"custom_id": name, "method": "POST", "url": "/v1/chat/completions"}
        return json.dumps({**request, "body": fields}) + "\n"

    # Far more than a server would queue.
    lines = [line(str(i), f"await aici.FixedTokens('{i}')") for i in range(12)]
    lines += line("raises", "1 / 0"), line("beams", "pass", use_beam_search=True)
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(lines))
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "run-batch", "--model", tiny_model),
        *("-i", source, "-o", target, *engine_flags(tmp_path), *tiny_flags()),
        *("--aici-max-sequences", "1"),
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    results = {r["custom_id"]: r for r in map(json.loads, target.read_text().splitlines())}
    assert "line 4, in main\n    1 / 0" in results.pop("raises")["error"]["error"]["message"]
    assert "beam search" in results.pop("beams")["error"]["error"]["message"]
    choices = {name: result["response"]["body"]["choices"] for name, result in results.items()}
    assert [choices[str(i)][0]["message"]["content"] for i in range(12)] == [*map(str, range(12))]


def test_a_short_soak():
    script = Path(__file__).parents[2] / "ci/soak.py"
    command = [sys.executable, script, "--runs", "300"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=850)
    assert process.returncode == 0, process.stdout + process.stderr[-4000:]
