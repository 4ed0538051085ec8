"""Runs on a `vllm.LLM` in this process. They are those of `/v1/run`, with no server between."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from pyaici.client import check_numbers
from pyaici.errors import AiciError, APIError
from pyaici.results import Transcript as Reader
from pyaici.typed.modules import check_needs
from pyaici.typed.shipping import Shipment
from vllm_aici import wire
from vllm_aici.api.auth import current_caller
from vllm_aici.api.service import RunRequest, run_spec
from vllm_aici.backends.vllm.api_server import frontend
from vllm_aici.backends.vllm.api_server.service import carrier_params
from vllm_aici.backends.vllm.setup import tokenizer_spec
from vllm_aici.controller.chat import render_chat
from vllm_aici.core.conversation import pack_conversation
from vllm_aici.core.events import Report
from vllm_aici.core.transcript import Transcript
from vllm_aici.errors import Refusal
from vllm_aici.vocabulary import Vocabulary

# Enough to keep vLLM's batches full. A checkpoint gets its results after each such part.
_RUNS_AT_ONCE = 2048

_vocabularies: WeakKeyDictionary[Any, Vocabulary] = WeakKeyDictionary()
_decode = msgspec.msgpack.Decoder(Report).decode


class Offline:
    def __init__(self, llm: Any, shipment: Shipment, on_ask: Callable[[Any], Any] | None) -> None:
        self._llm, self._engine = llm, llm.llm_engine
        if (plugin := getattr(self._engine.input_processor, "aici", None)) is None:
            raise ValueError('this LLM lacks the plugin; give it additional_config={"aici": {}}')
        allowed = plugin.registry.config.allowed_imports
        check_needs(shipment, allowed, "give the LLM the plugin's option allow_import: ")
        if llm not in _vocabularies:
            _vocabularies[llm] = Vocabulary(tokenizer_spec(self._engine.vllm_config))
        self._vocabulary = _vocabularies[llm]
        self._stacks, self._presets = plugin.stacks, plugin.presets.table
        self._source = shipment.source
        self._on_ask = on_ask

    def runs(
        self, inputs: Iterable[tuple[Any, dict[str, Any]]], make_reader: Callable[[], Reader]
    ) -> Iterator[tuple[Any, Reader | AiciError]]:
        """Each input is a tag, and a run's options with the program's argument as `input`."""
        inputs = iter(inputs)
        while part := list(itertools.islice(inputs, _RUNS_AT_ONCE)):
            started: list[tuple[Any, _Run]] = []
            for tag, options in part:
                try:
                    started.append((tag, self._prepare(options, make_reader())))
                except Refusal as refusal:
                    yield tag, APIError(str(refusal), refusal.status)
            yield from zip(
                [tag for tag, _ in started], self._generate([r for _, r in started]), strict=True
            )

    def _prepare(self, options: dict[str, Any], reader: Reader) -> "_Run":
        check_numbers(options)
        fields = {"controller": "pyctrl", "controller_arg": self._source, **options}
        fields |= {"controller_input": fields.pop("input"), "stream": bool(self._on_ask)}
        try:
            body = msgspec.json.decode(msgspec.json.encode(fields), type=RunRequest)
        except msgspec.ValidationError as error:
            raise ValueError(f"bad run option: {error}") from None
        preset = self._presets.assign(body.model, body.user).enforced
        spec = run_spec(self._stacks, f"run-{uuid.uuid4()}", body, preset, current_caller.get())
        if body.priority or (body.model and body.model not in self._presets.presets):
            raise ValueError("an adapter or a priority needs a server")
        vocabulary = self._vocabulary
        if body.messages is not None:
            kwargs = body.chat_template_kwargs
            prompt = render_chat(vocabulary, body.messages, body.tools, kwargs=kwargs)
        else:
            prompt = vocabulary.tokenize_prompt(body.prompt or "")
        conversation = pack_conversation(body.messages, body.tools)
        spec = replace(spec, empty_prompt=not prompt, patient=True, conversation=conversation)
        length = self._engine.model_config.max_model_len
        params = carrier_params(body, spec, max(1, len(prompt)), length, vocabulary.size)
        # vLLM refuses an empty prompt, even for a request that it never runs.
        rendered: dict[str, Any] = {"prompt_token_ids": prompt or vocabulary.tokenize(" ")}
        if body.cache_salt:
            rendered["cache_salt"] = body.cache_salt
        transcript = Transcript(spec.run_id, prompt, vocabulary)
        return _Run(spec.run_id, rendered, params, transcript, reader, self._answer)

    def _generate(self, runs: "list[_Run]") -> list[Reader | AiciError]:
        frontend.report_readers.update((run.id, run.take) for run in runs)
        try:
            prompts, params = [run.prompt for run in runs], [run.params for run in runs]
            outputs = self._llm.generate(prompts, params, use_tqdm=False) if runs else []
        finally:
            for run in runs:
                del frontend.report_readers[run.id]
        causes = (
            output.outputs[0].stop_reason or "the engine aborted the run" for output in outputs
        )
        return [
            run.error or (run.reader if run.is_done else AiciError(str(cause)))
            for run, cause in zip(runs, causes, strict=True)
        ]

    def _answer(self, ask: wire.AskEvent) -> AiciError | None:
        """A tool that raises fails its own run, whose `ask` then times out at once."""
        assert self._on_ask is not None
        json, failure = None, None
        try:
            json = msgspec.json.encode(self._on_ask(ask.value))
        except Exception as error:
            failure = AiciError(repr(error))
        client = self._engine.engine_core
        if core := getattr(client, "engine_core", None):  # it is in this process
            core.aici_answer(ask.run_id, ask.ask_id, json)
        else:
            client.call_utility("aici_answer", ask.run_id, ask.ask_id, json)
        return failure


class _Run(msgspec.Struct):
    id: str
    prompt: dict[str, Any]
    params: Any
    transcript: Transcript
    reader: Reader
    answer: Callable[[wire.AskEvent], AiciError | None]
    is_done: bool = False
    error: AiciError | None = None

    def take(self, encoded: bytes) -> None:
        report = _decode(encoded)
        self.is_done = report.done
        for event in self.transcript.add(report):
            self.reader.add(event)
            if isinstance(event, wire.AskEvent):
                failure = self.answer(event)
                self.error = self.error or failure
