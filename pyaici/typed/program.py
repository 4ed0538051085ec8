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
from functools import cached_property, partial, update_wrapper
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

import msgspec
import pydantic

from pyaici.batches.outputs import Output
from pyaici.batches.records import Answer, Item
from pyaici.batches.runner import DEFAULT_CONCURRENCY, Engine, concurrently, run_batch
from pyaici.client import AsyncClient, Client, RunOptions, checked
from pyaici.errors import AiciError
from pyaici.results import Transcript
from pyaici.typed.dumping import dump
from pyaici.typed.modules import FILENAME, Module, check_needs
from pyaici.typed.partial import partial_result
from pyaici.typed.rollouts import Rollout, RolloutReader
from pyaici.typed.shipping import Marked, Scope, Shipment, ship
from vllm_aici import protocol, wire
from vllm_aici.registry.store import Tag

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[P, Coroutine[Any, Any, R]]
# They change what is sampled in ways that the engine does not report.
_NOT_IN_ROLLOUTS = (
    *("top_p", "top_k", "min_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_PLACES = "client", "llm"  # the options that say where it runs
_Runs = Iterator[tuple[Any, Any]]  # each tag with its run's `Transcript`, or an `AiciError`


class Options(RunOptions, total=False):
    client: Client | AsyncClient | None
    llm: Any  # a `vllm.LLM` to run on, in place of a server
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
        if program._options.get("llm") is None:
            return self._returned(program._caller(ship(self))(argument))
        ((_, run),) = program._runs(ship(self), 1, [(None, {"input": argument})], Transcript)
        if isinstance(run, AiciError):
            raise run
        return self._returned(run.result())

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
                    return self._returned(result)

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
        items = [Item(self.argument(*values)) for values in zip(*arguments, strict=True)]
        program, shipment = self.options(client=client) if client else self, ship(self)
        output = None if checkpoint is None else Output(Path(checkpoint), "jsonl")
        records: dict[int, Any] = {}
        engine, digests = program.engine(shipment, concurrency), self.digests(shipment)
        run_batch(engine, lambda: items, digests, output, progress, records.__setitem__)
        ordered = [records[index] for index in range(len(items))]
        for text in {text: None for r in ordered for text in getattr(r, "warnings", ())}:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return [r if isinstance(r, AiciError) else self._value(r.result) for r in ordered]

    def rollouts(
        self, *arguments: Iterable[Any], n: int = 1, concurrency: int = DEFAULT_CONCURRENCY
    ) -> list[Rollout]:
        """Run each input `n` times, as `map` would once, and return every fork of every run.

        The temperature is 1 unless an option sets it. A run that fails has its `error` set.
        """
        if n < 1:
            raise ValueError(f"n must be at least 1, not {n}")
        given = {name: value for name, value in self._run_options.items() if value is not None}
        if refused := [name for name in _NOT_IN_ROLLOUTS if name in given]:
            raise ValueError(f"with {refused[0]}, the probability of a sampled token is not known")
        inputs = [self.argument(*values) for values in zip(*arguments, strict=True)]

        def options(place: int, sample: int) -> dict[str, Any]:
            seed = given["seed"] + place * n + sample if "seed" in given else None
            heat = given.get("temperature", 1.0)
            return {"input": inputs[place], "seed": seed, "temperature": heat, "logprobs": 0}

        tags = [(place, sample) for place in range(len(inputs)) for sample in range(n)]
        jobs = ((tag, options(*tag)) for tag in tags)
        runs = dict(self._runs(ship(self), concurrency, jobs, RolloutReader))
        return [rollout for tag in tags for rollout in self._rollouts_of(runs[tag], *tag)]

    def _rollouts_of(self, reader: RolloutReader | AiciError, *tag: int) -> list[Rollout]:
        place, sample = tag
        if isinstance(reader, AiciError):
            return [Rollout(place, sample, error=str(reader))]
        run = reader.result()
        rollouts = [reader.rollout(fork, place, sample) for fork in run.forks]
        result, error = None, ""
        try:
            result = self._returned(run)
        except pydantic.ValidationError as invalid:
            error = f"the result does not fit its type: {invalid}"
        except AiciError:
            pass  # a fork has the error, or was cut at the limit
        for rollout in rollouts:
            rollout.result, rollout.error = result, rollout.error or error
        return rollouts

    @overload
    def stream(self, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]: ...
    @overload
    def stream(self, *args: Any, client: Client, **kwargs: Any) -> Iterator[R]: ...
    def stream(self, *args: Any, **kwargs: Any) -> Iterator[R]:
        """The result as `gen` writes it, with `None` for what is to come; last, the valid whole."""
        program = self._with_client(kwargs)
        transcript, shown = Transcript(), None
        own = {"input": self.argument(*args, **kwargs)}
        with closing(program._events(ship(self), own)) as events:
            for event in events:
                transcript.add(event)
                so_far = partial_result(self._hints["return"], transcript)
                if so_far is not None and so_far != shown:
                    yield (shown := so_far)
        yield self._returned(transcript.result())

    def _events(
        self, shipment: Shipment, own: dict[str, Any]
    ) -> Generator[wire.StreamEvent, None, None]:
        """`own` has this run's own options, and its argument as `input`."""
        client, options = self._client, self._run_options | own
        argument, on_ask = options.pop("input"), options.pop("on_ask", None)
        module = Module(client, shipment)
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
        return self._returned(result)

    def publish(self, *tags: str, client: Client | None = None) -> list[Tag]:
        """Store the program under these tags. Its argument is an object of its parameters."""
        client = (self.options(client=client) if client else self)._client
        return client.tag(Module(client, ship(self)).upload(anew=True), *tags)

    def argument(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """What the controller is sent for a call. Raises `TypeError` or `ValueError`."""
        encoded = {}
        for name, value in self._signature.bind(*args, **kwargs).arguments.items():
            adapter = self.adapters[name]
            try:
                value = adapter.validate_python(value)
            except pydantic.ValidationError as error:
                raise ValueError(f"the argument `{name}` does not fit: {error}") from None
            encoded[name] = dump(adapter, value)
        return encoded

    def engine(self, shipment: Shipment, concurrency: int) -> Engine:
        """What a batch runs its arguments on."""

        def answer(run: wire.RunResult | AiciError) -> Answer | AiciError:
            if isinstance(run, AiciError):
                return run
            try:
                self._value(result := _result_of(run))
            except (AiciError, pydantic.ValidationError) as error:
                return error if isinstance(error, AiciError) else AiciError(repr(error))
            return Answer(result, "", run.warnings, run.usage.sampled_tokens)

        def offline(inputs: Iterable[tuple[Any, Any]]) -> _Runs:
            jobs = ((tag, {"input": argument}) for tag, argument in inputs)
            for tag, run in self._runs(shipment, concurrency, jobs, Transcript):
                yield tag, run if isinstance(run, AiciError) else run.result()

        runs: Callable[[Any], _Runs] = offline
        if self._options.get("llm") is None:
            runs = partial(concurrently, self._caller(shipment), concurrency)
        return lambda inputs: ((tag, answer(run)) for tag, run in runs(inputs))

    def digests(self, shipment: Shipment) -> list[str]:
        """Those that its results may have in a batch's file.

        A higher limit changes no result that was whole, but files of format 1 count the limit in.
        """
        digests = []
        for left_out in ("on_ask", "max_tokens"), ("on_ask",):
            options = {k: v for k, v in self._run_options.items() if k not in left_out}
            data = msgspec.json.encode([shipment.fingerprint, options], order="sorted")
            digests.append(hashlib.sha256(data).hexdigest()[:12])
        return digests

    def _caller(self, shipment: Shipment) -> Callable[[Any], wire.RunResult]:
        """Upload the program, and return what runs it on an argument."""
        client = self._client
        Module(client, shipment).upload()

        def run(argument: Any) -> wire.RunResult:
            module = Module(client, shipment)
            while True:
                with module.unless_lost():
                    return client.run(module.upload(), argument, **self._run_options)

        return run

    def _runs(
        self,
        shipment: Shipment,
        concurrency: int,
        jobs: Iterable[tuple[Any, dict[str, Any]]],
        make_reader: Callable[[], Transcript],
    ) -> _Runs:
        """Each job is a tag, and what `_events` takes."""
        if (llm := self._options.get("llm")) is not None:
            from pyaici.typed.offline import Offline  # it needs vLLM

            options = self._run_options
            offline = Offline(llm, shipment, options.pop("on_ask", None))
            return offline.runs(((tag, options | own) for tag, own in jobs), make_reader)

        def read(own: dict[str, Any]) -> Transcript:
            reader = make_reader()
            for event in self._events(shipment, own):
                reader.add(event)
            return reader

        Module(self._client, shipment).upload()
        return concurrently(read, concurrency, jobs)

    def _with_client(self, kwargs: dict[str, Any]) -> "Program[P, R]":
        if "client" in kwargs and "client" not in self._signature.parameters:
            return self.options(client=kwargs.pop("client"))
        return self

    @cached_property
    def _client(self) -> Client:
        if self._options.get("llm") is not None:
            raise ValueError("this needs a server; an `llm` has `run`, `map` and `rollouts`")
        client = self._options.get("client")
        return Client.like(client) if isinstance(client, AsyncClient) else client or Client()

    @property
    def _run_options(self) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name not in _PLACES}

    @cached_property
    def _hints(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self.function, localns=dict(self.scope), include_extras=True)
        return dict.fromkeys([*self._signature.parameters, "return"], Any) | hints

    @cached_property
    def adapters(self) -> dict[str, pydantic.TypeAdapter[Any]]:
        return {name: pydantic.TypeAdapter(kind) for name, kind in self._hints.items()}

    def _value(self, result: Any) -> Any:
        return self.adapters["return"].validate_json(msgspec.json.encode(result))

    def _returned(self, run: wire.RunResult) -> Any:
        """A caller sees nothing else of the run, so say here what else went wrong in it."""
        for text in run.warnings:
            warnings.warn(text, RuntimeWarning, stacklevel=3)
        return self._value(_result_of(run))


def _result_of(run: wire.RunResult) -> Any:
    if checked(run).result is None and any(fork.finish_reason == "length" for fork in run.forks):
        length = max(len(fork.token_ids) for fork in run.forks)
        raise AiciError(
            f"the program ran out of tokens, and gave no result after {length} with its prompt; "
            "see max_tokens and the model's context"
        )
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
