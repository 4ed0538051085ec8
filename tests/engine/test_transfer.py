"""Separate prefill and decode: two real servers, joined by vLLM's NIXL connector."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine import tiny
from tests.engine.serving import eventually, free_port, main_of, serve

PROMPT_LENGTH = 150
PROGRAM = main_of("""first = await aici.gen_tokens(regex="[a-z]+", max_tokens=3)
label = aici.Label()
await aici.gen_tokens(regex="[0-9]+", max_tokens=4)
await aici.FixedTokens(" or", following=label)
await aici.FixedTokens("?" * await aici.fork(2))
last = await aici.gen_tokens(regex="[a-z]+", max_tokens=5)
aici.set_result(sorted((await aici.gather([first, last])).items()))""")
PRESETS = {"digits": [{"name": "grammar", "arg": {"lark": "start: /[0-9]{4}/"}}]}
MODELS = {"llama": (), "qwen3-next": ("--dtype", "bfloat16")}


@pytest.fixture(
    scope="module", params=["llama", pytest.param("qwen3-next", marks=pytest.mark.regression)]
)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transfer")
    model = tiny.build_model(request.param, folder / "model")
    (folder / "presets.json").write_text(json.dumps(PRESETS))

    def start(role):
        (folder / role).mkdir()
        connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        env = {
            "CPU_ASYNC_SCHEDULING": "1",
            "UCX_NET_DEVICES": "lo",
            "UCX_TLS": "tcp,self",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        flags = *tiny.SERVER_FLAGS, *MODELS[request.param]
        flags += "--kv-transfer-config", json.dumps(connector)
        flags += "--aici-presets", str(folder / "presets.json")
        return servers.enter_context(serve(folder / role, *flags, model=model, env=env))

    with contextlib.ExitStack() as servers, ThreadPoolExecutor() as threads:
        yield list(threads.map(start, ["kv_producer", "kv_consumer"]))


def complete(server, body, status=200):
    response = server.http.post("/v1/completions", json={"model": server.model, **body})
    assert response.status_code == status, response.text
    return response.json()


def prefill(server, body):
    """The first of the two requests that a router makes."""
    asked = {"do_remote_decode": True, "do_remote_prefill": False}
    return complete(server, {**body, "max_tokens": 1, "kv_transfer_params": asked})


def route(pair, body, status=200):
    handed_over = prefill(pair[0], body)["kv_transfer_params"]
    return complete(pair[1], {**body, "kv_transfer_params": handed_over}, status)


def request_for(seed, program=None, **fields):
    prompt = [*random.Random(seed).choices(range(2, 90), k=PROMPT_LENGTH)]
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 60, "return_token_ids": True}
    if program:
        body["vllm_xargs"] = {"controller": "pyctrl", "controller_arg": program}
    return body | fields


@contextlib.contextmanager
def received(server):
    """The decode server fetches one whole prompt, and computes only its last position again."""
    names = "vllm:external_prefix_cache_hits_total", "vllm:prompt_tokens_cached_total"
    before = [server.metric(name) for name in names]
    yield
    fetched, reused = (server.metric(name) - old for name, old in zip(names, before, strict=True))
    assert fetched >= reused == PROMPT_LENGTH - 1


def assert_as_on_one_server(pair, body):
    with received(pair[1]):
        (apart,) = route(pair, body)["choices"]
    (alone,) = complete(pair[1], {**body, "cache_salt": "another"})["choices"]
    assert (apart["token_ids"], apart["aici"]) == (alone["token_ids"], alone["aici"])
    return apart


def test_a_backtrack_and_a_fork_give_the_tokens_of_one_server(pair):
    body = request_for(1, PROGRAM)
    choice = assert_as_on_one_server(pair, body)
    assert len(choice["aici"]["result"]) == 2 and " or" in choice["text"]
    again = route(pair, body)  # now the decode server has most of the prompt in its own cache
    assert again["choices"][0]["aici"] == choice["aici"]


def test_a_controller_may_fork_before_its_first_token(pair):
    program = main_of("""letters = "[a-m]+" if await aici.fork(2) else "[n-z]+"
tokens = await aici.gen_tokens(regex=letters, max_tokens=4)
aici.set_result(sorted((await aici.gather(tokens)).values()))""")
    assert len(assert_as_on_one_server(pair, request_for(2, program))["aici"]["result"]) == 2


def test_a_preset_holds_on_both_servers(pair):
    body = request_for(3, model="digits", logprobs=5)
    first = prefill(pair[0], body)
    (choice,) = first["choices"]
    assert choice["token_ids"] == [0] and len(choice["logprobs"]["top_logprobs"][0]) == 1
    with received(pair[1]):
        reply = complete(pair[1], {**body, "kv_transfer_params": first["kv_transfer_params"]})
    assert reply["choices"][0]["text"].isdigit()


def test_a_run_that_fails_frees_the_blocks_of_both(pair):
    route(pair, request_for(4, main_of("1 / 0")), status=400)
    eventually(lambda: all(server.is_idle() for server in pair))
    assert pair[0].metric("vllm:nixl_num_kv_expired_reqs_total") == 0


def test_after_a_failed_transfer_the_decode_server_computes_the_prompt(pair):
    body = request_for(5, PROGRAM)
    expired = prefill(pair[0], body)["kv_transfer_params"] | {"remote_blocks_expiry_time": 0.001}
    reused = pair[1].metric("vllm:prompt_tokens_cached_total")
    (apart,) = complete(pair[1], {**body, "kv_transfer_params": expired})["choices"]
    assert pair[1].metric("vllm:prompt_tokens_cached_total") == reused
    (alone,) = complete(pair[1], {**body, "cache_salt": "another"})["choices"]
    assert apart["aici"] == alone["aici"]
