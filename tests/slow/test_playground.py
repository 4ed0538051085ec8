"""The playground in Chromium, on real controllers and a scripted model, under a root path."""

import asyncio
import json
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from pyaici import testing
from tests.browser import chromium, finish, open_playground, run, table, texts
from vllm_aici import wire
from vllm_aici.api import playground
from vllm_aici.protocol import Program

KEY = "sesame"
MARKUP = "<b id=injected>é</b>"


def event_line(event):
    return b"data: " + msgspec.json.encode(event) + b"\n\n"


def stand_in(worker, hung_up):
    app = FastAPI()
    app.include_router(playground.router())
    answers = queue.Queue()

    async def stream(body):
        loop, lines = asyncio.get_running_loop(), asyncio.Queue()

        def send(line):
            loop.call_soon_threadsafe(lines.put_nowait, line)

        def ask(value):
            send(event_line(wire.AskEvent("run-1", 0, 0, value)))
            return answers.get(timeout=60)

        def work():
            language = "javascript" if body["controller"] == "jsctrl" else "python"
            program = Program(language, "main", body["controller_arg"].encode())
            result = testing.run(program, arg=body["controller_input"], answer=ask, max_tokens=400)
            # In uneven chunks, as a network may deliver it.
            data = b"".join(map(event_line, result.trace)) + b"data: [DONE]\n\n"
            for chunk in data[:3], data[3:9], data[9:]:
                send(chunk)

        worker.submit(work).add_done_callback(lambda _: send(None))
        try:
            while line := await lines.get():
                yield line
        except asyncio.CancelledError:
            hung_up.set()
            answers.put(None)
            raise

    @app.post("/v1/run")
    async def start(request: Request):
        body = await request.json()
        if request.headers.get("authorization") != f"Bearer {KEY}":
            return JSONResponse({"error": "Unauthorized"}, 401)
        if "controller_input" not in body:
            return JSONResponse({"message": f"unknown controller {body['controller']}"}, 400)
        return StreamingResponse(stream(body), media_type="text/event-stream")

    @app.post("/v1/run/run-1/answers")
    async def answer(request: Request):
        answers.put((await request.json())["value"])

    outer = FastAPI()
    outer.mount("/some/root", app)
    return outer


@pytest.fixture(scope="module")
def hung_up():
    return threading.Event()


@pytest.fixture(scope="module")
def url(hung_up):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as worker:
        server = uvicorn.Server(uvicorn.Config(stand_in(worker, hung_up), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/some/root/aici"
        server.should_exit = True
        thread.join(30)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    with open_playground(browser, url, KEY) as page:
        yield page


def run_python(page, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    source = f"import pyaici.server as aici\nasync def main():\n{body}aici.start(main())\n"
    page.fill("#program", source)
    return run(page)


def test_forced_sampled_and_backtracked_tokens_are_told_apart(page):
    status = run_python(
        page,
        "await aici.FixedTokens('né oui')",
        "await aici.gen_text(regex='[xy]{2}')",
        "await aici.backtrack(6)",
        "await aici.gen_text(regex='[12]')",
    )
    assert status == "done"
    assert texts(page, "#tree .forced") == ["né"]
    assert "".join(texts(page, "#tree del")) == " ouixx"
    assert texts(page, "#tree .sampled") == ["1"]


def test_forks_hang_from_where_they_forked(page):
    run_python(
        page,
        "await aici.FixedTokens('trunk')",
        "first = await aici.fork(2)",
        "await aici.FixedTokens('LR'[first])",
        "if first == 0 and await aici.fork(2): await aici.backtrack(3)",
        "await aici.FixedTokens(str(aici.self_seq_id()))",
    )
    level = "#tree > .branch"
    assert texts(page, f"{level} > .tokens .forced") == ["trunk"]
    level += " > ul > li > .branch"
    assert ["".join(texts(page, f"{level}[data-fork='{i}'] > * > .forced")) for i in (0, 1)] == [
        "L",
        "R1",
    ]
    level += " > ul > li > .branch"
    assert texts(page, f"{level} .forced") == ["0", "2"]
    assert texts(page, f"{level}[data-fork='2'] del") == ["↑ 3 earlier tokens"]


def test_all_output_is_text(page):
    page.fill("#argument", MARKUP)
    status = run_python(
        page,
        "text = aici.get_arg()",
        "aici.log_level = 0",
        "await aici.FixedTokens(text)",
        "print(text)",
        "aici.set_var(text, text.encode()[:16])",
        "aici.append_var(text, text.encode()[16:])",
        "raise ValueError(text)",
    )
    assert status == "failed"
    assert table(page, "variables") == {MARKUP: MARKUP}
    for selector in "#tree .forced", "#logs", "#tree .failure":
        assert MARKUP in page.text_content(selector)
    assert page.locator("#injected").count() == 0


def test_the_examples_run(page):
    assert run(page, "Force, constrain, backtrack and fork") == "done"
    assert table(page, "variables").keys() == {"city", "language", "river", "tower", "museum"}
    assert len(json.loads(page.text_content("#result"))) == 3
    assert texts(page, "#dropped dd")[0].endswith("%")
    assert run(page, "Fill in a JSON Schema") == "done"
    assert json.loads(table(page, "variables")["person"]).keys() == {"name", "born"}
    assert run(page, "JavaScript") == "done"
    assert table(page, "variables").keys() == {"2 + 2", "3 + 4"}


def test_ask_is_answered(page):
    page.select_option("#example", label="Ask the client")
    page.click("#run")
    assert page.text_content("#asks pre") == "Which country?"
    page.fill("#asks input", "Peru")
    page.click("#asks button")
    assert finish(page) == "done"
    assert "The capital of Peru is" in page.text_content("#tree")


def test_stop_closes_the_stream(page, hung_up):
    page.select_option("#example", label="Ask the client")
    page.click("#run")
    page.wait_for_selector("#asks form")
    page.click("#stop")
    assert finish(page) == "stopped"
    assert hung_up.wait(30)


def test_refusals_are_shown(page):
    page.fill("#controller", MARKUP)
    assert page.is_hidden("#program")
    assert run(page) == "failed"
    assert page.text_content("#error") == f"400: unknown controller {MARKUP}"
    page.fill("#key", "wrong")
    assert run(page) == "failed"
    assert "API key" in page.text_content("#error")


def test_a_trailing_slash_leads_to_the_page(browser, url):
    with open_playground(browser, url + "/", KEY) as page:
        assert page.url == url
