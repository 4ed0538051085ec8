"""Clients for a server that runs the plugin. They print nothing, and raise on every error.

`_Base` builds the requests and reads the replies. The two clients only carry them.
"""

import inspect
import math
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from pathlib import Path
from typing import Any, Self, TypedDict, TypeVar, Unpack
from urllib.parse import quote

import httpx
import msgspec

from pyaici.endpoint import default_url, error_message, split_url
from pyaici.errors import APIError, ControllerFailed, TransportError
from pyaici.results import EventReader, Transcript
from vllm_aici.registry.description import Description
from vllm_aici.registry.sources import read_path
from vllm_aici.registry.store import Tag
from vllm_aici.wire import AskEvent, RunResult, StreamEvent

DEFAULT_TIMEOUT_S = 600.0
# A name, or a stack: `[{"name": ..., "arg": ...}, ...]`, outermost first.
Controller = str | Sequence[dict[str, Any]]
Source = str | os.PathLike[str] | bytes
_Reply = TypeVar("_Reply")


class RunOptions(TypedDict, total=False):
    """The fields of a run. One that is `None` is left to the server."""

    input: Any  # the argument of an inline program
    prompt: str | None
    messages: Sequence[dict[str, Any]] | None
    tools: Sequence[dict[str, Any]] | None
    chat_template_kwargs: dict[str, Any] | None
    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: dict[int, float] | None
    seed: int | None
    cache_salt: str | None
    priority: int | None
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    response_format: dict[str, Any] | None
    prediction: dict[str, Any] | None
    user: str | None


class Upload(msgspec.Struct, frozen=True):
    module_id: str
    wasm_size: int
    compiled_size: int
    time: int  # milliseconds


class _Tags(msgspec.Struct):
    tags: list[Tag]


class _Deletion(msgspec.Struct):
    deleted: bool


class _Base:
    _http: httpx.Client | httpx.AsyncClient

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT_S,
    ) -> None:
        """`timeout` is the longest silence in seconds, not the longest run."""
        self.base_url, url_key = split_url(base_url or default_url())
        self._settings = base_url or default_url(), api_key, admin_key, timeout
        headers = {}
        if key := api_key or url_key or os.environ.get("AICI_API_KEY"):
            headers["authorization"] = f"Bearer {_header_value(key)}"
        if key := admin_key or os.environ.get("AICI_ADMIN_KEY"):
            headers["x-aici-admin-key"] = _header_value(key)
        try:
            self._open(
                base_url=self.base_url,
                headers=headers,
                timeout=httpx.Timeout(timeout, connect=min(timeout or 10, 10)),
                # A run holds its connection while its answers need another.
                limits=httpx.Limits(max_connections=None),
            )
        except httpx.InvalidURL as error:
            raise ValueError(f"bad server URL: {error}") from None

    @classmethod
    def like(cls, other: "_Base") -> Self:
        """A client of this kind for the same server, with the same keys."""
        return cls(*other._settings)

    def _open(self, **settings: Any) -> None:
        raise NotImplementedError

    def _get(self, path: str) -> httpx.Request:
        return self._http.build_request("GET", path)

    def _post(self, path: str, body: dict[str, Any]) -> httpx.Request:
        headers = {"content-type": "application/json"}
        return self._http.build_request(
            "POST", path, content=msgspec.json.encode(body), headers=headers
        )

    def _run(
        self, controller: Controller, arg: Any, options: RunOptions, stream: bool
    ) -> httpx.Request:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"unknown run option {min(unknown)!r}")
        check_numbers(options)
        if isinstance(controller, os.PathLike) or isinstance(arg, os.PathLike):
            raise TypeError("a run takes no path: pass the file's text to pyctrl, or upload it")
        body: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if "input" in body:
            body["controller_input"] = _as_text(body.pop("input"))
        if isinstance(controller, str):
            body |= {"controller": controller, "controller_arg": _as_text(arg)}
        elif arg != "":
            raise TypeError("in a stack, each entry has its own arg")
        else:
            body["controllers"] = list(controller)
        return self._post("run", {**body, "stream": stream})

    def _answer(self, ask: AskEvent, value: Any) -> httpx.Request:
        path = f"run/{quote(ask.run_id, safe='')}/answers"
        return self._post(path, {"ask_id": ask.ask_id, "value": value})

    def _upload(self, module: Source, filename: str, stackable: bool) -> httpx.Request:
        if not isinstance(module, bytes):
            path = Path(module)
            module, filename = read_path(path), filename or path.name
        params = {"filename": filename} | ({"stackable": "true"} if stackable else {})
        return self._http.build_request("POST", "controllers", content=module, params=params)

    def _delete(self, path: str, name: str) -> httpx.Request:
        return self._http.build_request("DELETE", f"{path}/{quote(name, safe='')}")

    def _tag(self, module_id: str, tags: Sequence[str]) -> httpx.Request:
        return self._post("controllers/tags", {"module_id": module_id, "tags": tags})

    def _describe(self, controller: str) -> httpx.Request:
        return self._get(f"controllers/describe/{quote(controller, safe='')}")

    @contextmanager
    def _translating(self) -> Iterator[None]:
        where = httpx.URL(self.base_url).copy_with(userinfo=b"")
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise TransportError(f"cannot reach the server at {where}: {error}") from error
        except httpx.TimeoutException as error:
            raise TransportError(f"timed out waiting for the server at {where}") from error
        except httpx.HTTPError as error:
            raise TransportError(f"lost the connection to {where}: {error!r}") from error
        except msgspec.DecodeError as error:
            raise TransportError(f"unexpected reply from {where}: {error}") from error


