"""`@pyaici.program`: an async function that runs inside the server."""

import asyncio
import hashlib
import inspect
import os
import sys
import typing
import warnings
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property, update_wrapper
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

import msgspec
import pydantic

from pyaici.client import AsyncClient, Client, RunOptions, checked
from pyaici.errors import AiciError
from pyaici.results import Transcript
from pyaici.typed.batch import DEFAULT_CONCURRENCY, run_batch
from pyaici.typed.modules import FILENAME, Module, check_needs
from pyaici.typed.partial import partial_result
from pyaici.typed.shipping import Marked, Scope, Shipment, ship
from vllm_aici import protocol, wire
from vllm_aici.registry.store import Tag

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[P, Coroutine[Any, Any, R]]


class Options(RunOptions, total=False):
    client: Client | AsyncClient | None
    on_ask: Callable[[Any], Any] | None


class Program(Marked, Generic[P, R]):
    """Inside another program, call and await it. Outside, use `run` or one of its kin."""

    def __init__(self, function: Function[P, R], scope: Scope, options: Options) -> None:
        if not inspect.iscoroutinefunction(function):
            raise TypeError("a program is defined with `async def`")
        self._signature = inspect.signature(function)
        for name, parameter in self._signature.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"a program's arguments travel by name, which `{name}` does not")
        if unknown := options.keys() - (Options.__optional_keys__ - {"input"}):
            raise TypeError(f"unknown run option {min(unknown)!r}")
        update_wrapper(self, function)
        self.function, self.scope, self._options = function, scope, options

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        return self.function(*args, **kwargs)

    def options(self, **options: Unpack[Options]) -> "Program[P, R]":
        """The same program with other options, such as `client`, `max_tokens` or `on_ask`."""
        return Program(self.function, self.scope, {**self._options, **options})

    @overload
    def run(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def run(self, *args: Any, client: Client, **kwargs: Any) -> R: ...
    def run(self, *args: Any, **kwargs: Any) -> R:
        program = self._with_client(kwargs)
        argument = self.argument(*args, **kwargs)
        return self._value(program.runner(ship(self))(argument))

    @overload
    async def arun(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    async def arun(self, *args: Any, client: Client | AsyncClient, **kwargs: Any) -> R: ...
    async def arun(self, *args: Any, **kwargs: Any) -> R:
        program = self._with_client(kwargs)
        argument, client = self.argument(*args, **kwargs), program._client
        module = Module(client, ship(self))
        async with AsyncClient.like(client) as own:
            while True:
                module_id = await asyncio.to_thread(module.upload)
                with module.unless_lost():
                    result = await own.run(module_id, argument, **program._run_options)
                    return self._value(_returned(result))

    def map(
        self,
        *arguments: Iterable[Any],
        concurrency: int = DEFAULT_CONCURRENCY,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
        client: Client | None = None,
    ) -> list[R | AiciError]:
        """A run for each item, or with several iterables each tuple of them, in order.

        A run that fails leaves its error in the list. With `checkpoint`, results are kept in that
        file, and a second call runs only what is missing. `progress` shows on a terminal.
        """
        inputs = [self.argument(*values) for values in zip(*arguments, strict=True)]
        shipment = ship(self)
        run = (self.options(client=client) if client else self).runner(shipment)

        def call(argument: Any) -> tuple[Any, str]:
            self._value(result := run(argument))  # one that does not fit is a failure
            return result, ""

        path = None if checkpoint is None else Path(checkpoint)
        records = run_batch(call, inputs, self.digest(shipment), concurrency, path, progress)
        return [r if isinstance(r, AiciError) else self._value(r.result) for r in records]

    @overload
    def stream(self, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]: ...
    @overload
    def stream(self, *args: Any, client: Client, **kwargs: Any) -> Iterator[R]: ...
    def stream(self, *args: Any, **kwargs: Any) -> Iterator[R]:
        """The result as `gen` writes it, with `None` for what is to come; last, the valid whole."""
        program = self._with_client(kwargs)
        transcript, shown = Transcript(), None
        with closing(program._events(self.argument(*args, **kwargs))) as events:
            for event in events:
                transcript.add(event)
                partial = partial_result(self._hints["return"], transcript)
                if partial is not None and partial != shown:
                    yield (shown := partial)
        yield self._value(_returned(transcript.result()))

    def _events(self, argument: Any) -> Generator[wire.StreamEvent, None, None]:
        client, options = self._client, self._run_options
        on_ask, module = options.pop("on_ask", None), Module(client, ship(self))
        while True:
            events = client.stream(module.upload(), argument, **options)
            with module.unless_lost(), closing(events):
                for event in events:
                    if isinstance(event, wire.AskEvent):
                        if on_ask is None:
                            raise AiciError("the program asks its client; give it `on_ask`")
                        client.answer(event, on_ask(event.value))
                    yield event
                return

    def test(self, *args: Any, **kwargs: Any) -> R:
        """Run here, with no server. Keywords that are not arguments go to `pyaici.testing.run`."""
        from pyaici import testing  # slow to import

        local = {k: kwargs.pop(k) for k in list(kwargs) if k not in self._signature.parameters}
        options = self._run_options
        options["answer"] = options.pop("on_ask", None)
        known = inspect.signature(testing.run).parameters.keys() - {"model"}
        options = {name: value for name, value in options.items() if name in known} | local
        shipment = ship(self)
        check_needs(shipment, options.get("allow_import", "").split(","), "pass allow_import=")
        program = protocol.Program("python", FILENAME, shipment.source.encode())
        result = testing.run(program, arg=self.argument(*args, **kwargs), **options)
        return self._value(_returned(result))

    def publish(self, *tags: str, client: Client | None = None) -> list[Tag]:
        """Store the program under these tags. Its argument is an object of its parameters."""
        client = (self.options(client=client) if client else self)._client
        return client.tag(Module(client, ship(self)).upload(anew=True), *tags)

    def argument(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """What the controller is sent for a call. Raises `TypeError` or `ValueError`."""
        encoded = {}
        for name, value in self._signature.bind(*args, **kwargs).arguments.items():
            adapter = self._adapters[name]
            try:
                value = adapter.validate_python(value)
            except pydantic.ValidationError as error:
                raise ValueError(f"the argument `{name}` does not fit: {error}") from None
            encoded[name] = adapter.dump_python(value, mode="json", by_alias=True, round_trip=True)
        return encoded

    def runner(self, shipment: Shipment) -> Callable[[Any], Any]:
        """Upload the program, and return what runs it on an `argument`, for its result as JSON."""
        client = self._client
        Module(client, shipment).upload()

        def run(argument: Any) -> Any:
            module = Module(client, shipment)
            while True:
                with module.unless_lost():
                    return _returned(client.run(module.upload(), argument, **self._run_options))

        return run

    def digest(self, shipment: Shipment) -> str:
        options = {k: v for k, v in self._run_options.items() if k != "on_ask"}
        data = msgspec.json.encode([shipment.fingerprint, options], order="sorted")
        return hashlib.sha256(data).hexdigest()[:12]

    def _with_client(self, kwargs: dict[str, Any]) -> "Program[P, R]":
        if "client" in kwargs and "client" not in self._signature.parameters:
            return self.options(client=kwargs.pop("client"))
        return self

    @cached_property
    def _client(self) -> Client:
        client = self._options.get("client")
        return Client.like(client) if isinstance(client, AsyncClient) else client or Client()

    @property
    def _run_options(self) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name != "client"}

    @cached_property
    def _hints(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self.function, localns=dict(self.scope), include_extras=True)
        return dict.fromkeys([*self._signature.parameters, "return"], Any) | hints

    @cached_property
    def _adapters(self) -> dict[str, pydantic.TypeAdapter[Any]]:
        return {name: pydantic.TypeAdapter(kind) for name, kind in self._hints.items()}

    def _value(self, result: Any) -> Any:
        return self._adapters["return"].validate_json(msgspec.json.encode(result))


def _returned(run: wire.RunResult) -> Any:
    """A caller sees nothing else of the run, so say here what else went wrong in it."""
    for text in run.warnings:
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    if checked(run).result is None and any(fork.finish_reason == "length" for fork in run.forks):
        raise AiciError("the program ran out of tokens, and gave no result; see max_tokens")
    return run.result


@overload
def program(function: Function[P, R], /) -> Program[P, R]: ...
@overload
def program(**options: Unpack[Options]) -> Callable[[Function[P, R]], Program[P, R]]: ...
def program(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Make an async function a controller, with typed arguments and a typed result."""
    frame = sys._getframe(1)
    # Classes that were defined in a function can be found by name only there.
    scope = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
    if function is None:
        return lambda function: Program(function, scope, options)
    return Program(function, scope, options)


program.makes_programs = True  # type: ignore[attr-defined]  # so that it is not shipped
