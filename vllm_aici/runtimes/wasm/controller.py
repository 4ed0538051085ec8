"""A Wasm module as the callbacks of AICI's step contract."""

import contextlib
from typing import TypeVar

import msgspec
from msgspec import Struct

from vllm_aici.controller.callbacks import Branch, Taken, drive
from vllm_aici.controller.checks import check_tokens
from vllm_aici.controller.session import Session
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Count, Program, Splice, Token
from vllm_aici.runtimes.wasm import compiler
from vllm_aici.runtimes.wasm.host import Host
from vllm_aici.runtimes.wasm.instance import Instance
from vllm_aici.vocabulary import Vocabulary

Result = TypeVar("Result")


class _Prompt(Struct):
    prompt: list[Token]


class _Splice(Struct):
    backtrack: Count
    ff_tokens: list[Token]
    when_sampled: list[Token] = []


class _Branch(Struct):
    sample_mask: Count | None = None
    temperature: float | None = None
    splices: list[_Splice] = []


class _MidProcessResult(Struct):
    branches: list[_Branch]


def preload(vocabulary: Vocabulary) -> None:
    compiler.engine()


def run(session: Session, program: Program) -> None:
    session.begin()
    host = Host(session.link)
    instance = Instance(compiler.load(program.source), host)
    try:
        controller = _Controller(instance, host)
        session.undo_heal()
        if (prompt := controller.init_prompt(session.tokens[:])) != session.tokens[:]:
            session.set_prompt(check_tokens(session.link, prompt))
        drive(session, controller.mid_process)
    except (ValueError, RuntimeError) as error:
        # Its answer broke the protocol, or a ban left it no token. Let it log where it stands.
        if "aici_panic" in instance.exports:
            with contextlib.suppress(ControllerError):
                instance.call("aici_panic")
        raise ControllerError(str(error)) from None


class _Controller:
    def __init__(self, instance: Instance, host: Host) -> None:
        self._instance = instance
        self._host = host
        instance.call("aici_init")
        self._handle = instance.call("aici_create")

    def init_prompt(self, prompt: list[int]) -> list[int]:
        return self._call("aici_init_prompt", _Prompt(prompt), _Prompt).prompt

    def mid_process(self, taken: Taken, fork_group: list[int]) -> list[Branch]:
        argument = {**msgspec.structs.asdict(taken), "fork_group": fork_group}
        return [
            Branch(
                self._mask(branch.sample_mask),
                [Splice(s.backtrack, s.ff_tokens, s.when_sampled) for s in branch.splices],
                branch.temperature,
            )
            for branch in self._call("aici_mid_process", argument, _MidProcessResult).branches
        ]

    def _call(self, name: str, argument: object, result_type: type[Result]) -> Result:
        self._host.begin_call(argument)
        self._instance.call(name, self._handle)
        if self._host.result is None:
            raise ValueError(f"{name} did not call aici_host_return_process_result")
        try:
            return msgspec.json.decode(self._host.result, type=result_type)
        except msgspec.DecodeError as error:
            raise ValueError(f"invalid result of {name}: {error}") from None

    def _mask(self, handle: int | None) -> bytes | None:
        if handle is not None and handle >= len(self._host.masks):
            raise ValueError(f"sample_mask {handle} is not a handle from this call")
        return None if handle is None else self._host.masks[handle]
