"""The clients and the command, against a server that replays what each test gives it."""

import asyncio
import io
import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import msgspec
import pytest

import pyaici
from pyaici import cli, rest
from pyaici.client import RunOptions
from pyaici.endpoint import split_url
from pyaici.results import EventReader
from vllm_aici import wire
from vllm_aici.api.service import RunRequest

USAGE = wire.Usage(2, 3, 7, 3, 2)


def delta(index=0, **fields):
    return wire.RunDelta([wire.ForkDelta(index, **fields)], USAGE)


def sse(*events):
    lines = [*map(msgspec.json.encode, events), b"[DONE]"]
    return b"".join(b"data: " + line + b"\n\n" for line in lines)


def write(value, op):
    return {"WriteVar": {"name": "v", "value": value.encode().hex(), "op": op}}


EVENTS = [
    wire.InitialRun("run-1", 0, "model"),
    delta(
        text="A: né\u2028",
        logs='JSON-OUT: {"n": 1}\nhalf',
        token_ids=[1, 2],
        pieces=[
            wire.Piece("forced", 0, 0, [1], "A: "),
            wire.Piece("sampled", 0, 0, [2], "né\u2028"),
        ],
        storage=[write("a", "Set")],
    ),
    wire.KeepAlive(),
    delta(
        text=" ↩ yes\x1b[2J",
        logs=" a line\x07\n",
        backtrack=1,
        token_ids=[3],
        pieces=[wire.Piece("sampled", 1, 6, [3], "yes\x1b[2J")],
        storage=[write("b", "Append")],
        finish_reason="aici-stop",
    ),
]
FAILED = delta(error="ValueError: no", logs="ValueError: no\n", finish_reason="fail")
ASK = wire.AskEvent("run-1", 7, 0, 20)


class Replayer(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        reply = self.server.replies.pop(0)
        status, data = reply if isinstance(reply, tuple) else (200, reply)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(data if isinstance(data, bytes) else msgspec.json.encode(data))

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def replayer(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Replayer) as server:
        server.replies, server.seen = [], []
        url = f"http://127.0.0.1:{server.server_port}/v1/#key=a+b"
        monkeypatch.setenv("AICI_API_BASE", url)
        monkeypatch.setattr(rest, "base_url", url)
        monkeypatch.chdir(tmp_path)
        (tmp_path / "x.py").write_text("word = 'é'", encoding="utf-8-sig")
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["sync", "async"])
def run(request):
    def run_sync(*args, **options):
        with pyaici.Client(timeout=30) as client:
            return client.run(*args, **options)

    async def run_async(*args, **options):
        async with pyaici.AsyncClient(timeout=30) as client:
            return await client.run(*args, **options)

    return run_sync if request.param == "sync" else lambda *a, **k: asyncio.run(run_async(*a, **k))


def test_run_folds_a_stream_and_answers(replayer, run):
    replayer.replies += [sse(*EVENTS[:2], ASK, {"object": "newer"}, *EVENTS[2:]), {}]
    result = run("pyctrl", "code", input={"n": 1}, seed=0, top_p=None, on_ask=lambda n: n + 1)
    (fork,) = result.forks
    assert (fork.text, fork.token_ids) == ("A: yes\x1b[2J", [1, 3])
    assert (result.id, result.variables, result.usage) == ("run-1", {"v": "ab"}, USAGE)
    started, answered = replayer.seen
    assert started.headers["authorization"] == "Bearer a+b"
    assert json.loads(started.body) == {
        "controller": "pyctrl",
        "controller_arg": "code",
        "controller_input": '{"n":1}',
        "seed": 0,
        "stream": True,
    }
    assert answered.path == "/v1/run/run-1/answers"
    assert json.loads(answered.body) == {"ask_id": 7, "value": 21}


def test_failed_controller_raises_unless_unchecked(replayer, run):
    result = wire.RunResult("r", "m", [wire.ForkResult(0, "", [], "", "boom", "fail")], {}, USAGE)
    replayer.replies += [result, result]
    with pytest.raises(pyaici.ControllerFailed, match="fork 0 failed: boom") as caught:
        run("x")
    assert caught.value.result == run("x", check=False) == result


