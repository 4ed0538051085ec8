"""Reloading presets, their shares, shadows and failures, and what is counted of them."""

import asyncio
import contextlib
import functools
import json
import logging
import queue
import threading

import pytest
from prometheus_client import CollectorRegistry

from pyaici import testing
from tests.engine.serving import main_of
from vllm_aici.api.exchange import ExchangeMiddleware, current_exchange, user_of
from vllm_aici.api.preset_metrics import MAX_SERIES, PresetMetrics
from vllm_aici.api.shadow import PlainReply, Shadows
from vllm_aici.config import Config
from vllm_aici.core.events import RunSpec, Usage
from vllm_aici.core.tally import MAX_NAMES, Series, Tally
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Entry, Format, ReplyOptions, RequestInfo, Stack
from vllm_aici.registry import Registry, presets
from vllm_aici.registry.access import ADMIN
from vllm_aici.registry.presets import Presets, Table
from vllm_aici.registry.stacks import _PLAIN, Item, Preset, Resolved, Stacks
from vllm_aici.vocabulary import Vocabulary, byte_spec

BYTES = Vocabulary(byte_spec())
JSON = Format("json", '{"type": "object"}')


def ban(*phrases):
    return {"name": "ban-phrases", "arg": {"phrases": phrases}}


def program(body):
    return {"name": "pyctrl", "arg": main_of(body)}


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Presets whose file is a link, and a function that waits for the next reload."""
    monkeypatch.setattr(presets, "POLL_S", 0.01)
    (tmp_path / "first").write_text(json.dumps({"a": [ban("x")]}))
    (link := tmp_path / "p.json").symlink_to("first")
    config = Config(store=str(tmp_path / "store"), presets=str(link), default_preset="a")
    loaded = Presets(registry := Registry(config))
    stop, reloads = threading.Event(), queue.SimpleQueue()
    thread = threading.Thread(target=loaded.watch, args=(stop, reloads.put))
    thread.start()

    def swap(content):
        """As Kubernetes updates a mounted file."""
        target = tmp_path / f"version{len(list(tmp_path.iterdir()))}"
        if content is not None:
            target.write_text(content if isinstance(content, str) else json.dumps(content))
        (tmp_path / "new").symlink_to(target)
        (tmp_path / "new").replace(link)
        return reloads.get(timeout=60)

    yield loaded, registry, swap
    stop.set()
    thread.join()


def test_a_bad_file_leaves_the_last_good_one_in_force(watched, caplog):
    loaded, _, swap = watched
    assert swap({"a": {"stack": [ban("y")], "share": 0.5}, "b": []})
    good = loaded.table
    assert (list(good.presets), good.presets["a"].share) == (["a", "b"], 0.5)
    for content, cause in [
        ('{"a": [{"na', "line 1"),
        ("", "line 1"),
        (None, "No such file"),
        ({"b": []}, "has no 'a'"),
        ({"a": [{"name": "nope"}]}, "unknown controller"),
    ]:
        assert not swap(content)
        assert loaded.table is good and cause in loaded.error and cause in caplog.messages[-1]
    assert swap({"a": []}) and not loaded.error and not loaded.table.presets["a"].entries


def test_what_a_preset_names_is_kept(watched):
    loaded, registry, swap = watched
    first, second, by_id = (registry.upload(b"# %d" % n, "x.py")[0] for n in range(3))
    registry.tag(first, ["rule"])
    assert swap({"a": [{"name": "rule"}], "b": [{"name": by_id.upper()}]})
    for change in lambda: registry.untag("rule"), lambda: registry.delete(by_id, ADMIN):
        with pytest.raises(Refusal, match=r"the preset [ab] names") as refused:
            change()
        assert refused.value.status == 409

    registry.tag(second, ["rule"])
    assert swap({"a": {"stack": [{"name": "rule"}], "share": 0.1}})
    assert loaded.table.presets["a"].entries[0].program.source == b"# 0"
    assert registry.delete(by_id) == (by_id, True)


def test_a_user_keeps_their_side_and_stays_in_as_the_share_grows():
    def inside(share, users):
        table = Table({"p": Preset("p", [], share=share)}, "p")
        return [n for n, user in enumerate(users) if table.assign("base", user).side == "stack"]

    users = [f"user {n}" for n in range(4000)]
    tenth = inside(0.1, users)
    assert tenth == inside(0.1, users) and 330 < len(tenth) < 470
    assert set(tenth) < set(inside(0.5, users))
    assert (len(inside(0, users)), len(inside(1, users))) == (0, 4000)
    assert 250 < len(inside(0.1, [None] * 4000)) < 550


@pytest.mark.parametrize("fields", [{"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}])
def test_an_empty_user_gives_way_to_the_next_field(fields):
    assert user_of({"user": "", "safety_identifier": ""} | fields) == "ann"


@pytest.mark.parametrize(("model", "named"), [("b", "b"), ("base", "a"), (["b"], "a")])
def test_invocations_gets_the_preset_that_its_body_names(watched, model, named):
    """vLLM drops that route's `model` before it asks whether there is one of that name."""
    loaded, _, swap = watched
    assert swap({"a": [], "b": [ban("x")]})

    async def receive():
        return {"type": "http.request", "body": json.dumps({"model": model}).encode()}

    async def app(scope, receive, send):
        await receive()
        assert current_exchange.get().assignment.enforced.name == named

    scope = {"type": "http", "method": "POST", "path": "/invocations"}
    asyncio.run(ExchangeMiddleware(app, loaded)(scope, receive, None))


