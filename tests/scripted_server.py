"""The real routes, host and sandbox over a scripted model: a server that starts in a second."""

import asyncio
import contextlib
import socket
import threading

import msgspec
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry

from vllm_aici.api.app import add_routes
from vllm_aici.api.auth import KeyMiddleware
from vllm_aici.api.metrics import Metrics
from vllm_aici.api.rollout import Rollout
from vllm_aici.api.service import request_info
from vllm_aici.api.stream import RunStream
from vllm_aici.backends.scripted import ScriptedModel
from vllm_aici.config import Config
from vllm_aici.core.context import Context
from vllm_aici.core.run import Run
from vllm_aici.core.transcript import Transcript
from vllm_aici.host.loop import Host
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.registry import Registry
from vllm_aici.sandbox.host import open_pool
from vllm_aici.vocabulary import Vocabulary, byte_spec

CONTEXT_LENGTH = 2048


class ScriptedService:
    def __init__(self, config, pool, script):
        self.vocabulary = Vocabulary(byte_spec())
        self.context = Context(config, self.vocabulary, CONTEXT_LENGTH)
        self.scripted = ScriptedModel(self.vocabulary, script)
        self.host = Host(Supervisor(self.context, pool, wake=lambda: None), self.scripted)
        self.bodies = []  # of every run so far
        self.live = 0

    def model(self, body):
        return "scripted"

    async def start_run(self, spec, body, request):
        self.bodies.append(body)
        turns = (f"{message['role']}: {message['content']}\n" for message in body.messages or ())
        prompt = self.vocabulary.tokenize_prompt(body.prompt or "".join(turns))
        run = Run(self.context, spec, prompt, request_info(body, len(prompt), CONTEXT_LENGTH, ""))

        async def work():
            self.live += 1
            self.host.submit(run)
            try:
                while True:
                    busy = self.host.turn(self.scripted)
                    self.host.supervisor.act(run)
                    report = run.report()
                    stream.put(msgspec.msgpack.encode(report))
                    if report.done:
                        return
                    yield await asyncio.sleep(0 if busy else 0.01)
            finally:
                self.host.remove(run)
                self.live -= 1

        stream = RunStream(Transcript(spec.run_id, prompt, self.vocabulary), work())
        return stream

    async def answer(self, run_id, ask_id, value):
        return self.host.answer(run_id, ask_id, value)


def _app(service, rollout, key):
    app = FastAPI()
    add_routes(app, service, rollout)
    names = ["scripted", *rollout.presets.table.presets]
    app.get("/v1/models")(lambda: {"data": [{"id": name} for name in names]})

    async def guarded(scope, receive, send):
        wrong = (b"authorization", f"Bearer {key}".encode()) not in scope["headers"]
        respond = JSONResponse({}, 401) if wrong and "/v1/" in scope["path"] else app
        await respond(scope, receive, send)

    return KeyMiddleware(guarded, "", [key])


@contextlib.contextmanager
def serve(store, key, root_path, script, **options):
    """Yields the server's address, root path included, and its service."""
    config = Config(store=str(store), spare_sandboxes=2, **options).sized_for(256, CONTEXT_LENGTH)
    with (
        contextlib.closing(open_pool(byte_spec(), config, lambda: None)) as pool,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        service = ScriptedService(config, pool, script)
        rollout, metrics = Rollout(Registry(config)), Metrics("scripted", CollectorRegistry())
        rollout.start(metrics, service.vocabulary, CONTEXT_LENGTH, "scripted".__eq__)
        outer = FastAPI()
        outer.mount(root_path, _app(service, rollout, key))
        server = uvicorn.Server(uvicorn.Config(outer, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{root_path}", service
        finally:
            server.should_exit = True
            thread.join(30)
