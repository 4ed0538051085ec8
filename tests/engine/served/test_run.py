"""`POST /v1/run` on a real server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.engine.serving import TIMEOUT_S, eventually, main_of, stream

BLOCK = 32


def ids(start, count):
    """Tokens that no other test has left in the prefix cache."""
    return list(range(start, start + count))


def test_the_tour(server):
    result = server.run((Path(__file__).parents[3] / "examples/tour.py").read_text())
    first, second = result["forks"]
    assert [fork["finish_reason"] for fork in result["forks"]] == ["aici-stop"] * 2
    assert re.fullmatch(r"\d{4}", year := result["variables"]["year"])
    assert year in first["text"]
    assert year in second["text"]
    assert "flows through" not in first["text"]


def test_a_backtrack_computes_only_what_is_new(server):
    result = server.run(
        main_of(f"""await aici.FixedTokens({ids(1000, 45)})
label = aici.Label()
await aici.FixedTokens({ids(1100, 30)})
await aici.NextToken()
await aici.FixedTokens({ids(1200, 3)}, following=label)
await aici.NextToken()
await aici.backtrack(3)
await aici.NextToken()""")
    )
    # The pure backtrack computes one kept position again, for its logits.
    assert result["usage"]["computed_tokens"] == 45 + 30 + 3 + 1
    assert result["usage"]["steps"] == 3


@pytest.mark.parametrize(("start", "own"), [(2000, 0), (3000, 2)])
def test_an_eight_way_fork_in_mid_block_shares_its_prefix(server, start, own):
    result = server.run(
        main_of(f"""await aici.FixedTokens({ids(start, 45)})
branch = await aici.fork(8)
await aici.FixedTokens([500 + branch] * {own})
await aici.NextToken()""")
    )
    assert len(result["forks"]) == 8
    assert result["usage"]["computed_tokens"] == 45 + 8 * max(own, 1)


def test_a_repeated_run_gets_its_forced_text_from_the_prefix_cache(server):
    program = main_of(f"await aici.FixedTokens({ids(4000, 75)})\nawait aici.NextToken()")
    first, second = server.run(program), server.run(program)
    assert first["forks"] == second["forks"]
    assert first["usage"]["computed_tokens"] == 75
    assert second["usage"]["computed_tokens"] == 75 - 2 * BLOCK


def test_a_template_takes_one_pass_for_each_field(server):
    fields = "\n".join(
        f'await aici.FixedTokens("\\n{name}:")\nawait aici.gen_text(options=[" yes", " no"])'
        for name in ("Red", "Round", "Sweet", "Alive")
    )
    assert server.run(main_of(fields), prompt="An apple.")["usage"]["steps"] == 4


def test_a_stream_rebuilds_the_result(server):
    program = main_of("""label = aici.Label()
