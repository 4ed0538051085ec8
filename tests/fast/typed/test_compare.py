"""What `aici compare` sends, and what it makes of the replies."""

import http.server
import json
import threading

import html5lib
import pytest

from pyaici import cli
from pyaici.cli.common.comparison import Pair, Reply, Totals, as_text

MARKUP = "<script>alert(1)</script>\x1b[2J"
REPLIES = {  # without, and with
    "same": ("yes", "yes"),
    "better": ("no " + MARKUP, " yes"),
    "fails": ("yes", None),
    MARKUP: ('{"a": 1}', '{"a":1}'),
}


@pytest.fixture
def compare(tmp_path, capsys):
    bodies, limits = [], {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            models = [{"id": "base"}, {"id": "guard"}]
            self.reply(200, {"data": models, "tags": [], "limits": limits})

        def do_POST(self):
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            prompt = body.get("prompt") or body["messages"][0]["content"]
            text = REPLIES[prompt]["vllm_xargs" in body or body["model"] == "guard"]
            choice = {"message": {"content": text}} if "chat" in self.path else {"text": text}
            usage = {"completion_tokens": len(text or "")}
            if text is None:
                self.reply(400, {"error": {"message": "it broke"}})
            else:
                self.reply(200, {"choices": [choice | {"finish_reason": "stop"}], "usage": usage})

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    def compare(program, *options):
        url = f"http://127.0.0.1:{server.server_port}/v1/"
        status = cli.main(["compare", program, str(source), "--url", url, *map(str, options)])
        return status, "".join(capsys.readouterr())

    rights = ["yes", "yes", "yes", {"a": 1}]
    rows = [
        {"id": p, "text": p, "right": r, "top_p": 0.5} for p, r in zip(REPLIES, rights, strict=True)
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    compare.bodies, compare.limits = bodies, limits
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield compare
        server.shutdown()


@pytest.mark.parametrize("options", [["tag", "--arg", "x"], ["guard", "--chat"]])
def test_the_counts(compare, options):
    status, output = compare(*options, "--expected", "right", "--id", "id", "--json")
    report = json.loads(output)
    assert (status, report["rows"], report["same"]) == (1, 4, 1)
    assert [(report[s]["right"], report[s]["failed"]) for s in ("without", "with")] == [
        (3, 0),
        (3, 1),
    ]
    assert report["with"]["tokens"] == 3 + 4 + 7
    assert [pair["row"] for pair in report["differences"]] == ["better", "fails", MARKUP]
    assert "it broke" in report["differences"][1]["with"]["error"]
    assert {(body["temperature"], body["top_p"]) for body in compare.bodies} == {(0, 0.5)}
    salts = {(b["cache_salt"], "vllm_xargs" in b or b["model"] == "guard") for b in compare.bodies}
    assert len(salts) == len(dict(salts))  # the sides share no cache


def test_a_failure_of_both_sides_shows_its_cause():
    failure = Reply(error="the prompt is empty, which it must not be (parameter=prompt) (HTTP 400)")
    shown = as_text(Totals("tag", has_expected=False), [Pair("1", "", failure, failure)])
    assert "[failed] the prompt is empty" in "".join(shown)


def test_users_text_stays_text(compare, tmp_path):
    _, output = compare("tag", "--id", "id", "--html", page := tmp_path / "report.html")
    assert "1 of 4 replies are the same" in output and "\x1b" not in output
    tree = html5lib.parse(page.read_text("utf-8"), namespaceHTMLElements=False)
    assert not tree.findall(".//script") and tree.findall(".//del") and tree.findall(".//ins")
    assert "".join(tree.itertext()).count("<script>alert(1)</script>") == 3


def test_what_cannot_be_compared_is_refused(compare):
    assert "no column 'label'" in compare("tag", "--expected", "label")[1]
    assert "writes its own prompt" in compare("extract.py:read")[1]
    compare.limits["default_preset"] = "guard"
    assert "none is without" in compare("tag")[1]
    assert compare.bodies == []