class Client(_Base):
    _http: httpx.Client

    def _open(self, **settings: Any) -> None:
        self._http = httpx.Client(**settings)

    def run(
        self,
        controller: Controller,
        arg: Any = "",
        *,
        on_ask: Callable[[Any], Any] | None = None,
        check: bool = True,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Run a controller to its end. `on_ask` gets the value of each `ask` and answers it."""
        if on_ask is None:
            result = self._send(self._run(controller, arg, options, False), RunResult)
            return checked(result, check)
        transcript = Transcript()
        with closing(self.stream(controller, arg, **options)) as events:
            for event in events:
                transcript.add(event)
                if isinstance(event, AskEvent):
                    self.answer(event, on_ask(event.value))
        return checked(transcript.result(), check)

    def stream(
        self, controller: Controller, arg: Any = "", **options: Unpack[RunOptions]
    ) -> Generator[StreamEvent, None, None]:
        """A run's events. Closing the generator ends the run."""
        request, reader = self._run(controller, arg, options, True), EventReader()
        with self._translating(), closing(self._http.send(request, stream=True)) as response:
            if response.status_code != 200:
                response.read()
                raise _refusal(response)
            for chunk in response.iter_bytes():
                yield from reader.feed(chunk)
        reader.finish()

    def answer(self, ask: AskEvent, value: Any) -> bool:
        """Answer an `ask`. False if it no longer waits: it timed out, or its fork has ended."""
        with self._translating():
            return _was_awaited(self._http.send(self._answer(ask, value)))

    def upload(self, module: Source, filename: str = "", *, stackable: bool = False) -> Upload:
        """Store a file, a folder or bytes. Source given as bytes needs a `filename`.

        `stackable` lets others put their own code in a stack with it, where they can read it.
        """
        return self._send(self._upload(module, filename, stackable), Upload)

    def tag(self, module_id: str, *tags: str) -> list[Tag]:
        return self._send(self._tag(module_id, tags), _Tags).tags

    def untag(self, tag: str) -> Tag:
        return self._send(self._delete("controllers/tags", tag), _Tags).tags[0]

    def delete(self, module: str) -> bool:
        """Delete a module that has no tags. False if it stays, since another key stored it too."""
        return self._send(self._delete("controllers", module), _Deletion).deleted

    def tags(self) -> list[Tag]:
        return self._send(self._get("controllers/tags"), _Tags).tags

    def describe(self, controller: str) -> Description:
        """A controller's help, and the fields of its argument."""
        return self._send(self._describe(controller), Description)

    def info(self) -> dict[str, Any]:
        return self._send(self._get("controllers/info"), dict)

    def presets(self) -> dict[str, Any]:
        """The `presets` in force, and as `error` why their file is not, if it is bad."""
        return self._send(self._get("controllers/presets"), dict)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, request: httpx.Request, kind: type[_Reply]) -> _Reply:
        with self._translating():
            return _decode(self._http.send(request), kind)