await aici.FixedTokens(" é\\u2028draft")
await aici.fork(2)
await aici.gen_text(max_tokens=2, store_var="v")
await aici.FixedTokens(" done", following=label)""")
    expected = server.run(program, prompt="Once")
    with stream(server, program, prompt="Once") as events:
        initial, *rest = events
    assert initial["object"] == "initial-run"
    tokens, text = {0: [], 1: []}, {0: "", 1: ""}
    for fork in (fork for event in rest for fork in event.get("forks", [])):
        kept = len(tokens[fork["index"]]) - fork["backtrack"]
        tokens[fork["index"]][kept:] = fork["token_ids"]
        text[fork["index"]] += fork["text"]
    assert list(tokens.values()) == [fork["token_ids"] for fork in expected["forks"]]
    assert all(re.fullmatch(" é\u2028draft.+ ↩  done", t, re.S) for t in text.values())
    assert [fork["text"] for fork in expected["forks"]] == [" done"] * 2


def test_no_controller_equals_a_plain_request(server):
    prompt = "The three primary colours are"
    plain = server.openai.completions.create(
        model=server.model, prompt=prompt, max_tokens=6, temperature=0
    )
    (fork,) = server.run(prompt, "none", max_tokens=6)["forks"]
    assert (fork["text"], fork["finish_reason"]) == (plain.choices[0].text, "length")
    assert not fork["error"]


def test_messages_are_templated_and_none_can_stop_at_eos(server):
    messages = [{"role": "user", "content": "Say hi."}]
    (fork,) = server.run("", "none", messages=messages, max_tokens=60, ignore_eos=False)["forks"]
    plain = server.openai.chat.completions.create(
        model=server.model, messages=messages, max_tokens=60, temperature=0
    )
    assert (fork["text"], fork["finish_reason"]) == (plain.choices[0].message.content, "eos")


def test_an_empty_sequence_can_sample(server):
    (fork,) = server.run(main_of("await aici.gen_text(max_tokens=2)"))["forks"]
    assert len(fork["token_ids"]) == 2


def test_the_raw_body_form(server):
    program = main_of("await aici.FixedTokens('é')").replace("\n", "\r\n")
    response = server.http.post(
        "/v1/run?controller=pyctrl&stream=false", content=program.encode("utf-8-sig")
    )
    assert response.json()["forks"][0]["text"] == "é"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"controller": 1}, 400, "controller"),
        ({"controller": "no-such-tag"}, 400, "no-such-tag"),
        ({"controller_arg": None}, 400, "controller_arg"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_p": 0}, 400, "top_p"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 5000}, 400, "--max-model-len"),
        ({"prompt": "a b " * 3000}, 400, "2048"),
        ({"seed": 1 << 63}, 400, "seed"),
        ({"model": "other"}, 404, "other"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"content": "no role"}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "a"}], "prompt": "b"}, 400, "not both"),
        ({"controller_arg": "#" * (4 << 20) + "#"}, 413, "controller_arg"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_request_is_refused_with_its_cause(server, body, status, cause):
    response = server.http.post(
        "/v1/run", json={"controller": "pyctrl", "controller_arg": "pass", **body}
    )
    assert response.status_code == status
    assert cause in response.json()["message"]


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"controller": "\xff"}', b"[" * 100_000])
def test_a_body_that_is_no_request_is_refused(server, content):
    response = server.http.post("/v1/run", content=content)
    assert response.status_code == 400
    assert response.json()["message"].startswith("bad request")


def test_either_header_carries_the_api_key(server):
    def status(path, **headers):
        return httpx.get(server.url + path, headers=headers, timeout=TIMEOUT_S).status_code

    for path in "controllers/info", "controllers/tags":
        assert status(path) == status(path, **{"api-key": "wrong"}) == 401
        assert status(path, **{"api-key": server.api_key}) == 200
    assert httpx.post(server.url + "run", json={}, timeout=TIMEOUT_S).status_code == 401


def test_info(server):
    info = server.client.info()
    assert info["limits"]["max_fuel"] == 32 * 2048
    assert "seccomp" in info["sandbox"]
    assert "regex" in info["modules"]
    assert "admin_key" not in json.dumps(info)


FAULTS = {
    "def (": "SyntaxError",
    "raise KeyError('boom')": "KeyError: 'boom'",
    "await aici.gen_text(temperature=2.5)": "temperature",
    "await aici.gen_text(regex='[z-a')": "RuntimeError",
    "await aici.gen_text(lark='start: undefined')": "undefined",
    "while True: pass": "--aici-step-cpu-ms",
    "hog = [bytes(1 << 20) * 2 for _ in range(1000)]": "--aici-memory-mb",
}


def test_faulty_controllers_fail_alone(server):
    def plain():
        reply = server.openai.completions.create(
            model=server.model, prompt="Count: 1, 2,", max_tokens=16, temperature=0
        )
        return reply.choices[0].text

    def faulty(line):
        program = main_of(f"await aici.NextToken()\nif await aici.fork(2):\n    {line}")
        return server.run(program, prompt="Hi")["forks"]

    expected = plain()
    with ThreadPoolExecutor(len(FAULTS) + 1) as threads:
        beside = threads.submit(plain)
        runs = list(threads.map(faulty, FAULTS))
    assert beside.result() == expected
    for (*others, failed), cause in zip(runs, FAULTS.values(), strict=True):
        assert failed["finish_reason"] == "fail"
        assert cause in failed["error"]
        assert "line 6" in failed["error"]
        assert "pyaici/" not in failed["error"]
        assert "vllm_aici" not in failed["error"]
        assert all(other["finish_reason"] == "aici-stop" for other in others)


@pytest.mark.parametrize(
    "values",
    [
        "temperature=2, top_p=1e-300",
        "temperature=0.01, min_p=1, top_k=2**31 - 1",
        "temperature=1, top_k=1, logit_bias={5000: 3e38, 5001: -3e38}",
    ],
)
def test_extreme_sampling_values_keep_to_the_mask(server, values):
    body = f"aici.set_sampling({values})\nawait aici.gen_text(regex='[0-9]{{2}}')"
    (fork,) = server.run(main_of(body), prompt="Hi")["forks"]
    assert re.fullmatch("[0-9]{2}", fork["text"]), fork["error"]


@pytest.mark.parametrize(
    "constraint",
    [
        "options=[f'item{i}' for i in range(50_000)]",
        "json=functools.reduce(lambda s, _: {'type': 'array', 'items': s}, range(2000), {})",
        "regex='[01]*1[01]{30}'",
    ],
    ids=["options", "nesting", "regex"],
)
def test_a_huge_grammar_works_or_names_its_limit(server, constraint):
    body = f"import functools\nawait aici.gen_text({constraint}, max_tokens=2)"
    (fork,) = server.run(main_of(body), prompt="Hi")["forks"]
    assert fork["text"] or re.search("--aici-|limit|deep", fork["error"]), fork


def test_an_empty_mask_fails_its_fork(server):
    program = main_of("""class Nothing(aici.NextToken):
    def mid_process(self):
        return aici.MidProcessResult.bias(aici.TokenSet())
