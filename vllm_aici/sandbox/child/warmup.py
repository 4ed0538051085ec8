"""A program of our own that the zygote runs, so that no guest does anything for the first time.

Libraries build tables on first use, and Python rewrites code that has run a few times. Done in a
guest, each of these costs time and a copy of the pages.
"""

import linecache
import sys

from vllm_aici import protocol as p
from vllm_aici.config import Config
from vllm_aici.controller import session
from vllm_aici.controller.api.driver import AiciAsync
from vllm_aici.runtimes import main as runtimes
from vllm_aici.sandbox import frames
from vllm_aici.sandbox.child.channel import StreamChannel
from vllm_aici.vocabulary import Vocabulary

_ROUNDS = 12
_SOURCE = b"""\
import json
import pydantic
import pyaici.server as aici

class Item(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=9)
    sizes: list[int | None]

pydantic.TypeAdapter(Item).json_schema()
Item.model_validate_json('{"name": "a", "sizes": [1]}').model_dump(mode="json")

class Step(aici.NextToken):
    def mid_process(self):
        return aici.MidProcessResult.bias(aici.all_tokens())

async def main():
    await aici.FixedTokens("One, two: ")
    await aici.gen_text(regex="( [a-z]+[,.]?)+", max_tokens=3)
    await aici.gen_text(json=json.loads(aici.get_arg()), max_tokens=8)
    await aici.gen_text(stop_at="\\n", max_tokens=1)
    await Step()
    await aici.fork(2)
    aici.set_result(await aici.gather(aici.get_tokens()[-1]))

aici.start(main())
"""
_SCHEMA = """{"type": "object", "required": ["a", "b"],
    "properties": {"a": {"enum": ["x", true]}, "b": {"type": "string", "maxLength": 2}}}"""
_PROGRAM = p.Program("python", "<warm-up>", _SOURCE)


class _Prompter(StreamChannel):
    """Plays the host. It draws the highest token that each mask allows."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(Config())
        self.error = ""
        self._text_tokens = int.from_bytes(vocabulary.text_mask, "little")
        self._reply: p.HostMessage = p.Start(_PROGRAM, _SCHEMA, b"", p.RequestInfo(1000))

    def read(self) -> bytes:
        return frames.encode(self._reply)

    def write(self, data: bytearray) -> int:
        splitter = frames.Splitter()
        splitter.buffer += data
        while (body := splitter.take()) is not None:
            match frames.decode_guest(body):
                case p.Sample(bytes(mask)):
                    token = (int.from_bytes(mask, "little") & self._text_tokens).bit_length() - 1
                    self._reply = p.Sampled(0, [token], token)
                case p.Fork():
                    self._reply = p.Forked(1, [0, 1])
                case p.Gather(json):
                    self._reply = p.Gathered({1: json})
                case p.Exit(error):
                    self.error = error
        return len(data)

    def begin(self, start: p.Start) -> p.Start:
        return start


def warm_up(vocabulary: Vocabulary) -> str:
    """Return the program's error, if any. An odd vocabulary may be unable to spell its text."""
    main = sys.modules["__main__"]
    for _ in range(_ROUNDS):
        prompter = _Prompter(vocabulary)
        runtimes.serve(prompter, vocabulary)
    sys.modules["__main__"] = main
    linecache.cache.pop(_PROGRAM.filename, None)
    AiciAsync.instance = None
    session.swap_session(None)
    return prompter.error
