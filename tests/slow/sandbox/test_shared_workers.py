"""Shared workers, on the real jail. The programs here pose as built-in ones."""

import json
import os
import signal
import textwrap
import time
from array import array
from functools import partial

import psutil
import pytest
from msgspec.structs import replace

from pyaici import testing
from tests.guests import PROMPT, Host
from tests.players import FRAME, LETTERS, Player, player, start, worker_pid
from vllm_aici import protocol as p
from vllm_aici.config import Config
from vllm_aici.sandbox.host.pool import JailedPool
from vllm_aici.sandbox.host.replay import ReplayPool
from vllm_aici.sandbox.host.shared import SharedPool
from vllm_aici.vocabulary import byte_spec


@pytest.fixture(scope="module")
def host():
    with Host(shared_workers=1) as host:
        yield host


def test_runs_share_a_process_and_nothing_else(host):
    body = "print(aici.get_arg())\n" + LETTERS
    players = [player(host, body, f"[a-{last}]{{3}}") for last in "bcdefghijklmnopq"]
    for _ in range(3):
        for each in players:
            each.play(1)
    for each, last in zip(players, "bcdefghijklmnopq", strict=True):
        assert each.play().result == [3 * last, True]
        assert each.logs == f"[a-{last}]{{3}}\n"


@pytest.mark.parametrize(("length", "is_shared"), [(250_000, True), (400_000, False)])
def test_a_long_prompt_needs_no_process(host, length, is_shared):
    body = LETTERS + "text += aici.detokenize(aici.get_tokens()[-5:]).decode()\n"
    opening = replace(start(body), prompt=(array("i", [ord("x")]) * length).tobytes())
    assert Player(host, host.pool.spawn(opening)).play().result == ["cfixxcfi", is_shared]


def test_the_list_of_tokens_stays_live(host):
    body = f"{LETTERS}live = aici.get_tokens()\n{LETTERS}text = [type(live) is list, live]\n"
    assert player(host, body).play().result[0] == [True, [1, *b"cficfi"]]


def test_a_clients_program_never_runs_there(host):
    assert player(host, LETTERS, builtin=False).play().result == ["cfi", False]


@pytest.mark.parametrize("extracts", [False, True])
def test_declctrl_needs_a_process_only_for_a_backtracking_regex(host, extracts):
    value = {"Extract": {"from": {"Current": {}}, "rx": "(.)"}}
    stmts = [{"Set": {"var": "v", "expr": value}}] * extracts
    source = json.dumps({"steps": [{"Gen": {"rx": "[a-c][d-f]", "stmts": stmts}}]}).encode()
    guest = host.pool.spawn(
        p.Start(p.Program("declctrl", "c.json", source), "", PROMPT, p.RequestInfo(9))
    )
    assert Player(host, guest).play(2).written == b"cf"
    assert bool(guest.private) == extracts
    guest.kill()


@pytest.mark.parametrize(
    ("regex", "is_shared"),
    [
        (r"\d{3}-\d{4}", True),
        (r"(?i)\b(?:delve|tapestry)s?\b", True),
        (r"\d{1,3}(?:\.\d{1,3}){3}(?!\d)", True),
        (r"x\w+", False),
        (r"(?=(?:x|x){30})y", False),
        (r"(?:x?){30}x{30}", False),
        (r"(?:x{99}){199}", False),
        (r"(x)\1", False),
        ("x" * 257, False),
    ],
)
def test_a_ban_needs_a_process_only_if_its_regex_may_backtrack_far(host, regex, is_shared):
    body = f"with aici.ban(regexes=[{regex!r}]):\n    {LETTERS}"
    assert player(host, body).play().result == ["cfi", is_shared]


def test_the_flag_gives_every_run_a_process():
    with Host(shared_workers=0) as host:
        assert player(host, LETTERS).play().result == ["cfi", False]


@pytest.mark.parametrize(
    "trouble",
    [
        "aici.require_private()",
        "assert not isolation.is_shared",
        "aici.set_result('x' * 300_000)",
        "if isolation.is_shared: ctypes.string_at(0)",
        "while isolation.is_shared: pass",
        "if isolation.is_shared: bytearray(1 << 31)",
        "end = time.thread_time() + 0.3\nwhile time.thread_time() < end: pass",
    ],
)
def test_a_run_that_makes_trouble_moves_out_alone(host, trouble):
    bystanders = [player(host, 2 * LETTERS).play(steps) for steps in (0, 2, 4)]
    culprit = player(
        host, f"print('once')\nawait aici.FixedTokens('<')\n{LETTERS}{trouble}\n{LETTERS}"
    )
    culprit.play()
    assert (culprit.result, culprit.written) == (["cficfi", False], b"<cficfi")
    assert culprit.logs == "once\n"
    for each in bystanders:
        assert (each.play().result, each.written) == (["cficfi", True], b"cficfi")


