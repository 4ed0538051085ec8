"""From a request's `controller` or `controllers`, and the preset that covers it, to a stack.

The entries of a stack share a process, and can read each other. So a stored module stands beside
another owner's code only if its own owner allows that. And inside a preset stand only controllers
that the operator vouches for: those built in, installed, or tagged with the admin key.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from vllm_aici.config import MAX_PROGRAM_BYTES, MAX_STACK_ENTRIES, MIB, flag
from vllm_aici.core.events import RunSpec
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Entry, Program, ReplyOptions, Stack
from vllm_aici.registry.access import ANONYMOUS, Caller
from vllm_aici.registry.registry import Registry, as_text
from vllm_aici.text import check_keys, decode_text

FIELDS = "controller", "controller_arg", "controller_input", "controllers"
# Stands in for `none` where a request has options that only a controller can carry out.
_PLAIN = Program(
    "python",
    "none.py",
    b"import pyaici.server as aici\naici.log_level = 0\naici.start(aici.rest())\n",
    builtin=True,
    name="none",
    stands_in=True,
)


class Item(msgspec.Struct, forbid_unknown_fields=True):
    """An entry as a request writes it."""

    name: str
    arg: Any = ""
    input: Any = None


def parse(fields: Mapping[str, Any]) -> list[Item]:
    """The entries that a request's fields name, outermost first."""
    given = [name for name in FIELDS if name in fields]
    if "controllers" in given:
        if len(given) > 1:
            raise Refusal(f"give controllers or {given[0]}, not both")
        return _items(fields["controllers"])
    if not given:
        return []
    if "controller" not in given:
        raise Refusal(f"{given[0]} was given without a controller")
    if not isinstance(name := fields["controller"], str):
        raise Refusal("controller must be a string")
    return [Item(name, fields.get("controller_arg", ""), fields.get("controller_input"))]


def _items(value: Any) -> list[Item]:
    try:
        if isinstance(value, str):
            check_keys(text := decode_text(value))
            return msgspec.json.decode(text, type=list[Item])
        return msgspec.convert(value, list[Item])
    except (ValueError, RecursionError) as error:
        shape = '[{"name": ..., "arg": ...}, ...]'
        raise Refusal(f"controllers must be {shape}: {str(error)[:200]}") from None


class Resolved(msgspec.Struct, frozen=True):
    """A stack whose entries can stand in this order."""

    entries: list[Entry]
    preset: str = ""
    private: int = 0  # how many of them are the preset's
    labels: list[str] = []  # each entry's name in metrics. A client's own code has none
    falls_back: bool = False  # if the preset's entries fail, the reply goes on without them

    def __post_init__(self) -> None:
        _check_length(len(self.entries), self.preset)
        for depth, (outer, inner) in enumerate(itertools.pairwise(self.entries)):
            if not may_call_rest(outer.program):
                name = f"the preset {self.preset}" if depth < self.private else outer.program.name
                raise _must_be_last(name, inner.program.name)

    def arranged(self, options: ReplyOptions) -> tuple[Program | None, str, Stack]:
        """The outermost program, its argument, and what lies inside it."""
        stack = Stack(
            [loaded(entry) for entry in self.entries[1:]], options, self.preset, self.private
        )
        if self.entries:
            return self.entries[0].program, self.entries[0].arg, stack
        return _PLAIN if options.format or options.stop else None, "", stack

    def spec(self, options: ReplyOptions, prediction: bytes = b"") -> RunSpec:
        program, arg, stack = self.arranged(options)
        program = program or (_PLAIN if prediction else None)
        fallback = _PLAIN if self.falls_back else None
        return RunSpec(
            program, arg, stack=stack, prediction=prediction, labels=self.labels, fallback=fallback
        )


