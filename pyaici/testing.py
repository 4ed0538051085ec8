"""Run a controller with no server and no vLLM, against a scripted model or a GGUF file.

    result = pyaici.testing.run(source, prompt="2 + 2 =", script=" 4")
    assert result.forks[0].text == " 4"

The runtimes, constraints and limits are the server's own. On Linux so is the sandbox.
"""

import atexit
import functools
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from pyaici.client import checked
from vllm_aici import wire
from vllm_aici.backends.scripted import Script, ScriptedModel
from vllm_aici.config import Config
from vllm_aici.controller.chat import render_chat
from vllm_aici.core.context import Context
from vllm_aici.core.conversation import pack_conversation
from vllm_aici.core.events import RunSpec
from vllm_aici.core.run import Run
from vllm_aici.core.transcript import Transcript
from vllm_aici.host.backend import Model
from vllm_aici.host.loop import Host
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.protocol import MAX_TEMPERATURE, Entry, Language, Program, ReplyOptions, RequestInfo
from vllm_aici.registry import Registry, as_text
from vllm_aici.registry.formats import reply_format
from vllm_aici.registry.sources import LANGUAGES
from vllm_aici.registry.stacks import Item, Resolved, Stacks
from vllm_aici.sandbox.base import Pool
from vllm_aici.sandbox.host import open_pool, open_portable_pool
from vllm_aici.sandbox.launch import has_jail
from vllm_aici.vocabulary import TokenizerSpec, Vocabulary, byte_spec, load_spec

CONTEXT_LENGTH = 8192
_LANGUAGES: dict[str, Language] = {**LANGUAGES, ".wasm": "wasm"}


class LocalResult(wire.RunResult):
    trace: list[wire.RunDelta] = msgspec.field(default_factory=list)  # as a stream would have it
    reply: str = ""  # what an OpenAI client would get


def run(
    program: str | Path | Program | Sequence[Mapping[str, Any]],
    *,
    arg: Any = "",
    prompt: str = "",
    messages: Sequence[Mapping[str, Any]] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_parser: str | None = None,
    tokenizer: str | Path | TokenizerSpec | None = None,
    script: Script = None,
    model: str | Path | None = None,
    max_tokens: int | None = None,
    temperature: float = 0.0,
    seed: int | None = None,
    response_format: Mapping[str, Any] | None = None,
    answer: Callable[[Any], Any] | None = None,
    openai: bool = False,
    check: bool = False,
    **options: Any,
) -> LocalResult:
    """Run `program`: Python source, a name such as "json", or a .py, .js, .json or .wasm path.

    A list is a stack, as in a request's `controllers`. Its names may be any of those four.

    Args:
        arg: What `get_arg` returns. Anything but a string is written as JSON.
        messages: A chat, in place of `prompt`.
        tools: The request's, as in chat completions.
        tool_parser: vLLM's name for the format of calls. With `tools` it is "hermes" by default.
        tokenizer: A Hugging Face name or a path. Without one, each byte is a token.
        script: The text that the model wants after the prompt, forced text included, or a
            function from the tokens so far to the next token's logits.
        model: A GGUF file, in place of `tokenizer` and `script`. It needs the `llama` extra.
        answer: Answers `ask`. Without it `ask` raises, as it does without a stream.
        openai: Fail a backtrack into settled text or the prompt, as those endpoints do.
        check: Raise `ControllerFailed` if a fork fails, as `Client.run` does.
        options: The server's options, such as `max_forks`.
    """
    if not 0 <= temperature <= MAX_TEMPERATURE:
        raise ValueError(f"temperature must be from 0 to {MAX_TEMPERATURE}, not {temperature}")
    if max_tokens is not None and max_tokens < 1:
        raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")
    if messages is not None and prompt:
        raise ValueError("give prompt or messages, not both")
    config = Config.parse({"spare_sandboxes": 2, **options})
    if model is not None and (tokenizer is not None or script is not None):
        raise ValueError("a model brings its own tokenizer, and takes no script")
    real, length = _load_gguf(Path(model).resolve()) if model else (None, CONTEXT_LENGTH)
    config = config.sized_for(max_num_seqs=256, max_model_len=length)
    if not isinstance(tokenizer, TokenizerSpec):
        tokenizer = _gguf_spec(Path(model).resolve()) if model else _spec(tokenizer)
    tool_parser = tool_parser or tokenizer.tool_parser or ("hermes" if tools else None)
    vocabulary, pool = _sandbox(msgspec.structs.replace(tokenizer, tool_parser=tool_parser), config)
    if messages is None:
        tokens = vocabulary.tokenize_prompt(prompt)
    else:
        tokens = render_chat(vocabulary, messages, tools)
    if len(tokens) >= length:
        raise ValueError(f"a prompt of {len(tokens)} tokens fills the context of {length}")
    request = RequestInfo(max_tokens or length - len(tokens), temperature, seed=seed)
    if isinstance(program, str | Path | Program):
        program = [{"name": program, "arg": arg}]
    elif arg != "":
        raise ValueError("in a stack, each entry has its own arg")
    entries = [entry for item in program for entry in _load(config, **item)]
    first, arg, stack = Resolved(entries).arranged(ReplyOptions(reply_format(response_format)))
    spec = RunSpec(first, arg, "run-local", reply=openai, can_ask=answer is not None, stack=stack)
    spec = msgspec.structs.replace(spec, conversation=pack_conversation(messages, tools))
    supervisor = Supervisor(Context(config, vocabulary, length), pool, wake=lambda: None)
    local = Run(supervisor.context, spec, tokens, request)
    backend = real or ScriptedModel(vocabulary, script)
    host = Host(supervisor, backend)
    transcript = Transcript(spec.run_id, tokens, vocabulary)
    trace, reply = [], []

    host.submit(local)
    try:
        while not local.done:
            host.turn(backend)
            reply += local.release()
            supervisor.act(local)
            for event in transcript.add(local.report()):
                if isinstance(event, wire.RunDelta):
                    trace.append(event)
                elif answer:
                    supervisor.answer(local, event.ask_id, msgspec.json.encode(answer(event.value)))
    finally:
        host.remove(local)
    result = transcript.result(Path(model).stem if model else "scripted")
    checked(result, check)
    if openai:
        text = vocabulary.detokenize(reply).decode(errors="replace")
    else:
        text = next((fork.text for fork in result.forks if fork.finish_reason != "abort"), "")
    return LocalResult(**msgspec.structs.asdict(result), trace=trace, reply=text)


