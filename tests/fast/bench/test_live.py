"""`aici bench` against a mock of the server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aici_bench.cli import WORKLOADS
from aici_bench.extraction import documents
from aici_bench.workloads import extraction
from aici_bench.workloads.latency import LABELS, REVIEW
from pyaici.cli import main

INFO = {"model": "tiny", "versions": {"vllm": "0.35.0"}, "limits": {}, "sandbox": ["seccomp"]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["authorization"] != "Bearer secret":
            self.reply(json.dumps({"error": "Unauthorized"}), 401)
        else:
            self.reply(self.server.metrics if self.path == "/metrics" else json.dumps(INFO))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append((self.path, body))
        if server.hangs:
            server.released.wait(60)
            return
        fork = {"index": 0, "text": "", "token_ids": [], "logs": "", "finish_reason": "aici-stop"}
        run = {
            "id": "run-1",
            "model": "tiny",
            "forks": [fork | {"error": server.error}],
            "variables": {},
            "usage": {"steps": 5, "computed_tokens": 42, "sampled_tokens": 5},
            "result": {"needed": 40},
        }
        choice = {"text": server.ours if "vllm_xargs" in body else server.stock}
        usage = {"prompt_tokens": 1, "completion_tokens": body["max_tokens"]}
        completion = {"choices": [choice], "usage": usage}
        self.reply(json.dumps(run if self.path == "/v1/run" else completion))

    def reply(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    metrics = error = ""
    ours = stock = "3"
    hangs = False


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.released = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1/#key=secret"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def bench(server, capsys):
    def bench(*flags, status=0):
        assert main(["bench", "--url", server.url, "--format", "json", *flags]) == status
        output = capsys.readouterr()
        assert "secret" not in output.out + output.err
        return json.loads(output.out)["rows"], output.err

    return bench


def test_every_workload_has_rows(bench, monkeypatch):
    monkeypatch.setattr(extraction, "_SUSTAINED_S", 0.05)
    rows, progress = bench("--repeats", "1")
    assert list(dict.fromkeys(row["workload"] for row in rows)) == list(WORKLOADS)
    skipped = {row["workload"]: row["note"] for row in rows if row["verdict"] == "not measured"}
    assert skipped == {name: w.why_not_live for name, w in WORKLOADS.items() if w.why_not_live}
    counts = {row["measure"]: (row["figure"], row["verdict"]) for row in rows}
    assert counts["Four-field template, forward passes"] == (5, "missed")
    assert counts["Backtrack, positions computed in vain"] == (2, "missed")
    assert "template: controller, 1 of 1" in progress


def test_the_client_loop_shares_a_cache_with_itself_alone(bench, server):
    _, progress = bench("--only", "template", "--repeats", "2", "--quiet")
    assert progress == ""
    by_salt = {}
    for _, body in server.requests:
        by_salt.setdefault(body["cache_salt"], []).append(body["prompt"])
    loop = [REVIEW + "3".join(LABELS[:count]) for count in range(1, 5)]
    assert [prompts for prompts in by_salt.values() if len(prompts) > 1] == 2 * [loop]


def test_a_used_server_has_no_first_request(bench, server):
    server.metrics = 'vllm:aici_runs_total{finished_reason="eos"} 1.0\n'
    (row,), _ = bench("--only", "first")
    assert row["verdict"] == "not measured"
    assert server.requests == []


def test_a_failure_ends_only_its_workload(bench, server):
    server.error = "out of\x1b fuel"
    rows, errors = bench("--only", "fork", "--only", "backtrack", status=1)
    assert [row["verdict"] for row in rows] == ["failed", "failed"]
    assert "fork failed: the controller failed: out of  fuel" in errors


def test_different_replies_get_no_ratio(bench, server):
    flags = "--only", "regex,json,stack", "--repeats", "1"
    assert all(row["figure"] > 0 for row in bench(*flags)[0])
    server.ours = " 3"
    rows, _ = bench(*flags)
    assert {(row["figure"], row["verdict"]) for row in rows} == {(None, "not comparable")}
    assert rows[0]["note"] == "16 of 16 replies differ: ' 3' against '3'"
    assert rows[0]["value"] > 0 and rows[0]["baseline_value"] > 0


def test_right_fields_are_counted_on_both_sides(bench, server):
    server.stock = json.dumps(documents()[0].truth)
    server.ours = json.dumps({**documents()[0].truth, "age": "34", "city": "MADRID"})
    rows, _ = bench("--only", "fields")
    found = [(row["value"], row["baseline_value"], row["verdict"]) for row in rows]
    assert found == 3 * [(2, 3, "missed")]


def test_schemas_of_a_file_are_each_new_to_the_server(bench, server, tmp_path):
    cases = [{"name": "", "schema": {"type": kind}} for kind in ("integer", "string", "number")]
    path = tmp_path / "cases.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, cases)), encoding="utf-8-sig")
    (row,), _ = bench("--only", "unseen", "--unseen", str(path))
    assert row["measure"].startswith("`json`, 3 at once")
    salts = [body["cache_salt"] for _, body in server.requests[1:]]
    assert len(set(salts)) == len(salts)


def test_a_request_times_out(bench, server):
    server.hangs = True
    (row,), _ = bench("--only", "backtrack", "--timeout", "1", status=1)
    assert row["note"] == "run: no reply within 1 s (--timeout)"


def test_a_wrong_key_is_named(server, capsys):
    assert main(["bench", "--url", server.url + "x"]) == 1
    assert "Unauthorized (HTTP 401)" in capsys.readouterr().err


def test_output_goes_to_a_file(server, tmp_path):
    path = tmp_path / "out.md"
    assert main(["bench", "--url", server.url, "--only", "edit", "-o", str(path)]) == 0
    assert "- model: tiny\n" in path.read_text()


@pytest.mark.parametrize("flag", ["--repeats=0", "--timeout=0", "--timeout=nan"])
def test_bad_numbers(server, capsys, flag):
    assert main(["bench", "--url", server.url, flag]) == 1
    assert flag.partition("=")[0] in capsys.readouterr().err


def test_an_unknown_workload(server, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--url", server.url, "--only", "regex,nope"])
    assert "no workload 'nope'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--simulated", "--only", "offline"], "offline runs only with --offline"),
        (["--simulated", "--only", "llama-fork"], "llama-fork runs only with --gguf"),
        (["--offline", "model", "--only", "regex"], "regex runs only without --offline"),
    ],
)
def test_a_workload_of_another_back_end(capsys, flags, message):
    assert main(["bench", *flags]) == 1
    assert message in capsys.readouterr().err
