"""Losing sandboxes under a real engine. The reference is vLLM's own structured outputs."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests.engine.serving import main_of

WORDS = "( [a-z]+[,.]?)+ THE_END"
LENGTH = 16
PROMPTS = ["The capital of France is", "Once upon a time", "Water boils at"]
BUILTIN = {"controller": "grammar", "controller_arg": json.dumps({"lark": f"start: /{WORDS}/"})}
PROGRAM = {
    "controller": "pyctrl",
    "controller_arg": main_of(f"await aici.gen_text(regex={WORDS!r})"),
}


def complete(server, prompt, stream=False, **body):
    return server.openai.completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=LENGTH,
        temperature=0,
        stream=stream,
        extra_body=body,
    )


def workers(server):
    """The jailed processes that hold a worker's mark."""
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(OSError, psutil.Error):
            files = [os.readlink(fd) for fd in Path(f"/proc/{process.pid}/fd").iterdir()]
            if any("aici-mark" in file for file in files) and not process.children():
                yield process


@pytest.mark.parametrize("harm", [psutil.Process.kill, psutil.Process.suspend])
def test_runs_keep_their_tokens_when_their_worker_is_lost(server, harm):
    def reference(prompt):
        return complete(server, prompt, structured_outputs={"regex": WORDS}).choices[0].text

    with ThreadPoolExecutor() as threads:
        expected = list(threads.map(reference, PROMPTS))
    streams = [
        complete(server, prompt, stream=True, vllm_xargs=controller)
        for controller in (BUILTIN, PROGRAM)
        for prompt in PROMPTS
    ]
    beginnings = [next(stream).choices[0].text for stream in streams]
    killed = list(workers(server))
    assert killed
    for worker in killed:
        harm(worker)
    endings = ["".join(chunk.choices[0].text for chunk in stream) for stream in streams]
    assert [a + b for a, b in zip(beginnings, endings, strict=True)] == 2 * expected
    assert list(workers(server)), "some run was still under way, and needed a new worker"


def test_a_sandbox_that_is_killed_from_outside_is_the_servers_fault(server):
    body = "await aici.gen_text(max_tokens=2)\nimport time\ntime.sleep(25)"
    controller = {"controller": "pyctrl", "controller_arg": main_of(body)}
    stream = complete(server, PROMPTS[0], stream=True, vllm_xargs=controller)
    next(stream)
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_sandbox = "sandbox.child.zygote" in " ".join(process.cmdline())
            if is_sandbox and os.getsid(process.pid) != process.pid:  # not the zygote itself
                process.kill()
    with pytest.raises(openai.APIError, match="killed from outside") as failure:
        list(stream)
    assert failure.value.body["code"] == 500
    assert complete(server, PROMPTS[0], vllm_xargs=PROGRAM).choices[0].text
