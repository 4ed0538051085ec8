"""Presets as an operator uses them. Each back end's `test_presets.py` runs these on its own server.

The models are tiny, so a test first finds a phrase in the model's plain reply, and then bans that.
"""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import pyaici
from pyaici import cli
from tests.docs import ROOT, blocks
from tests.engine.serving import API_KEY, TIMEOUT_S, Server, eventually, main_of, stream
from vllm_aici.registry.presets import Table
from vllm_aici.registry.stacks import Preset

OTHER_KEY, ADMIN_KEY = "other-key", "admin-key"
# The full stress test is AICI_TEST_RELOADS=100.
RELOADS = int(os.environ.get("AICI_TEST_RELOADS", "8"))
QUESTION = {"messages": [{"role": "user", "content": "Tell me about France."}]}


def flags(folder):
    (folder / "presets.json").write_text('{"guarded": []}')
    return "--aici-presets", str(folder / "presets.json"), "--aici-default-preset", "guarded"


def ban(*phrases):
    return {"name": "ban-phrases", "arg": {"phrases": phrases}}


def program(body):
    return {"name": "pyctrl", "arg": main_of(body)}


@dataclass
class Operator:
    server: Server
    folder: Path
    eos: int  # the token
    processes: int = 1  # that serve the API
    fields: dict = field(default_factory=dict)  # for every request
    writes: int = 0

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def write(self, content):
        """Replace the file, and wait until every process has read it."""
        self.writes += 1
        text = content if isinstance(content, str) else json.dumps({"guarded": [], **content})
        before = self.metric("preset_reloads")
        (target := self.folder / f"version{self.writes}").write_text(text + " " * self.writes)
        (self.folder / "new").symlink_to(target)
        (self.folder / "new").replace(self.folder / "presets.json")
        eventually(lambda: self.metric("preset_reloads") >= before + self.processes, TIMEOUT_S)

    def metric(self, name, /, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.server.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"vllm:aici_{name}_total" and labels.items() <= sample.labels.items()
        )

    @contextlib.contextmanager
    def counting(self, amount, name, **labels):
        before = self.metric(name, **labels)
        yield
        eventually(lambda: self.metric(name, **labels) >= before + amount)
        assert self.metric(name, **labels) == before + amount

    def post(self, route="chat/completions", **fields):
        """On a connection of its own, so that it may reach any process."""
        body = {"model": self.server.model, "temperature": 0, "max_tokens": 16, **QUESTION}
        headers = {"Authorization": f"Bearer {API_KEY}", "Connection": "close"}
        url = self.server.url + route
        return self._http.post(url, json=body | self.fields | fields, headers=headers)

    def text(self, **fields):
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        if not fields.get("stream"):
            return response.json()["choices"][0]["message"]["content"]
        chunks = events_of(response)
        assert chunks[-1].get("choices", [{}])[0].get("finish_reason"), chunks[-1]
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

    @cached_property
    def plain(self):
        self.write({})
        return self.text()

    @cached_property
    def phrase(self):
        return max(re.findall("[A-Za-z]+", self.plain), key=len)[:4]

    @cached_property
    def _http(self):
        return httpx.Client(timeout=TIMEOUT_S)


def events_of(response):
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_the_how_to(operator, monkeypatch, capsys):
    def is_repaired(**fields):
        """The model is made to end its turn at once, which `agent-guard` does not let it."""
        bias = operator.fields.get("logit_bias", {}) | {operator.eos: 100}
        return bool(operator.text(logit_bias=bias, **fields))

    page, plain = blocks(ROOT / "docs/how-to/presets.md"), operator.plain
    shadow, tenth, everyone, back = (block.text for block in page if block.language == "json")
    operator.write(shadow)
    with operator.counting(2, "events", preset="guarded", controller="agent-guard", side="shadow"):
        assert not is_repaired() and not is_repaired(stream=True)
    eventually(lambda: operator.metric("shadow_replies", preset="guarded", verdict="changed") == 2)
    with operator.counting(1, "shadow_replies", preset="guarded", verdict="same"):
        assert operator.text() == plain

    monkeypatch.chdir(operator.folder)
    monkeypatch.setenv("AICI_API_BASE", operator.server.url)
    monkeypatch.setenv("AICI_API_KEY", API_KEY)
    (commands,) = (block.text for block in page if block.tested_by and block.language == "sh")
    assert [cli.main(shlex.split(line)[1:]) for line in commands.splitlines()] == [0, 0]
    assert capsys.readouterr().out.splitlines() == [
        "guarded  shadow   share 1     on_error fail   agent-guard",
        "guarded  shadow   share 1     on_error fail     (default)",
    ]

    operator.write(tenth)
    table = Table({"guarded": Preset("guarded", [], share=0.1)})
    candidates = [f"user {number}" for number in range(100)]
    inside = [user for user in candidates if table.assign("guarded", user).enforced][:2]
    users = inside + [user for user in candidates if not table.assign("guarded", user).enforced][:4]
    before = operator.metric("preset_requests", side="stack", outcome="ok")
    assert [user for user in users if is_repaired(user=user)] == inside != []
    assert operator.metric("preset_requests", side="stack", outcome="ok") == before + len(inside)
    assert all(is_repaired(user=user, stream=True) for user in inside * 3)

    operator.write(everyone)
    assert all(is_repaired(user=user) for user in users) and operator.text() == plain
    operator.write(back)
    assert not is_repaired(user=inside[0]) and not is_repaired(model="guarded")