@pytest.mark.parametrize(
    ("reply", "error", "cause"),
    [
        ((403, {"message": "not you"}), pyaici.APIError, r"^not you \(HTTP 403"),
        ((401, {"error": "Unauthorized"}), pyaici.APIError, "^Unauthorized"),
        ((502, b""), pyaici.APIError, "^Bad Gateway"),
        (sse({"error": {"message": "engine died"}}), pyaici.APIError, "^engine died"),
        (sse(*EVENTS).removesuffix(b"data: [DONE]\n\n"), pyaici.TransportError, "ended before"),
        (b"data: {oops\n\n", pyaici.TransportError, "unexpected reply"),
    ],
    ids=["refusal", "vLLM's", "proxy's", "in the stream", "cut", "garbled"],
)
def test_errors_are_typed(replayer, run, reply, error, cause):
    replayer.replies.append(reply)
    with pytest.raises(error, match=cause):
        run("x", on_ask=str)


def test_misspelt_option(replayer, run):
    with pytest.raises(TypeError, match="max_token"):
        run("x", max_token=1)


def test_every_field_of_a_run_is_an_option():
    from_arguments = {"controller", "controller_arg", "controller_input", "controllers", "stream"}
    fields = set(RunRequest.__struct_fields__) - from_arguments - {"spell_tokens"}
    assert fields == RunOptions.__optional_keys__ - {"input"}


def test_silent_and_absent_servers(capsys):
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        assert cli.main(["tags", "--url", f"{url}#key=SECRET"]) == 1
        error = capsys.readouterr().err
        assert error.startswith("aici: cannot reach") and error.count("\n") == 1
        assert "SECRET" not in error
        sock.listen()
        with pytest.raises(pyaici.TransportError):
            pyaici.Client(url, timeout=0.05).tags()


def test_reader_takes_any_chunks():
    reader, data = EventReader(), sse(*EVENTS)
    assert [e for i in range(len(data)) for e in reader.feed(data[i : i + 1])] == EVENTS


def test_urls():
    for url in ["http://h:1", "http://h:1/", "http://h:1/v1", " http://h:1/v1/\r"]:
        assert split_url(url) == ("http://h:1/v1/", "")
    with pytest.raises(ValueError, match="must look like"):
        split_url("h:1")


def test_result_of():
    assert pyaici.result_of(SimpleNamespace(aici={"result": [1]})) == [1]
    assert pyaici.result_of({"stop_reason": "END", "aici": {"result": 0}}) == 0
    assert pyaici.result_of({"stop_reason": '{"result": 0}'}) is None  # a stop string like any
    with pytest.raises(TypeError, match="one choice"):
        pyaici.result_of(SimpleNamespace(choices=[]))


def test_rest_returns_what_aici_does(replayer):
    replayer.replies.append(sse(*EVENTS))
    result = rest.run_controller(controller="x", controller_arg={"a": [{"b": None}]})
    assert result["request"] == json.loads(replayer.seen[0].body)
    assert result["request"] == {
        "controller": "x",
        "controller_arg": {"a": [{}]},
        "prompt": "",
        "max_tokens": 200,
    }
    assert replayer.seen[0].headers["api-key"] == "a+b"
    assert result["text"] == ["A: né\u2028 ↩ yes\x1b[2J"]
    assert result["json_out"] == [[{"n": 1}]]
    assert (result["storage"], result["raw_storage"]) == ({"v": "b"}, {"v": "62"})
    assert (result["error"], len(result["response"])) == (None, 4)
    assert result["timing"].keys() == {"http_response", "data0", "first_token", "last_token"}
    assert result["tps"].keys() == {"prompt", "sampling"}


def test_rest_errors(replayer):
    replayer.replies += [sse(FAILED, *EVENTS), (400, {"message": "bad tag"}), (404, b"")]
    result = rest.run_controller(controller="x")
    assert (result["error"], result["text"]) == ("ValueError: no", [""])
    with pytest.raises(RuntimeError, match="bad tag"):
        rest.tag_module("id", ["1"])
    assert rest.detect_prefixes() == ["/"]


