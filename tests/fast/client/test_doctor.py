import argparse
import fcntl
import http.server
import json
import socket
import threading
from importlib import metadata

import pytest

from pyaici import testing
from pyaici.cli import doctor
from vllm_aici.sandbox.linux import jail


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)

    def check(*arguments, vllm=None, llama=None):
        def version(name):
            if not (found := {"vllm": vllm, "llama-cpp-python": llama}[name]):
                raise metadata.PackageNotFoundError(name)
            return found

        monkeypatch.setattr(metadata, "version", version)
        parser = argparse.ArgumentParser()
        doctor.add_arguments(parser)
        return doctor.main(parser.parse_args(arguments)), capsys.readouterr().out

    return check


@pytest.fixture
def serve():
    replies = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            status, body = replies[self.command]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

    def serve(info, run):
        replies.update(GET=info, POST=run)
        return f"http://127.0.0.1:{server.server_port}/v1/"

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield serve
        server.shutdown()


def ran(text, error=""):
    fork = dict(index=0, text=text, token_ids=[], logs="", error=error, finish_reason="aici-stop")
    return 200, dict(object="run-result", id="r", model="m", forks=[fork], variables={}, usage={})


@pytest.mark.parametrize(
    ("info", "run", "status", "expected"),
    [
        ((200, {}), ran("2 + 2 = 4"), 0, "ok    server: a trial run gave '2 + 2 = 4'"),
        ((200, {}), ran("2 + 2 = x"), 1, "A constraint was broken"),
        ((200, {}), ran("", error="out of memory"), 1, "out of memory"),
        ((200, {}), (403, {"message": "tagged only"}), 0, "AICI_ADMIN_KEY"),
        ((200, {}), (429, {"message": "full"}), 1, "--aici-max-sequences"),
        ((401, {}), None, 1, "AICI_API_KEY"),
        ((404, {}), None, 1, "--plugin aici"),
    ],
)
def test_the_server(check, serve, info, run, status, expected):
    code, output = check("--url", serve(info, run))
    assert code == status and expected in output


def test_a_server_that_is_down(check):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        code, output = check("--url", f"http://127.0.0.1:{unheard.getsockname()[1]}/v1/")
    assert code == 1 and "Start `vllm serve" in output


def test_a_bad_url(check):
    code, output = check("--url", "nonsense")
    assert code == 1 and "must look like" in output


def test_the_vllm_version(check, monkeypatch):
    assert check("--no-server", vllm="0.35.0")[0] == 0
    code, output = check("--no-server", vllm="0.9.1")
    assert code == 1 and "0.9.1" in output
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    assert "FAIL  VLLM_PLUGINS" in check("--no-server", vllm="0.35.0")[1]


def test_a_missing_jail_fails_only_a_machine_that_serves(check, monkeypatch):
    monkeypatch.setattr(jail, "probe", lambda: {"seccomp": "EPERM", "landlock": "ENOSYS"})
    assert check("--no-server")[0] == 0
    code, output = check("--no-server", vllm="0.35.0")
    assert code == 1
    assert "FAIL  sandbox: no seccomp (EPERM)" in output
    assert "warn  sandbox: no landlock (ENOSYS)" in output


def test_llama_cpp_alone_is_enough_to_serve(check):
    status, output = check("--no-server", llama="0.3.38")
    assert status == 0 and "ok    llama-cpp-python 0.3.38" in output and "vLLM" not in output


def test_the_sandboxes_are_tried_as_a_server_starts_them(check, monkeypatch):
    assert "ok    sandbox: a trial run" in check("--no-server")[1]
    monkeypatch.setattr(testing, "_open", {})  # or it would use the pool that is running
    monkeypatch.delattr(fcntl, "fcntl")
    code, output = check("--no-server", llama="0.3.38")
    assert code == 1 and "FAIL  sandbox: a trial run failed" in output and "fcntl" in output
