"""What the routes ask of a back end's server."""

from typing import Annotated, Any, Protocol

import msgspec
from fastapi import Request
from msgspec import Meta

from vllm_aici.api.stream import RunStream

Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


class RunRequest(msgspec.Struct):
    """`null` means the default, and unknown fields are ignored, as in AICI."""

    controller: str
    controller_arg: Any
    controller_input: Any = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    model: str | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Int64 | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    ignore_eos: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    priority: Int64 | None = None
    stream: bool | None = None


class Service(Protocol):
    def model(self, body: RunRequest) -> str:
        """The name of the model that would serve `body`."""

    async def start_run(self, run_id: str, body: RunRequest, request: Request) -> RunStream:
        """Return once the engine has accepted the run, or raise `Refusal`."""

    async def answer(self, run_id: str, ask_id: int, json: bytes) -> bool:
        """Resume an `ask`. Return whether it was open."""