await Nothing()""")
    (fork,) = server.run(program, prompt="Hi")["forks"]
    assert "allows no token" in fork["error"]
    assert fork["text"] == ""


def test_ask_keeps_the_kv_cache(server):
    program = main_of(f"""await aici.FixedTokens({ids(5000, 20)})
await aici.NextToken()
await aici.FixedTokens([await aici.ask("which?")])
await aici.NextToken()""")
    result = server.client.run("pyctrl", program, on_ask=lambda value: len(value))
    assert result.forks[0].token_ids[21] == len("which?")
    assert result.usage.computed_tokens == 22
    stray = server.http.post(f"/v1/run/{result.id}/answers", json={"ask_id": 0, "value": 1})
    assert stray.status_code == 404


def test_a_disconnect_frees_blocks_and_processes(server):
    program = main_of("""if await aici.fork(4) == 3:
    await aici.wait_vars("never")
await aici.gen_text(regex="[a-z ]{9000}", max_tokens=2000)""")
    aborted = server.metric("vllm:aici_runs_total", finished_reason="abort")
    with stream(server, program, prompt="Hello") as events:
        next(e for e in events if any(fork["text"] for fork in e.get("forks", [])))
        eventually(lambda: server.metric("vllm:aici_live_sequences") == 4)
    with pytest.raises(httpx.TimeoutException):
        body = {"controller": "pyctrl", "controller_arg": program, "stream": False}
        server.http.post("/v1/run", json=body, timeout=2)
    eventually(
        lambda: server.metric("vllm:aici_runs_total", finished_reason="abort") == aborted + 2
    )
    eventually(server.is_idle)


def test_a_stalled_reader_loses_nothing_or_is_told(server):
    def run(megabytes):
        body = f"""for _ in range({megabytes}):
    aici.set_var("v", bytes(1 << 20))
    await aici.Noop()"""
        ended = server.metric("vllm:aici_runs_total")
        with stream(server, main_of(body)) as events:
            eventually(lambda: server.metric("vllm:aici_runs_total") > ended)
            forks = [fork for event in events for fork in event.get("forks", [])]
        return sum(len(fork["storage"]) for fork in forks), forks[-1]

    writes, last = run(20)
    assert (writes, last["finish_reason"]) == (20, "aici-stop")
    writes, last = run(120)
    assert writes < 120
    assert "behind" in last["error"]


def test_metrics_count_what_happened(server):
    expected = {
        "vllm:aici_runs_total": 1,
        "vllm:aici_forks_total": 1,
        "vllm:aici_forced_tokens_total": 5,
        "vllm:aici_sampled_tokens_total": 2,
        "vllm:aici_backtracked_tokens_total": 4,
        "vllm:generation_tokens_total": 2,
        "vllm:prompt_tokens_total": 1,
        "vllm:request_success_total": 1,
        "vllm:time_to_first_token_seconds_count": 1,
    }
    eventually(server.is_idle)
    before = {
        name: server.metric(name) for name in [*expected, "vllm:request_queue_time_seconds_sum"]
    }
    body = "await aici.FixedTokens([7] * 5)\nawait aici.fork(2)\nawait aici.NextToken()\n"
    server.run(main_of(body + "await aici.backtrack(2)"), prompt="Hi")
    eventually(
        lambda: server.metric("vllm:request_success_total") > before["vllm:request_success_total"]
    )
    grown = {name: server.metric(name) - value for name, value in before.items()}
    # Without its events, vLLM would report the machine's uptime here.
    assert 0 <= grown.pop("vllm:request_queue_time_seconds_sum") < TIMEOUT_S
    assert grown == expected


@pytest.mark.parametrize(
    ("stop", "go", "reason"),
    [
        ("/pause?mode=keep", "/resume", "aici-stop"),
        ("/pause?mode=wait", "/resume", "aici-stop"),
        ("/pause?mode=abort", "/resume", "abort"),
        ("/sleep?level=1&mode=keep", "/wake_up", "aici-stop"),
        ("/reset_prefix_cache?reset_running_requests=true", None, "aici-stop"),
    ],
)
def test_the_operator_can_stop_the_engine_under_a_run(server, stop, go, reason):
    program = main_of("""if await aici.fork(2):
    await aici.wait_vars("done")
await aici.gen_text(regex="[a-z ]{300}", max_tokens=6)
aici.set_var("done", "")""")
    expected = server.run(program, prompt="Once upon a")["forks"]
    with stream(server, program, prompt="Once upon a") as events:
        forks = []
        while not any(fork["text"] for fork in forks):
            forks += next(events).get("forks", [])
        try:
            server.http.post(stop).raise_for_status()
        finally:
            if go:
                server.http.post(go).raise_for_status()
        forks += [fork for event in events for fork in event.get("forks", [])]
    assert [fork["finish_reason"] for fork in forks if fork["finish_reason"]] == [reason] * 2
    if reason == "aici-stop":
        texts = ["".join(f["text"] for f in forks if f["index"] == index) for index in (0, 1)]
        assert texts == [fork["text"] for fork in expected]
    eventually(server.is_idle)