def test_a_ban_in_shadow_counts_and_changes_nothing(operator):
    plain, trial = operator.plain, {"model": "trial"}
    operator.write({"trial": {"stack": [ban(operator.phrase)], "mode": "shadow"}})
    with operator.counting(5, "shadow_replies", preset="trial", verdict="changed"):
        assert operator.text(**trial) == operator.text(stream=True, **trial) == plain
        assert (
            operator.phrase
            in operator.post("run", stream=False, **trial).json()["forks"][0]["text"]
        )
        operator.post(n=2, temperature=1, top_k=1, **trial).raise_for_status()
    assert operator.metric("rewinds", preset="trial", controller="ban-phrases", side="shadow") == 5
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [1, 2]}}}
    with operator.counting(1, "shadow_replies", preset="trial", verdict="same"):
        assert json.loads(operator.text(response_format=schema, **trial)) in (1, 2)


def test_a_bad_file_shows_and_changes_nothing(operator):
    operator.write({"new": [ban(operator.phrase)]})
    assert "new" in [model.id for model in operator.server.openai.models.list()]
    for content, cause in [
        ('{"guarded": [],\n "new": [{"name": "ban-phr', "line 2"),
        ({"new": [{"name": "ban-phrases", "arg": {"prases": []}}]}, "unknown field `prases`"),
        ({"new": {"stack": [{"name": "xtc"}], "mode": "shadow"}}, "cannot run in shadow"),
        ({operator.server.model: []}, "already the name of a model"),
    ]:
        operator.write(content)
        assert cause in operator.log and operator.server.metric("vllm:aici_presets_stale") == 1
        assert operator.phrase not in operator.text(model="new")
    assert "server's log" in operator.server.client.presets()["error"]
    operator.write({})
    assert operator.server.metric("vllm:aici_presets_stale") == 0
    assert operator.post(model="new").status_code == 404


def test_a_running_request_keeps_its_stack(operator):
    operator.write({"asks": [program("await aici.FixedTokens(await aici.ask('now?') + ' old')")]})
    with stream(operator.server, "", controller="none", prompt="a", model="asks") as events:
        ask = next(event for event in events if event["object"] == "ask")
        operator.write({})
        answer = {"ask_id": ask["ask_id"], "value": "still"}
        operator.server.http.post(f"/v1/run/{ask['run_id']}/answers", json=answer)
        assert "".join(f["text"] for e in events for f in e.get("forks", ())) == "still old"


LATE = (
    "print('so far', 'so good')\nawait aici.gen_tokens(max_tokens=5)\nraise ValueError('hid' 'den')"
)


def test_a_preset_s_failure_is_a_500_and_a_client_s_a_400(operator):
    operator.write({"early": [program("1 / 0")], "late": [program(LATE)], "fine": [ban("zqxj")]})
    with operator.counting(4, "preset_requests", preset="late", outcome="server_error"):
        whole = operator.post(model="late")
        assert (whole.status_code, "hidden" in whole.text) == (500, False)
        *texts, last = events_of(operator.post(model="late", stream=True))
        assert last["error"]["code"] == 500 and "the preset late failed" in last["error"]["message"]
        assert operator.post("run", model="late", stream=False).status_code == 500
        assert events_of(operator.post("run", model="late"))[-1]["status"] == 500
    assert operator.post(model="early").status_code == 500
    request = rf"in request '{texts[0]['id']}[^\n]*\n"
    assert re.search(rf"The preset late prints {request}[^\n]* so far so good", operator.log)
    assert re.search(rf"The preset late failed {request}(.*\n)+.*ValueError: hidden", operator.log)

    bad = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/nowhere"}}}
    with operator.counting(1, "preset_requests", preset="fine", outcome="client_error"):
        assert operator.post(model="fine", response_format=bad).status_code == 400
    own = {"controller": "pyctrl", "controller_arg": main_of("1 / 0")}
    assert operator.post(vllm_xargs=own).status_code == 400
    stack = [ban("zqxj"), program("1 / 0")]
    last = events_of(operator.post("run", controllers=stack))[-1]
    assert (last["status"], last["forks"][0]["failed_entry"]) == (400, 1)