@pytest.fixture(scope="module")
def shadows():
    with contextlib.closing(Shadows(BYTES, Config(), 512)) as opened:
        yield opened


def in_shadow(*stack):
    entries = Stacks(Registry(Config())).resolve([Item(**item) for item in stack]).entries
    return Preset("p", entries, "shadow")


def examine(shadows, stack, text, ending="eos", **options):
    shadows.check(preset := in_shadow(*stack))
    tokens = BYTES.tokenize(text) + [BYTES.eos_ids[0]] * (ending == "eos")
    request = RequestInfo(len(tokens) + 9 * (ending != "length"))
    reports = queue.SimpleQueue()
    reply = PlainReply("id", BYTES.tokenize("Q:"), tokens, request, ReplyOptions(**options))
    shadows.examine(preset, reply, lambda *report: reports.put(report))
    verdict, counts = reports.get(timeout=60)
    tallied = {Series.decode(key): n for key, n in counts.items()}
    return verdict, {s.metric: n for s, n in tallied.items() if s and s.metric != "held_micros"}


@pytest.mark.parametrize(
    ("stack", "text", "options", "verdict"),
    [
        ([ban("Paris")], "It is Lyon.", {}, "same"),
        ([ban("Paris")], "", {}, "same"),
        ([ban("Paris")], "A Parish", {}, "changed"),
        ([ban("Rome"), ban("Paris")], "It is Paris", {"ending": "length"}, "changed"),
        ([ban("Paris")], "It is Par", {"ending": "length"}, "same"),
        ([ban("Paris")], "It is Par.", {"ending": "stop", "stop": ["."]}, "same"),
        ([ban("Paris")], '{\n "a": "Lyon"\n}', {"format": JSON}, "same"),
        ([ban('say "hi"')], '{"a": "say \\"hi\\""}', {"format": JSON}, "changed"),
        ([program("await aici.rest()\nawait aici.FixedTokens('!')")], "Hi", {}, "changed"),
        ([program("await aici.gen_text(max_tokens=2)")], "Hello", {}, "changed"),
        ([program("await aici.gen_text(regex='[0-9]+')")], "12a", {}, "changed"),
        ([program("await aici.rest()\n1 / 0")], "Hi", {}, "failed"),
    ],
)
def test_a_shadow_tells_whether_the_reply_would_have_changed(
    shadows, stack, text, options, verdict
):
    assert examine(shadows, stack, text, **options)[0] == verdict


def test_a_watcher_in_shadow_counts_what_it_would_have_done(shadows):
    watcher = program(
        "def look(reply):\n"
        "    aici.count('lines')\n"
        "    return aici.Retry(temperature=1) if 'oops' in reply.unseen else None\n"
        "with aici.watch(look, on='line'):\n"
        "    await aici.rest()"
    )
    assert examine(shadows, [watcher], "a\nb\nc\n") == ("same", {"events": 3})
    assert examine(shadows, [watcher], "a\noops\nc\n") == ("changed", {"events": 2, "rewinds": 1})


