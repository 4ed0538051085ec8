"""What a request says about its run."""

from typing import Literal

from vllm_aici.protocol.base import Language, Value


class Program(Value, frozen=True):
    """Code to run: inline `source`, or a file of the registry that the host hands over.

    `filename` appears in tracebacks. If it ends in `.zip`, the code is an archive with `main.py`
    or `main.js` at its top.
    """

    language: Language
    filename: str
    source: bytes = b""
    path: str = ""
    builtin: bool = False  # our own code, which may share a process with other runs
    name: str = ""  # what the request called it
    stands_in: bool = False  # the request named no controller, so errors name none


class Entry(Value, frozen=True):
    """One controller of a stack."""

    program: Program
    arg: str = ""


class Format(Value, frozen=True):
    """The grammar that a request sets for its reply."""

    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    source: str  # JSON text, but for a regex or a grammar
    name: str = "response_format"  # the request's field, for errors
    whitespace: bool | str = True  # between the parts of JSON: any, none, or this regex
    guidance: bool = False  # with no controller, vLLM would enforce it with llguidance


class ReplyOptions(Value, frozen=True):
    """What a request asks of its reply, whichever controllers it has."""

    format: Format | None = None
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    min_tokens: int = 0
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] = []
    logprobs: int | None = None  # how many alternatives to list with each token
    keep_stop: bool = True  # the server itself cuts the reply at a stop string
    shows_special_tokens: bool = False  # their names are in the text, where a stop can match them


class Stack(Value, frozen=True):
    """What lies inside a run's outermost controller."""

    inner: list[Entry] = []  # their code is always in `source`
    options: ReplyOptions = ReplyOptions()
    preset: str = ""
    private: int = 0  # this many entries, from the outermost on, are the preset's

    def name_of(self, outermost: Program, depth: int) -> str:
        if depth < self.private:
            return f"the preset {self.preset}"
        program = self.inner[depth - 1].program if depth else outermost
        return "the request" if program.stands_in else program.name or program.filename

    def names(self, outermost: Program | None, depth: int = 0) -> list[str]:
        """For errors: the entries from `depth` on, and then the reply's format."""
        if outermost and outermost.stands_in and self.options.format:
            outermost = None
        depths = range(depth, 1 + len(self.inner))
        names = [self.name_of(outermost, each) for each in depths] if outermost else []
        return [*dict.fromkeys(names), *([self.options.format.name] if self.options.format else [])]


class RequestInfo(Value, frozen=True):
    """The request's own values."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    cache_salt: str | None = None


class ChatFormat(Value, frozen=True):
    """What the server knows of the request's chat."""

    template_kwargs: bytes = b"{}"  # JSON
    thinks: bool = False  # its reasoning parser expects the reply to begin with thinking
    grammar_thinks: bool = False  # the request's own grammar applies from the reply's first token


class Conversation(Value, frozen=True):
    """A chat request's fields as JSON, in the form of chat completions.

    They can be long and few controllers read them, so the host keeps them until one asks.
    """

    messages: bytes = b"[]"
    tools: bytes = b"[]"
    tool_choice: bytes = b"null"