def _load(
    config: Config, name: str | Path | Program, arg: Any = "", input: Any = None
) -> list[Entry]:
    if isinstance(name, str):
        if re.fullmatch(r"[A-Za-z0-9][\w.-]*", name) and not keyword.iskeyword(name):
            return Stacks(Registry(config)).resolve([Item(name, arg, input)]).entries
        name = Program("python", "main.py", name.encode())
    elif isinstance(name, Path):
        name = Program(_LANGUAGES.get(name.suffix.lower(), "python"), name.name, name.read_bytes())
    if input is not None:
        raise ValueError("only pyctrl and jsctrl take an input; give this entry an arg")
    return [Entry(msgspec.structs.replace(name, name=name.name or name.filename), as_text(arg))]


@functools.cache
def _spec(tokenizer: str | Path | None) -> TokenizerSpec:
    return byte_spec() if tokenizer is None else load_spec(str(tokenizer))


@functools.lru_cache(maxsize=1)
def _load_gguf(path: Path) -> tuple[Model, int]:
    """With its context length. It stays loaded, cache and all, for the next run."""
    from vllm_aici.backends.llamacpp.model import LlamaModel
    from vllm_aici.backends.llamacpp.native import Llama
    from vllm_aici.backends.llamacpp.options import LlamaOptions

    llama = Llama(path, LlamaOptions(ctx_size=CONTEXT_LENGTH))
    return LlamaModel(llama), llama.max_model_len


@functools.cache
def _gguf_spec(path: Path) -> TokenizerSpec:
    from vllm_aici.vocabulary.gguf import GgufTokenizer

    return GgufTokenizer(path).spec()


_open: dict[bytes, tuple[Vocabulary, Pool]] = {}
_MAX_OPEN = 4


def _sandbox(spec: TokenizerSpec, config: Config) -> tuple[Vocabulary, Pool]:
    """Reuse a recent pool, since starting one takes far longer than a run does."""
    key = msgspec.msgpack.encode((spec, config))
    _open[key] = _open.pop(key) if key in _open else (Vocabulary(spec), _open_pool(spec, config))
    if len(_open) > _MAX_OPEN:
        _open.pop(next(iter(_open)))[1].close()
    return _open[key]


def _open_pool(spec: TokenizerSpec, config: Config) -> Pool:
    if has_jail():
        return open_pool(spec, config, lambda: None)
    return open_portable_pool(spec, config)


@atexit.register
def _close_pools() -> None:
    while _open:
        _open.popitem()[1][1].close()