def test_a_shadow_counts_and_logs(shadows, caplog):
    assert examine(shadows, [ban("Paris")], "It is Paris.") == ("changed", {"rewinds": 1})
    counting = program("print(text := await aici.rest())\naici.count('letters', len(text))")
    with caplog.at_level(logging.INFO, "vllm_aici"):
        assert examine(shadows, [counting], "four") == ("same", {"events": 4})
    assert caplog.messages[-1] == "The preset p prints in request 'id':\n  four"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"name": "classify", "arg": {"labels": ["a"]}}, "classify writes its own reply"),
        ({"name": "best-of", "arg": {"n": 2}}, "it forks"),
        ({"name": "xtc"}, "changes the sampling"),
        (program("await aici.FixedTokens('Well')\nawait aici.rest()"), "edits the text"),
        (program("await aici.score(['a'])\nawait aici.rest()"), "more than tokens"),
    ],
)
def test_a_stack_that_needs_the_model_cannot_run_in_shadow(shadows, entry, cause):
    with pytest.raises(Refusal, match=f"cannot run in shadow, because .*{cause}"):
        shadows.check(in_shadow(entry))


@pytest.fixture
def run_with_fallback(monkeypatch):
    """The first entry is a preset's, with `on_error` set to `plain`."""
    monkeypatch.setattr(testing, "Resolved", functools.partial(Resolved, preset="p", private=1))
    monkeypatch.setattr(testing, "RunSpec", functools.partial(RunSpec, fallback=_PLAIN))
    return lambda *stack, **options: testing.run(stack, prompt="Q:", openai=True, **options)


def text_of(run):
    assert [fork.error for fork in run.forks] == [""]
    assert run.warnings == ["the preset p failed, and the reply went on without it"]
    return run.reply


FAILURES = [
    "1 / 0",
    "await aici.gen_tokens(max_tokens=9)\n1 / 0",
    "await aici.gen_tokens(max_tokens=9)\nimport os; os._exit(1)",
    "await aici.fork(2)\nawait aici.gen_tokens(max_tokens=4)\n1 / 0",
    "with aici.ban(['Lyon'], on_rewind=lambda n: 1 / 0):\n    await aici.rest()",
    "await aici.rest()\n1 / 0",
]
CITY = '{"n": 12345, "city": "Lyon"}'
SCHEMA = {"properties": {"n": {"type": "integer"}, "city": {"type": "string"}}, "type": "object"}


@pytest.mark.parametrize("failure", FAILURES)
def test_the_reply_goes_on_without_a_preset_that_fails(run_with_fallback, failure, caplog):
    assert text_of(run_with_fallback(program(failure), script=CITY)) == CITY
    assert [m for m in caplog.messages if m.startswith("The preset p failed in request")]
    cut = run_with_fallback(program(failure), script=CITY, max_tokens=26)
    assert (text_of(cut), cut.forks[0].finish_reason) == (CITY[:26], "length")


@pytest.mark.parametrize("failure", FAILURES)
def test_the_request_s_format_and_own_entries_still_hold(run_with_fallback, failure):
    asked = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    run = run_with_fallback(program(failure), script=CITY + " and more", response_format=asked)
    assert text_of(run) == CITY
    run = run_with_fallback(program(failure), ban("end"), script=CITY + " end", max_tokens=40)
    assert text_of(run).startswith(CITY) and "end" not in text_of(run)


def test_text_that_the_format_forbids_cannot_be_continued(run_with_fallback):
    failing = program("await aici.FixedTokens('Well')\nawait aici.gen_tokens(max_tokens=2)\n1 / 0")
    run = run_with_fallback(failing, script=CITY, response_format={"type": "json_object"})
    assert "cannot go on from what it wrote" in run.forks[0].error


def test_no_client_s_text_becomes_a_label():
    inner = [Entry(_PLAIN)]
    tally = Tally(RunSpec(_PLAIN, stack=Stack(inner, preset="p", private=1), labels=["rule", ""]))
    for entry, name in (0, "fired"), (0, "two words"), (1, "secret"), (7, "secret"):
        tally.add_event(entry, name, 2)
    assert {(s.controller, s.name): n for s, n in tally.counts.items()} == {
        ("rule", "fired"): 2,
        ("rule", "other"): 2,
        ("other", "other"): 4,
    }
    for number in range(500):
        tally.add_event(0, f"name{number}", 1)
    assert len(tally.take(Usage())) == MAX_NAMES and not tally.take(Usage())

    metrics = PresetMetrics("m", registry := CollectorRegistry())
    metrics.record({Series("events", "p", "rule", f"n{n}").encode(): 1 for n in range(3000)})
    (events,) = (family for family in registry.collect() if family.name == "vllm:aici_events")
    values = [sample.value for sample in events.samples if sample.name.endswith("_total")]
    assert (len(values), sum(values)) == (MAX_SERIES + 1, 3000)