@pytest.mark.parametrize("failure", ["1 / 0", LATE, "await aici.rest()\nimport os; os._exit(1)"])
def test_with_on_error_plain_the_client_gets_the_whole_reply(operator, failure):
    plain, kinds = operator.plain, {"enum": ["the first kind of thing", "a second kind of thing"]}
    asked = {"type": "json_schema", "json_schema": {"name": "kind", "schema": kinds}}
    operator.write({"lenient": {"stack": [program(failure)], "on_error": "plain"}})
    with operator.counting(2, "preset_failures", preset="lenient", on_error="plain"):
        assert (
            operator.text(model="lenient") == operator.text(model="lenient", stream=True) == plain
        )
    if failure != LATE:  # which writes text of no format
        text = operator.text(model="lenient", response_format=asked, max_tokens=60, stream=True)
        assert json.loads(text) in kinds["enum"]
    eventually(operator.server.is_idle)


def test_keys_own_their_tags_and_modules(operator, monkeypatch):
    server, source = operator.server, main_of("await aici.rest()  # a secret").encode()
    with pyaici.Client(server.url, OTHER_KEY, timeout=TIMEOUT_S) as other:
        module = server.client.upload(source, "mine.py").module_id
        server.client.tag(module, "mine")
        for change in (
            lambda: other.tag("heal", "mine"),
            lambda: other.untag("mine"),
            lambda: other.delete(module),
        ):
            with pytest.raises(pyaici.APIError, match=r"another API key's.*403"):
                change()
    stack = json.dumps([program("await aici.rest()"), {"name": "mine"}])
    body = {"prompt": "a", "max_tokens": 1, "vllm_xargs": {"controllers": stack}}

    def status(key):
        return server.http.post("/v1/completions", json=body, headers={"api-key": key}).status_code

    del server.http.headers["authorization"]
    try:
        assert (status(API_KEY), status(OTHER_KEY)) == (200, 403)
        server.client.upload(source, "mine.py", stackable=True)
        assert status(OTHER_KEY) == 200
    finally:
        server.http.headers["authorization"] = f"Bearer {API_KEY}"
    monkeypatch.setenv("AICI_API_BASE", server.url)
    monkeypatch.setenv("AICI_API_KEY", API_KEY)
    commands = ["delete", module], ["untag", "mine"], ["delete", module[:8]]
    assert ([cli.main(command) for command in commands], status(API_KEY)) == ([1, 0, 0], 400)


def test_run_honours_a_field_or_refuses_it(operator):
    server = operator.server

    def tokens(**fields):
        return server.client.run("none", "1, 2,", max_tokens=6, **fields).forks[0].token_ids

    assert tokens(logit_bias={100: 100})[-6:] == [100] * 6
    penalized = tokens(logit_bias={100: 100}, repetition_penalty=100)
    reply = server.openai.completions.create(
        model=server.model,
        prompt="1, 2,",
        max_tokens=6,
        temperature=0,
        logit_bias={"100": 100},
        extra_body={"repetition_penalty": 100, "return_token_ids": True, "ignore_eos": True},
    ).choices[0]
    assert penalized == reply.prompt_token_ids + reply.token_ids and set(reply.token_ids) != {100}
    assert server.client.run("none", prompt="1, 2,", max_tokens=6).forks[0].token_ids == tokens()
    for fields, cause in [
        ('"prompt": "b"', "give it or prompt, not both"),
        ('"stpo": "b"', "unknown field `stpo`"),
        ('"tools": [{}]', "need messages"),
        ('"seed": 1, "seed": 2', "'seed' is given twice"),
        ('"prediction": "b"', "prediction must be"),
    ]:
        body = f'{{"controller": "none", "controller_arg": "a", {fields}}}'
        refused = server.http.post("/v1/run", content=body)
        assert refused.status_code == 400 and cause in refused.json()["message"]


