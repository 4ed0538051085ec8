"""What lib/ may call beside the functions of `pyaici.server`."""

import json
import random
import sys
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from vllm_aici.controller import api as aici
from vllm_aici.controller.api.decoding.formulas import observe_at, set_logits_at
from vllm_aici.controller.session import current
from vllm_aici.generation.constraints import allowed_by
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.vocabulary import Part

Hook = Callable[..., Any]


class _NextToken(aici.NextToken):
    """A JavaScript `NextToken`."""

    def __init__(self, mid_process: Hook, post_process: Hook, is_fixed: bool) -> None:
        self._mid_process = mid_process
        self._post_process = post_process
        self._is_fixed = is_fixed

    def mid_process(self) -> aici.MidProcessResult:
        branches, skip = self._mid_process()
        return aici.MidProcessResult.skip() if skip else aici.MidProcessResult(_branches(branches))

    def post_process(self, backtrack: int, tokens: list[int]) -> None:
        self._post_process(backtrack, tokens, self.finished)

    def is_fixed(self) -> bool:
        return self._is_fixed


class _Constraint(aici.Constraint):
    """A constraint written in JavaScript."""

    def __init__(self, call: Hook) -> None:
        self._call = call

    def eos_allowed(self) -> bool:
        return bool(self._call("eosAllowed"))

    def eos_forced(self) -> bool:
        return bool(self._call("eosForced"))

    def token_allowed(self, token: int) -> bool:
        return bool(self._call("tokenAllowed", token))

    def append_token(self, token: int) -> None:
        self._call("appendToken", token)

    def allow_tokens(self, ts: TokenSet) -> None:
        ts.bits[:] = self._call("allowTokens", ts).bits


def _constraint(constraint: Any) -> Any:
    return _Constraint(constraint) if callable(constraint) else constraint


def _gen_options(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"constraint": _constraint(options.get("constraint"))}


def _branches(branches: list[dict[str, Any]]) -> list[aici.Branch]:
    return [
        aici.Branch(
            sample_mask=branch.get("sampleMask"),
            splices=[
                aici.Splice(
                    when_sampled=splice.get("whenSampled", ()),
                    backtrack=splice.get("backtrack", 0),
                    ff_tokens=splice.get("ffTokens", ()),
                )
                for splice in branch.get("splices", ())
            ],
        )
        for branch in branches
    ]


async def _awaited(step: Awaitable[object]) -> object:
    """The bridge finishes a coroutine, and would hand any other awaitable over as an object."""
    return await step


async def _as_json(call: Awaitable[object]) -> str:
    """Someone else's JSON goes back as text, so that nothing in it can pass for a tagged value."""
    return json.dumps(await call)


def _fixed_splice(fixed: aici.FixedTokens) -> tuple[int, list[int]]:
    (splice,) = fixed.mid_process().branches[0].splices
    return splice.backtrack, splice.ff_tokens


def _get_json(target: object, name: str) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, aici.Call):
            return {key: getattr(value, key) for key in ("name", "arguments", "raw", "start")}
        return [*map(plain, value)] if name == "calls" and isinstance(value, list) else value

    return json.dumps(plain(getattr(target, name)))


def _watch(judge: Hook, **options: Any) -> aici.watch:
    def callback(reply: aici.Reply) -> object:
        if (verdict := judge(reply)) is None:
            return None
        kind, fields = verdict
        if isinstance(at := fields.get("at"), dict):
            fields["at"] = next(call for call in reply.calls if call.start == at["start"])
        if "constraint" in fields:
            fields["constraint"] = _constraint(fields["constraint"])
        return getattr(aici, kind)(**fields)

    return aici.watch(callback, **options)


def _tokenize_template(strings: list[str], values: list[str]) -> list[int]:
    parts = [Part(strings[0], False)]
    for value, string in zip(values, strings[1:], strict=True):
        parts += Part(value, True), Part(string, False)
    return current().vocabulary.tokenize_parts(parts)


def _allow_tokens(constraint: aici.Constraint, tokens: aici.TokenSet) -> aici.TokenSet:
    constraint.allow_tokens(tokens)
    return tokens


ADAPTERS: dict[str, Hook] = {
    "get": getattr,
    "set": setattr,
    "method": lambda target, name, *arguments: getattr(target, name)(*arguments),
    "write": lambda text: sys.stdout.write(text),
    "encode": lambda text: text.encode(errors="replace"),
    "decode": lambda data: data.decode(errors="replace"),
    "random": random.random,
    "vocab_size": lambda: current().vocabulary.size,
    "fork_group": lambda: current().fork_group,
    "set_log_level": lambda level: setattr(current(), "log_level", level),
    "last_fields": lambda: list(aici.last_fields().items()),
    "slice": lambda formula, start, end: formula[start:end],
    "set_logits_at": set_logits_at,
    "observe_at": observe_at,
    "steps_since": lambda label: [
        (step, step.dropped_mass, list(step.observed.items())) for step in label.steps_since()
    ],
    "step": lambda *hooks: _awaited(_NextToken(*hooks)),
    "fork": lambda forks: aici.fork(_branches(forks) if isinstance(forks, list) else forks),
    "get_prompt": lambda: _awaited(aici.GetPrompt()),
    "ask": lambda value: _as_json(aici.ask(value)),
    "gather": lambda value: _as_json(aici.gather(value)),
    "fixed_splice": _fixed_splice,
    "call_fault": lambda call: aici.call_fault(SimpleNamespace(**json.loads(call))),  # type: ignore[arg-type]
    "get_json": _get_json,
    "watch": _watch,
    "tokenize_template": _tokenize_template,
    "allow_tokens": _allow_tokens,
    "allowed_by": lambda constraint: allowed_by(_constraint(constraint), current().vocabulary),
    "gen_text": lambda **options: aici.gen_text(**_gen_options(options)),
    "gen_tokens": lambda **options: aici.gen_tokens(**_gen_options(options)),
}