class Preset(msgspec.Struct, frozen=True):
    name: str
    entries: list[Entry]  # with their code, so that no change to the store can reach them
    mode: Literal["enforce", "shadow"] = "enforce"
    share: float = 1.0
    on_error: Literal["fail", "plain"] = "fail"

    def resolved(self, inner: Sequence[Entry] = (), labels: Sequence[str] = ()) -> Resolved:
        """With these entries of a request inside."""
        own = [entry.program.name[:50] for entry in self.entries]
        # An empty preset has nothing to keep from the client.
        name, falls_back = self.name if self.entries else "", self.on_error == "plain"
        return Resolved([*self.entries, *inner], name, len(own), [*own, *labels], falls_back)


_NO_PRESET = Preset("", [])


class Stacks:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def resolve(
        self, items: Sequence[Item], preset: Preset | None = None, caller: Caller = ANONYMOUS
    ) -> Resolved:
        """The preset's entries, and inside them the request's own."""
        preset = preset or _NO_PRESET
        _check_length(len(preset.entries) + len(items), preset.name)
        entries, labels = [], []
        for position, item in enumerate(items):
            text = "" if item.input is None else as_text(item.input)
            program, arg = self._registry.resolve(item.name, as_text(item.arg), text, caller)
            if program is None:
                if position + 1 < len(items):
                    raise _must_be_last("none", items[position + 1].name)
                if arg:
                    raise Refusal("none takes no argument here; the request has the prompt")
                break
            is_vouched_for = self._registry.is_vouched_for(item.name)
            if preset.entries and not (caller.is_admin or is_vouched_for):
                raise Refusal(
                    f"{item.name} cannot run inside the preset {preset.name}, which takes only "
                    "controllers that are built in, or that the operator installed or tagged",
                    403,
                )
            entries.append(Entry(replace(program, name=item.name), arg))
            labels.append(item.name if is_vouched_for else "")
        if not caller.is_admin:
            self._check_stackable([entry.program for entry in entries], caller)
        return preset.resolved(entries, labels)

    def _check_stackable(self, programs: list[Program], caller: Caller) -> None:
        """The library reads nobody's code, and whoever owns a module knows it already."""
        programs = [program for program in programs if not program.builtin]
        if len(programs) < 2:
            return
        inline = {caller.owner: True}
        owned = [(p.name, self._registry.owners(p) if p.path else inline) for p in programs]
        for (name, owners), (other, others) in itertools.permutations(owned, 2):
            if not (any(owners.values()) or owners.keys() & {caller.owner, *others}):
                raise Refusal(
                    f"{name} cannot share a stack with {other}, which has another owner and could "
                    f"read its code. Its owner can allow that with `aici upload --stackable`, or "
                    f"the operator with {flag('stackable_controllers')}",
                    403,
                )


def _check_length(length: int, preset: str) -> None:
    if length > MAX_STACK_ENTRIES:
        within = f", those of the preset {preset} included" if preset else ""
        raise Refusal(f"a stack may have {MAX_STACK_ENTRIES} entries{within}")


def may_call_rest(program: Program) -> bool:
    """Where this cannot tell, the run fails once the program has ended."""
    if program.builtin:
        return b"aici.rest(" in program.source or b"guards.run(" in program.source
    return program.language in ("python", "javascript")


def _must_be_last(outer: str, inner: str) -> Refusal:
    return Refusal(f"{outer} never calls rest(), so {inner[:80]} cannot follow it")


def loaded(entry: Entry) -> Entry:
    """With its code in `source`, since a guest is handed one file at most."""
    program = entry.program
    if not program.path:
        return entry
    with open(program.path, "rb") as file:
        source = file.read(MAX_PROGRAM_BYTES + 1)
    if len(source) > MAX_PROGRAM_BYTES:
        limit = f"{MAX_PROGRAM_BYTES // MIB} MiB"
        raise Refusal(f"{program.name} is larger than {limit}, so it can only run alone", 413)
    return Entry(replace(program, source=source, path=""), entry.arg)