def test_a_prediction_changes_no_reply_and_is_accounted_for(operator):
    prediction = {"type": "content", "content": [{"type": "text", "text": operator.plain}]}
    operator.write({})
    assert operator.text(prediction=prediction) == operator.plain
    whole = operator.post(prediction=prediction).json()
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    for reply in whole, events_of(operator.post(prediction=prediction, **usage))[-1]:
        details = reply["usage"]["completion_tokens_details"]
        assert details.keys() >= {"accepted_prediction_tokens", "rejected_prediction_tokens"}
    refused = operator.post(prediction={"type": "content"}, stream=True)
    assert refused.status_code == 400 and "prediction must be" in refused.text


@pytest.mark.parametrize("content", ["", []])
def test_an_empty_prediction_has_its_counts(operator, content):
    operator.write({})
    fields = {"prediction": {"type": "content", "content": content}, "max_tokens": 2}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    for reply in operator.post(**fields).json(), events_of(operator.post(**fields, **usage))[-1]:
        details = reply["usage"]["completion_tokens_details"]
        assert details["accepted_prediction_tokens"] == details["rejected_prediction_tokens"] == 0


def test_reloads_under_load(operator):
    def size():
        server = psutil.Process(operator.server.process.pid)
        family = [server, *server.children(recursive=True)]
        # Sandboxes come and go, and any that were left behind would show in their number.
        hosts = [process for process in family if process == server or "VLLM" in process.name()]
        return len(family), sum(process.memory_info().rss for process in hosts)

    def load(user):
        count = 0
        while not done.is_set():
            operator.text(stream=True, user=user, max_tokens=8)
            count += 1
        return count

    def reload(number):
        stack = [ban(operator.phrase), program(f"await aici.rest()  # {number}")]
        versions = [
            {"guarded": stack},
            '{"guarded": [{"name": "ban-',
            {"guarded": {"stack": stack, "mode": "shadow"}},
            {"guarded": [{"name": "no-such-controller"}]},
            {"guarded": {"stack": [program("1 / 0")], "share": 0.5, "on_error": "plain"}},
        ]
        operator.write(versions[number % len(versions)])

    sizes = []
    for reloads in range(3), range(3, 3 + RELOADS):
        done = threading.Event()
        with ThreadPoolExecutor(4) as clients:
            loads = [clients.submit(load, f"user {number}") for number in range(4)]
            try:
                for number in reloads:
                    reload(number)
            finally:
                done.set()
        assert all(future.result() for future in loads)
        eventually(operator.server.is_idle)
        sizes.append(size())
    (processes, memory), (_, memory_after) = sizes
    print(f"{sum(future.result() for future in loads)} requests; processes and bytes: {sizes}")
    # A second shared worker and its standby start when load first calls for them.
    eventually(lambda: size()[0] <= processes + 2 * operator.processes)
    assert memory_after < memory + (32 << 20)


@contextlib.contextmanager
def prometheus(server, folder):
    """Yields a function from a query to its values."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"job_name": "aici", "static_configs": [{"targets": [server.root.partition("//")[2]]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    command = "prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"

    def query(text):
        with contextlib.suppress(httpx.TransportError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": text}, timeout=60)
            if reply.status_code != 503:  # it is starting
                assert reply.is_success, reply.text
                return [float(series["value"][1]) for series in reply.json()["data"]["result"]]
        return []

    with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=folder) as process:
        try:
            yield query
        finally:
            process.terminate()


def test_every_panel_of_the_dashboard_shows_the_traffic(operator, tmp_path):
    dashboard = json.loads((ROOT / "docker/grafana.json").read_text())
    queries = {
        panel["title"]: re.sub(r"\$(model|preset)", ".*", panel["targets"][0]["expr"])
        for panel in dashboard["panels"]
    }
    prediction = {"type": "content", "content": operator.plain}
    presets = {
        "rule": [ban(operator.phrase)],
        "counts": [program("aici.count('seen')\nawait aici.rest()")],
        "trial": {"stack": [ban(operator.phrase)], "mode": "shadow"},
        "broken": [program("1 / 0")],
    }
    with prometheus(operator.server, tmp_path) as query:
        eventually(lambda: query("up") == [1])

        def values(title):
            return query(queries[title].replace("$__rate_interval", "5m"))

        def is_shown():
            for name in presets:
                operator.post(model=name, prediction=prediction)
            unseen[:] = [title for title in unseen if not any(v > 0 for v in values(title))]
            return not unseen

        queued = "Runs that wait for a sandbox"
        unseen = [title for title in queries if title != queued]
        operator.write(presets)
        operator.write("{")
        try:
            eventually(is_shown)
        finally:
            print("No data in:", unseen)
        assert values(queued) == [0]
        assert 1 in values("Server errors, as a share of requests")
        assert 1 in values("Replies that a shadow would have changed")
    assert operator.metric("events", preset="counts", controller="pyctrl", name="seen") > 0
