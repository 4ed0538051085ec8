"""Servers of other shapes, and how they end. Each test starts its own, with a tiny model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

import pyaici
from tests.engine.serving import SHARED_CORES, TIMEOUT_S, eventually, main_of, serve, stream

ENDLESS = main_of("await aici.fork(3)\nawait aici.ask('anyone?')")
PARSERS = "--reasoning-parser=granite", "--tool-call-parser=hermes", "--enable-auto-tool-choice"


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory):
    from tests.engine import tiny

    model = tiny.build_model("llama", tmp_path_factory.mktemp("model"))
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"

    def start(folder, *flags, env=None):
        flags = *tiny.SERVER_FLAGS, "--chat-template", template, *flags
        return serve(folder, *flags, model=model, env=env)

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
        with stream(server, main_of("await aici.ask(0)")) as first:
            ask = next(event for event in first if event["object"] == "ask")
            with stream(server, greeter) as second:
                body = {"controller": "pyctrl", "controller_arg": greeter}
                refused = server.http.post("/v1/run", json=body)
                assert refused.status_code == 429
                assert "--aici-max-sequences" in refused.json()["message"]
                answer = {"ask_id": ask["ask_id"], "value": None}
                server.http.post(f"/v1/run/{ask['run_id']}/answers", json=answer).raise_for_status()
                assert "".join(f["text"] for e in second for f in e.get("forks", [])) == "hello "
        eventually(server.is_idle)

        with stream(server, ENDLESS) as events:
            wait_for_asks(events, 3)
            processes = descendants(server)
            server.process.terminate()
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


def test_a_short_soak():
    script = Path(__file__).parents[2] / "ci/soak.py"
    command = [sys.executable, script, "--runs", "300"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=850)
    assert process.returncode == 0, process.stdout + process.stderr[-4000:]
