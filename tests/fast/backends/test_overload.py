"""The headers of a stream wait for the engine's first word, but not for long."""

import asyncio

import pytest

from vllm_aici.api.exchange import ExchangeMiddleware
from vllm_aici.backends.vllm.api_server import overload
from vllm_aici.config import Config
from vllm_aici.registry import Registry
from vllm_aici.registry.presets import Presets

FULL = b'data: {"error": {"message": "full", "code": 429}}\n\n'
FAILED = b'data: {"error": {"message": "1 / 0", "code": 400}}\n\n'
DONE = b"data: [DONE]\n\n"


def exchange(first, has_controller=True, silence_s=0.0):
    """What the client got, and how much of it before the first event was made."""
    sent, early = [], []

    async def app(scope, receive, send):
        if has_controller:
            overload.expect_runs()
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await asyncio.sleep(silence_s)
        early.extend(sent)
        await send({"type": "http.response.body", "body": first, "more_body": True})
        await send({"type": "http.response.body", "body": DONE})

    async def send(message):
        sent.append(message)

    served = ExchangeMiddleware(overload.OverloadMiddleware(app), Presets(Registry(Config())))
    asyncio.run(served({"type": "http", "method": "POST", "path": "/"}, None, send))
    start, *bodies = sent
    return start["status"], b"".join(body["body"] for body in bodies), len(early)


def test_a_full_queue_replaces_the_stream():
    assert exchange(FULL) == (429, b'{"error":{"message":"full","code":429}}', 0)


@pytest.mark.parametrize("first", [FAILED, b'data: {"choices": []}\n\n', b": keep-alive\n\n"])
def test_any_other_stream_is_unchanged(first):
    assert exchange(first) == (200, first + DONE, 0)


def test_a_plain_stream_is_not_held():
    assert exchange(FULL, has_controller=False) == (200, FULL + DONE, 1)


def test_a_silent_run_gets_its_headers(monkeypatch):
    monkeypatch.setattr(overload, "HOLD_S", 0.001)
    assert exchange(FULL, silence_s=0.05) == (200, FULL + DONE, 1)