def test_a_run_whose_last_turn_is_slow_is_not_run_again(host):
    slow = "end = time.thread_time() + 0.3\nwhile time.thread_time() < end: pass"
    assert player(host, LETTERS + slow).play().result == ["cfi", True]


def test_a_stuck_worker_is_given_up_within_a_second_of_its_time(host):
    player(host, LETTERS).play()
    worker = psutil.Process(worker_pid(host))
    before = spent = worker.cpu_times().user
    culprit = player(host, "while isolation.is_shared: pass")
    while culprit.guest.task:
        spent = worker.cpu_times().user
        assert not host.pool.poll(0.01)
    assert 0.3 < spent - before < 1
    culprit.play()


def test_an_error_is_reported_once_with_its_line(host):
    failed = player(host, LETTERS + "1 / 0").play()
    assert failed.written == b"cfi"
    assert "line 8" in failed.exit.error and "ZeroDivisionError" in failed.exit.error


def test_the_runs_of_a_killed_worker_finish_with_the_right_tokens(host):
    players = [player(host, 3 * LETTERS).play(steps) for steps in range(9)]
    players[0].play(1)
    os.kill(killed := worker_pid(host), signal.SIGKILL)
    for each in players:
        assert (each.play().result[0], each.written) == (3 * "cfi", 3 * b"cfi")
    assert sum(each.result[1] for each in players) >= 8  # the one at work is under suspicion
    assert worker_pid(host) != killed


@pytest.mark.parametrize("by_replay", [False, True])
def test_a_fork_moves_its_run_out(by_replay):
    config = Config(spare_sandboxes=2)
    jailed = JailedPool(byte_spec(), config, lambda: None)
    with Host(SharedPool(jailed, ReplayPool(jailed) if by_replay else jailed, config)) as host:
        parent = player(host, f"{LETTERS}text += str(await aici.fork(2))\n{LETTERS}").play()
        assert parent.result == ["cfi0cfi", False]
        assert [child.play().result for child in parent.children] == [["cfi1cfi", False]]


def test_a_programs_generation_is_delegated(host):
    body = "from vllm_aici.generation import compiled\ncompiled.LLMatcher = None\n" + 2 * LETTERS
    done = player(host, body, "<[a-c]--[d-f]>", builtin=False).play()
    assert (done.result, done.written) == (["<c--f><c--f>", False], b"<c--f><c--f>")


@pytest.mark.parametrize("losses", [1, 3])
def test_a_delegated_generation_outlives_its_workers(host, losses):
    """After the third, the guest takes over in the middle."""
    each = player(host, LETTERS, "(<[a-c]>){6}", builtin=False)
    for _ in range(losses):
        if each.play(1).guest.task:
            os.kill(worker_pid(host), signal.SIGKILL)
    each.play(1)
    assert losses == 1 or each.guest.task is None
    assert (each.play().result[0], each.written) == (6 * "<c>", 6 * b"<c>")


def test_a_program_knows_the_tokens_of_leases_that_a_worker_took():
    body = """\
aici.track(logprobs=True)
label = aici.Label()
text = await aici.gen_text(json={"type": "string"})
text = [text, len(label.steps_since())]"""
    source, text = FRAME.format(body=textwrap.indent(body, "    ")), json.dumps("ab" * 100)
    shared, private = (testing.run(source, script=text, shared_workers=n) for n in (1, 0))
    assert shared.result == private.result == [[text, len(text) - 1], False]


TYPED = """\
import typing, pydantic
from vllm_aici.generation import compiled
def nothing(value):
    return value
# The schema does not know the bound.
Large = typing.Annotated[int, pydantic.Field(gt=6), pydantic.WithJsonSchema({{"type": "integer"}})]
kind = typing.Annotated[list[Large], {validator}]
compilations, real = [], compiled.LLMatcher
compiled.LLMatcher = lambda *args, **kwargs: compilations.append(1) or real(*args, **kwargs)
value = await aici.gen(kind)
fields = {{name: field.logprob for name, field in aici.last_fields().items()}}
text = [value, fields, len(compilations)]"""