class AsyncClient(_Base):
    """`Client` for asyncio. `on_ask` may be a coroutine function."""

    _http: httpx.AsyncClient

    def _open(self, **settings: Any) -> None:
        self._http = httpx.AsyncClient(**settings)

    async def run(
        self,
        controller: Controller,
        arg: Any = "",
        *,
        on_ask: Callable[[Any], Any] | None = None,
        check: bool = True,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        if on_ask is None:
            result = await self._send(self._run(controller, arg, options, False), RunResult)
            return checked(result, check)
        transcript = Transcript()
        async with aclosing(self.stream(controller, arg, **options)) as events:
            async for event in events:
                transcript.add(event)
                if isinstance(event, AskEvent):
                    value = on_ask(event.value)
                    await self.answer(event, await value if inspect.isawaitable(value) else value)
        return checked(transcript.result(), check)

    async def stream(
        self, controller: Controller, arg: Any = "", **options: Unpack[RunOptions]
    ) -> AsyncGenerator[StreamEvent, None]:
        request, reader = self._run(controller, arg, options, True), EventReader()
        with self._translating():
            async with aclosing(await self._http.send(request, stream=True)) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise _refusal(response)
                async for chunk in response.aiter_bytes():
                    for event in reader.feed(chunk):
                        yield event
        reader.finish()

    async def answer(self, ask: AskEvent, value: Any) -> bool:
        with self._translating():
            return _was_awaited(await self._http.send(self._answer(ask, value)))

    async def upload(
        self, module: Source, filename: str = "", *, stackable: bool = False
    ) -> Upload:
        return await self._send(self._upload(module, filename, stackable), Upload)

    async def tag(self, module_id: str, *tags: str) -> list[Tag]:
        return (await self._send(self._tag(module_id, tags), _Tags)).tags

    async def untag(self, tag: str) -> Tag:
        return (await self._send(self._delete("controllers/tags", tag), _Tags)).tags[0]

    async def delete(self, module: str) -> bool:
        return (await self._send(self._delete("controllers", module), _Deletion)).deleted

    async def tags(self) -> list[Tag]:
        return (await self._send(self._get("controllers/tags"), _Tags)).tags

    async def describe(self, controller: str) -> Description:
        return await self._send(self._describe(controller), Description)

    async def info(self) -> dict[str, Any]:
        return await self._send(self._get("controllers/info"), dict)

    async def presets(self) -> dict[str, Any]:
        return await self._send(self._get("controllers/presets"), dict)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, request: httpx.Request, kind: type[_Reply]) -> _Reply:
        with self._translating():
            return _decode(await self._http.send(request), kind)


def _header_value(key: str) -> str:
    key = key.strip()
    if not (key.isascii() and key.isprintable()):  # httpx would quote the key in its error
        raise ValueError("a key must be printable ASCII")
    return key


def check_numbers(options: Mapping[str, Any]) -> None:
    """JSON would turn these into null, which asks for the default."""
    for name, value in options.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, not {value}")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _refusal(response: httpx.Response) -> APIError:
    return APIError(error_message(response.text) or response.reason_phrase, response.status_code)


def _decode(response: httpx.Response, kind: type[_Reply]) -> _Reply:
    if response.status_code != 200:
        raise _refusal(response)
    return msgspec.json.decode(response.content, type=kind)


def _was_awaited(response: httpx.Response) -> bool:
    if not response.is_success and response.status_code != 404:
        raise _refusal(response)
    return response.is_success


def checked(result: RunResult, check: bool = True) -> RunResult:
    if check and any(fork.error for fork in result.forks):
        raise ControllerFailed(result)
    return result
