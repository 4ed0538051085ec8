"""From a request's `controller` to the program that it runs, and the uploads behind that."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from vllm_aici.config import MAX_PROGRAM_BYTES, MAX_UPLOAD_BYTES, MIB, Config, flag
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Program
from vllm_aici.registry import names
from vllm_aici.registry.builder import Builder
from vllm_aici.registry.description import Description
from vllm_aici.registry.sources import read_path
from vllm_aici.registry.store import Module, Store, Tag, default_folder

MAX_TAGS_AT_ONCE = 64
MIN_PREFIX_CHARS = 4


class Registry:
    """`admin` says that the caller showed the admin key, and is `None` on routes that ignore it.

    Every refusal is a `Refusal`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._builtins = names.Builtins()
        folder = Path(config.store).expanduser() if config.store else default_folder()
        self._store = Store(folder, config.store_quota_mb * MIB)
        self._builder = Builder(config, self._store)
        self.check_argument = self._builder.check_argument

    def resolve(
        self,
        controller: str,
        controller_arg: str,
        controller_input: str = "",
        *,
        admin: bool | None = False,
    ) -> tuple[Program | None, str]:
        """The program and its argument. It reads at most a few small files, and never waits."""
        _check_text(controller_arg, "controller_arg")
        _check_text(controller_input, "controller_input")
        program = None if controller == "none" else self._find(controller, admin)
        if program and not (program.source or program.path):
            self._require_admin_if_tagged_only("an inline program", admin)
            source = controller_arg.removeprefix("\ufeff")
            if not source.strip():
                raise Refusal(f"controller_arg is empty; for {controller} it holds the program")
            return replace(program, source=source.encode()), controller_input
        if controller_input:
            raise Refusal(
                f"{controller} takes its argument in controller_arg; controller_input is for "
                "inline programs"
            )
        if program and program.source:  # the library's arguments are JSON
            return program, controller_arg.removeprefix("\ufeff")
        return program, controller_arg

    def is_vouched_for(self, controller: str) -> bool:
        """Whether this names code that is built in, or that the operator installed or tagged."""
        module_id = self._builtins.tags.get(controller)
        if module_id is None:
            if names.is_module_id(controller) or controller.startswith("gh:"):
                return False
            tag = self._stored_tag(controller)
            if tag.updated_by == "anonymous":
                return False
            module_id = tag.module_id
        program = self._builtins.programs.get(module_id)
        return program is None or program.builtin  # an interpreter runs the client's code

    def describe(self, controller: str, *, admin: bool = False) -> Description:
        """A controller's help and the fields of its argument. This blocks."""
        if controller == "none":
            return Description("", "No controller: the model goes on from the prompt.")
        program = self._find(controller, admin)
        if not (program.source or program.path):
            return Description(program.language, "Runs the program that the request brings.")
        return self.describe_program(program)

    def describe_program(self, program: Program) -> Description:
        return self._builder.describe(program)

    def check_may_upload(self, admin: bool) -> None:
        self._require_admin_if_tagged_only("an upload", admin)

    def upload(self, data: bytes, filename: str = "", *, admin: bool = False) -> tuple[str, Module]:
        """Check, compile and store a module, and return it with its id. This blocks."""
        self.check_may_upload(admin)
        return self._add(data, filename, metered=True)

    def tag(self, module_id: str, tags: Sequence[str], *, admin: bool = False) -> list[Tag]:
        """Point tags at a module, given its id, a unique prefix of that, or a tag. This blocks."""
        if self.config.admin_key and not admin:
            raise Refusal(f"tagging needs the admin key ({flag('admin_key')})", 403)
        # Or anybody could tag a stored module, and then run it.
        self._require_admin_if_tagged_only("tagging", admin)
        return self._tag(self._module_named(module_id), tags, "admin" if admin else "anonymous")

    def tags(self) -> list[Tag]:
        """Stored tags, newest first, and then the built-in ones."""
        stored = [tag for tag in self._store.tags() if tag.tag not in self._builtins.tags]
        found = sorted(stored, key=lambda tag: (-tag.updated_at, tag.tag))
        for name, module_id in self._builtins.tags.items():
            size = len(self._builtins.programs[module_id].source)
            found.append(Tag(name, module_id, 0, "built-in", size, size))
        return found

    def install_folder(self) -> list[Tag]:
        """Store what `--aici-controllers` holds, and return the tags of what is new there.

        Call it at start. It blocks.
        """
        if self._store.has_compiled():
            self._builder.cache_key()  # so that the first request finds its compiled module
        if not self.config.controllers:
            return []
        path = folder = Path(self.config.controllers).expanduser()
        try:
            # Nothing is tagged until every file has passed.
            found: dict[str, str] = {}
            for name, path in names.controllers_in(folder):
                if name in found:
                    raise Refusal(f"another file there is also named {name!r}")
                self._check_tags(names.release_tags(name))
                found[name], _ = self._add(read_path(path), path.name, metered=False)
        except (Refusal, ValueError, OSError) as error:
            raise Refusal(f"{flag('controllers')}: cannot install {path}: {error}") from None
        # Not this module's own tags: several API processes may be installing it at once.
        taken = {tag.tag for tag in self._store.tags() if tag.module_id not in found.values()}
        return [
            tag
            for name, module_id in found.items()
            if not self._is_released(name, module_id)
            for tag in self._tag(module_id, names.release_tags(name, taken), flag("controllers"))
        ]

    def _find(self, controller: str, admin: bool | None) -> Program:
        name = names.without_github(controller)
        if names.is_module_id(name):
            self._require_admin_if_tagged_only("running a module by its id", admin)
            module_id = name.lower()
        else:
            module_id = self._builtins.tags.get(name) or self._stored_tag(name).module_id
        if program := self._builtins.programs.get(module_id):
            return program
        module = self._stored_module(module_id)
        if module.language == "wasm":
            path = self._builder.runnable_wasm(module_id)
        else:
            path = self._store.code_path(module_id)
        return Program(module.language, module.filename, path=str(path))

    def _module_named(self, name: str) -> str:
        if names.is_module_id(name):
            return name.lower()
        if tagged := [tag.module_id for tag in self.tags() if tag.tag == name]:
            return tagged[0]
        known = {*self._store.module_ids(), *self._builtins.programs}
        found = [i for i in known if len(name) >= MIN_PREFIX_CHARS and i.startswith(name.lower())]
        if len(found) != 1:
            raise Refusal(
                f"bad module_id {name[:80]!r}, which {len(found)} modules have: give a tag, 64 hex "
                f"digits, or enough of them to be unique, at least {MIN_PREFIX_CHARS}"
            )
        return found[0]

    def _stored_tag(self, name: str) -> Tag:
        try:
            names.check_tag(name)
        except Refusal:
            tag = None
        else:
            tag = self._store.tag(name)
        if tag is None:
            raise Refusal(f"unknown controller {name[:80]!r}; `aici tags` lists the known ones")
        return tag

    def _stored_module(self, module_id: str) -> Module:
        module = self._store.use_module(module_id)
        if module is None:
            raise Refusal(f"unknown module id {module_id}; upload the module (again)")
        return module

    def _add(self, data: bytes, filename: str, *, metered: bool) -> tuple[str, Module]:
        if len(data) > MAX_UPLOAD_BYTES:
            raise Refusal(f"the upload is larger than {MAX_UPLOAD_BYTES // MIB} MiB", 413)
        if len(filename) > 255 or not filename.isprintable():
            raise Refusal("a filename is at most 255 printable characters")
        module_id = names.module_id_of(data)
        if data.startswith(b"\0asm"):
            if stored := self._store.use_module(module_id):
                return module_id, stored
            program = Program("wasm", "controller.wasm", data)
            runnable = self._builder.compile(data)
            compiled = {self._builder.cache_key(): runnable}
        else:
            program = self._builder.check(data, filename)
            runnable, compiled = program.source, {}
        module = Module(program.language, program.filename, len(data), len(runnable))
        stored = self._store.add_module(
            module_id, module, program.source, compiled, metered=metered
        )
        if stored.language != program.language:
            raise Refusal(f"the same bytes are already stored as {stored.language}", 409)
        return module_id, stored

    def _tag(self, module_id: str, tags: Sequence[str], user: str) -> list[Tag]:
        self._check_tags(tags)
        if program := self._builtins.programs.get(module_id):
            size = len(program.source)
            module = Module(program.language, program.filename, size, size)
            if program.source:  # a copy, since the next release may ship another
                self._store.add_module(module_id, module, program.source, {}, metered=False)
        else:
            module = self._stored_module(module_id)
        now = int(time.time())
        made = [
            Tag(name, module_id, now, user, module.wasm_size, module.compiled_size)
            for name in dict.fromkeys(tags)
        ]
        self._store.set_tags(made)
        return made

    def _check_tags(self, tags: Sequence[str]) -> None:
        if len(tags) > MAX_TAGS_AT_ONCE:
            raise Refusal(f"at most {MAX_TAGS_AT_ONCE} tags can be set at once")
        for name in tags:
            names.check_tag(name)
            if name == "none" or name in self._builtins.tags:
                raise Refusal(f"the tag {name!r} is built in, and cannot be overwritten")

    def _is_released(self, name: str, module_id: str) -> bool:
        tags = map(self._store.tag, (name, f"{name}-latest"))
        return all(tag and tag.module_id == module_id for tag in tags)

    def _require_admin_if_tagged_only(self, what: str, admin: bool | None) -> None:
        if self.config.tagged_only and admin is None:
            raise Refusal(
                f"these routes take tags only ({flag('tagged_only')}); {what} needs /v1/run and "
                "the admin key",
                403,
            )
        if self.config.tagged_only and not admin:
            raise Refusal(
                f"{what} needs the admin key: this server runs only tagged controllers "
                f"({flag('tagged_only')})",
                403,
            )


def as_text(value: Any) -> str:
    """A string is passed on unchanged, and any other JSON serialized."""
    try:
        if not isinstance(value, str):
            return msgspec.json.encode(value).decode()
        value.encode()
    except (TypeError, ValueError) as error:
        raise Refusal(f"a controller's argument must be text or JSON: {error}") from None
    return value


def _check_text(text: str, field: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise Refusal(f"{field} has a lone surrogate at character {error.start}") from None
    if size > MAX_PROGRAM_BYTES:
        raise Refusal(f"{field} is larger than {MAX_PROGRAM_BYTES // MIB} MiB", 413)