@pytest.mark.parametrize(("script", "is_valid"), [("[7, 81]", True), ("[7, 5, 9, 8]", False)])
def test_a_type_with_no_validators_is_delegated_and_gets_the_same_value(script, is_valid):
    def run(validator):
        body = textwrap.indent(TYPED.format(validator=validator), "    ")
        options = {"shared_workers": 1, "max_tokens": 50}
        return testing.run(FRAME.format(body=body), script=script, openai=True, **options)

    plain, checked = run("None"), run("pydantic.AfterValidator(nothing)")
    (*written, compilations), _ = plain.result
    assert [*written, 1] == checked.result[0]
    assert compilations == (not is_valid)
    assert json.loads(plain.reply) == written[0]
    assert min(written[0]) > 6
    assert (written[0] == json.loads(script)) == is_valid


@pytest.mark.parametrize("validator", ["None", "pydantic.AfterValidator(nothing)"])
def test_text_after_a_bad_field_does_not_use_up_the_runs_tokens(validator):
    def logits(tokens):
        spec, said = byte_spec(), bytes(tokens)
        wanted = b"[5" + b", 8" * 20 if said.startswith(b"[5") else b"[7]"
        weights = {ord("5"): 12.0} if said == b"[" else {}
        weights[(wanted[len(said) :] or spec.eos_ids)[0]] = 9.0
        return [weights.get(token, 0.0) for token in range(spec.vocab_size)]

    body = textwrap.indent(TYPED.format(validator=validator), "    ")
    run = testing.run(FRAME.format(body=body), script=logits, shared_workers=1, max_tokens=20)
    assert run.result[0][0] == [7]


def test_a_type_whose_job_is_handed_back_after_a_bad_value_is_still_checked(monkeypatch):
    body = textwrap.indent(TYPED.format(validator="None"), "    ")
    script = "[7, 5, 11, 12, 9, 8]"
    run = partial(testing.run, FRAME.format(body=body), script=script, shared_workers=1)
    expected, reply = run(openai=True, max_tokens=50), SharedPool.reply

    def hand_back(pool, task, message):
        reply(pool, task, message)
        if ord("9") in getattr(message, "tokens", ()):
            pool._make_private(task)

    monkeypatch.setattr(SharedPool, "reply", hand_back)
    found = run(openai=True, max_tokens=50)
    assert (found.reply, found.result[0][0]) == (expected.reply, expected.result[0][0])
    assert found.result[0][0] == json.loads(found.reply)


def test_a_bad_grammar_raises_in_the_program(host):
    body = f"try:\n    {LETTERS}except RuntimeError as error:\n    text = str(error)"
    assert player(host, body, "(", builtin=False).play().result[0].startswith("bad regex")


def test_a_malformed_job_is_handed_back(host):
    assert host.values("result(repr(call(p.Delegate(b'junk'))))") == [repr(p.Delegated())]


def test_no_cached_grammar_crosses_a_salt(host):
    body = """\
from vllm_aici.generation import compiled as cache
compiled, real = [], cache.LLMatcher
cache.LLMatcher = lambda *args, **kwargs: compiled.append(1) or real(*args, **kwargs)
aici.RegexConstraint(aici.get_arg())
cache.LLMatcher, text = real, len(compiled)
"""
    salts = ["a", "a", "b", None, "b"]
    compiles = [player(host, body, "se+cret", salt=salt).play().result for salt in salts]
    assert compiles == [[count, True] for count in (1, 0, 1, 1, 0)]


def test_more_masks_than_the_table_holds(host):
    body = """\
for _ in range(2):
    for n in range(1, 600):
        mask = aici.TokenSet()
        for bit in range(10):
            mask[65 + bit] = n >> bit & 1
        await aici.sample_until(mask=mask, max_tokens=1)
"""
    done = player(host, body).play()
    assert done.result == ["", True]
    assert list(done.written) == 2 * [64 + n.bit_length() for n in range(1, 600)]


def test_ended_runs_leave_nothing_in_the_worker(host):
    count = """\
import gc
from vllm_aici.controller.link import Link
gc.collect()
text = sum(isinstance(o, Link) for o in gc.get_objects())
"""
    for steps in 0, 1, 2, 3, 9:
        player(host, LETTERS).play(steps).guest.kill()
    time.sleep(0.05)
    links, is_shared = player(host, count).play().result
    assert is_shared and links <= 2  # its own, and that of the latest `aici.start`