def test_run_prints_harmless_text_and_writes_nothing(replayer, capsys, tmp_path):
    replayer.replies.append(sse(*EVENTS))
    assert cli.main(["run", "x.py", "--arg", "hi"]) == 0
    assert capsys.readouterr().out.splitlines()[:3] == [
        '[0]: JSON-OUT: {"n": 1}',
        r"[0]: half a line\x07",
        r"[Response] A: yes\x1b[2J",
    ]
    body = json.loads(replayer.seen[0].body)
    assert [body[f"controller{f}"] for f in ("", "_arg", "_input")] == [
        "pyctrl",
        "word = 'é'",
        "hi",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["x.py"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_a_terminal(replayer, capsys, monkeypatch, no_color):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    replayer.replies.append(sse(*EVENTS))
    cli.main(["run", "x.py"])
    out = capsys.readouterr().out
    painted = "\x1b[36mA: \x1b[0m\x1b[9;31mné\u2028\x1b[0m\x1b[32myes\\x1b[2J\x1b[0m"
    assert "\x1b" not in out if no_color else painted in out


def test_failure_sets_the_exit_status(replayer, capsys):
    replayer.replies.append(sse(FAILED))
    assert cli.main(["run", "x.py", "--json"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out)["forks"][0]["finish_reason"] == "fail"
    assert err == "aici: fork 0 failed: ValueError: no\n"


def test_ask_reads_standard_input(replayer, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("[1]\nplain\n"))
    replayer.replies += [sse(ASK, ASK, *EVENTS), {}, (404, {"message": "too late"})]
    assert cli.main(["run", "--ctrl", "x"]) == 0
    assert [json.loads(seen.body)["value"] for seen in replayer.seen[1:]] == [[1], "plain"]


def test_infer_stops_at_eos(replayer):
    replayer.replies.append(sse(*EVENTS))
    assert cli.main(["-l", "0", "infer", "Once"]) == 0
    assert json.loads(replayer.seen[0].body) == {
        "controller": "none",
        "controller_arg": "Once",
        "ignore_eos": False,
        "max_tokens": 100,
        "stream": True,
    }


def test_build_uploads_what_cargo_reports(replayer, tmp_path, monkeypatch):
    (tmp_path / "Cargo.toml").touch()
    (tmp_path / "a.wasm").write_bytes(b"\0asm")
    cargo = tmp_path / "cargo"
    cargo.write_text("""#!/bin/sh\necho "$@" > args; echo '{"filenames": ["a.d", "a.wasm"]}'""")
    cargo.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    upload = {"module_id": "id", "wasm_size": 4, "compiled_size": 4, "time": 0}
    monkeypatch.setattr(time, "gmtime", lambda: time.struct_time((2030, 1, 2, 3, 4, 5, 0, 1, 0)))
    earlier = {"tag": "two-2030-01-02-03-04", "module_id": "another", "updated_by": "admin"}
    earlier |= {"updated_at": 0, "wasm_size": 4, "compiled_size": 4}
    replayer.replies += [upload, {"tags": [earlier]}, {"tags": []}]
    assert cli.main(["build", ".::a", "-T", "one", "--release", "two"]) == 0
    assert "--bin=a" in (tmp_path / "args").read_text()
    assert replayer.seen[0].body == b"\0asm"
    tags = json.loads(replayer.seen[2].body)["tags"]
    assert tags == ["one", "two", "two-latest", "two-2030-01-02-03-04-2"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run", "name a FILE"),
        ("run gone.py", "gone.py: No such file"),
        ("run notes.txt", "use --ctrl"),
        ("run .", "no main.py"),
        ("run x.py --script hi", "need --local"),
        ("upload x.py -T 1st", "bad tag name"),
        ("build .", "no Cargo.toml"),
    ],
)
def test_mistakes_get_one_line(replayer, capsys, command, cause):
    assert cli.main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not replayer.seen


def test_jsinit_overwrites_only_when_forced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hello.js").write_text("mine")
    assert cli.main(["jsinit"]) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert cli.main(["jsinit", "-f"]) == 0
    assert {p.name for p in tmp_path.iterdir()} == {"hello.js", "tsconfig.json", "aici-types.d.ts"}


def test_client_imports_are_light_and_portable():
    code = """
import sys
import pyaici
assert not {"httpx", "requests", "msgspec"} & sys.modules.keys()
sys.modules.update(fcntl=None, resource=None, termios=None)  # as on Windows
import pyaici.rest, pyaici.cli.run, pyaici.cli.infer, pyaici.cli.jsinit
heavy = "torch numpy vllm wasmtime vllm_aici.sandbox pyaici.cli.doctor aici_bench".split()
assert not sys.modules.keys() & heavy, sys.modules.keys() & heavy
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
