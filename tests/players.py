"""Plays the engine for programs in a pool's shared workers, where they pose as built-in ones."""

import json
import textwrap

from tests.guests import PROMPT, eventually
from vllm_aici import protocol as p
from vllm_aici.vocabulary import Vocabulary, byte_spec

EOS = Vocabulary(byte_spec()).eos_ids[0]
FRAME = """\
import ctypes, time
import pyaici.server as aici
from vllm_aici import isolation
aici.log_level = 0
async def main():
    text = ""
{body}
    aici.set_result([text, isolation.is_shared])
aici.start(main())
"""
LETTERS = "text += await aici.gen_text(regex=aici.get_arg())\n"


def start(body, arg="[a-c][d-f][g-i]", builtin=True, salt=None):
    source = FRAME.format(body=textwrap.indent(body, "    ")).encode()
    program = p.Program("python", "main.py", source, builtin=builtin)
    return p.Start(program, arg, PROMPT, p.RequestInfo(9999, cache_salt=salt))


class Player:
    """Plays the engine for one guest: it draws the highest byte that each mask allows."""

    def __init__(self, host, guest):
        self.host, self.guest = host, guest
        self.written, self.logs, self.children = bytearray(), "", []
        self.result = self.exit = None

    def play(self, steps=10_000):
        while steps and self.exit is None:
            match message := self.host.next(self.guest):
                case p.Sample(mask):
                    token = max((t for t in range(128) if p.allows(mask, t)), default=EOS)
                    self.written.append(token)
                    self.guest.send(p.Sampled(0, [token], token))
                    steps -= 1
                case p.Splice(backtrack, tokens):
                    self.written[len(self.written) - backtrack :] = bytes(tokens)
                case p.Fork(count):
                    ids = list(range(count))
                    forks = self.guest.fork([p.Forked(i, ids) for i in ids])
                    self.children += [Player(self.host, fork) for fork in forks]
                case p.Log(text):
                    self.logs += text
                case p.SetResult():
                    self.result = json.loads(message.json)
                case p.Exit():
                    self.exit = message
        return self


def player(host, *args, **options):
    return Player(host, host.pool.spawn(start(*args, **options)))


def worker_pid(host):
    (worker,) = host.pool.workers.values()
    eventually(lambda: worker.guest.process.pid)
    return worker.guest.process.pid
