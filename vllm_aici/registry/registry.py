"""From a request's `controller` to the program that it runs, and the uploads behind that."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from vllm_aici.config import MAX_PROGRAM_BYTES, MAX_UPLOAD_BYTES, MIB, Config, default_store, flag
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Program
from vllm_aici.registry import names
from vllm_aici.registry.access import ADMIN, ANONYMOUS, NOBODY, OPERATOR, Caller
from vllm_aici.registry.builder import Builder
from vllm_aici.registry.description import Description
from vllm_aici.registry.sources import read_path
from vllm_aici.registry.store import Module, OwnedTag, Owners, Store, Tag
from vllm_aici.text import RepeatedKey, check_keys, decode_text

MAX_TAGS_AT_ONCE = 64
MIN_PREFIX_CHARS = 4


class Registry:
    """Every refusal is a `Refusal`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        # The tags and module ids that the presets in force name, each with one such preset.
        self.needed: Mapping[str, str] = {}
        self._builtins = names.Builtins()
        folder = Path(config.store or default_store()).expanduser()
        self._store = Store(folder, config.store_quota_mb * MIB)
        self._builder = Builder(config, self._store)
        self.check_argument = self._builder.check_argument

    def resolve(
        self,
        controller: str,
        controller_arg: str,
        controller_input: str = "",
        caller: Caller = ANONYMOUS,
    ) -> tuple[Program | None, str]:
        """The program and its argument. It reads at most a few small files, and never waits."""
        _check_text(controller_arg, "controller_arg")
        _check_text(controller_input, "controller_input")
        program = None if controller == "none" else self._find(controller, caller)
        if program and not (program.source or program.path):
            self._require_admin_if_tagged_only("an inline program", caller)
            source = decode_text(controller_arg)
            if not source.strip():
                raise Refusal(f"controller_arg is empty; for {controller} it holds the program")
            if program.language == "declctrl":
                _check_keys(source, controller)
            return replace(program, source=source.encode()), controller_input
        if controller_input:
            raise Refusal(
                f"{controller} takes its argument in controller_arg; controller_input is for "
                "inline programs"
            )
        if program and program.builtin:  # the library's arguments are JSON
            controller_arg = decode_text(controller_arg)
            _check_keys(controller_arg, controller)
        return program, controller_arg

    def owners(self, program: Program) -> Owners:
        """Of a stored module, as `resolve` returned it."""
        return self._store.owners(Path(program.path).parent.name)

    def is_vouched_for(self, controller: str) -> bool:
        """Whether this names code that is built in, or that the operator installed or tagged."""
        module_id = self._builtins.tags.get(controller)
        if module_id is None:
            if names.is_module_id(controller) or controller.startswith("gh:"):
                return False
            tag = self._stored_tag(controller)
            if not tag.is_by_operator:
                return False
            module_id = tag.module_id
        program = self._builtins.programs.get(module_id)
        return program is None or program.builtin  # an interpreter runs the client's code

    def describe(self, controller: str, caller: Caller = ANONYMOUS) -> Description:
        """A controller's help and the fields of its argument. This blocks."""
        if controller == "none":
            return Description("", "No controller: the model goes on from the prompt.")
        program = self._find(controller, caller)
        if not (program.source or program.path):
            return Description(program.language, "Runs the program that the request brings.")
        return self.describe_program(program)

    def describe_program(self, program: Program) -> Description:
        return self._builder.describe(program)

    def check_may_upload(self, caller: Caller) -> None:
        self._require_admin_if_tagged_only("an upload", caller)

    def upload(
        self, data: bytes, filename: str = "", caller: Caller = ANONYMOUS, stackable: bool = False
    ) -> tuple[str, Module]:
        """Check, compile and store a module, and return it with its id. This blocks."""
        self.check_may_upload(caller)
        return self._add(data, filename, caller.owner, stackable, metered=True)

    def tag(self, module_id: str, tags: Sequence[str], caller: Caller = ANONYMOUS) -> list[Tag]:
        """Point tags at a module, given its id, a unique prefix of that, or a tag. This blocks."""
        self._check_may_tag(caller)
        return self._tag(self._module_named(module_id), tags, caller, caller.title)

    def untag(self, name: str, caller: Caller = ANONYMOUS) -> Tag:
        """Remove a tag, and return it. This blocks."""
        self._check_may_tag(caller)
        self._check_tags([name])
        self._check_not_needed(name, f"the tag {name!r}")
        with self._store.writing():
            if (tag := self._store.tag(name)) is None:
                raise Refusal(f"there is no tag {name!r}", 404)
            _check_owner(f"the tag {name!r}", tag.owner, caller)
            if names.is_dated(name):
                self._store.note("retired", name, tag.module_id)
            self._store.remove_tag(name)
        return tag.shown()

    def delete(self, module: str, caller: Caller = ANONYMOUS) -> tuple[str, bool]:
        """Return the module's id, and whether it is gone: another key may have stored it too.

        This blocks.
        """
        self._require_admin_if_tagged_only("deleting a module", caller)
        module_id = self._module_named(module)
        what = f"the module {module_id[:12]}"
        with self._store.writing():
            if module_id not in self._store.module_ids():
                raise Refusal(f"{what} is not in the store", 404)
            owners = self._store.owners(module_id)
            if others := {key: may for key, may in owners.items() if not caller.may_change(key)}:
                if others == owners:
                    _check_owner(what, min(others), caller)
                self._store.set_owners(module_id, others)
                return module_id, False
            self._check_not_needed(module_id, what)
            if tags := sorted(tag.tag for tag in self._store.tags() if tag.module_id == module_id):
                raise Refusal(f"{what} has tags; first run: aici untag {' '.join(tags)}", 409)
            self._store.delete_module(module_id)
        return module_id, True

    def keep_needed(self) -> None:
        """Keep the quota from evicting a module that a preset names by its id. Call it often."""
        for module_id in filter(names.is_module_id, self.needed):
            self._store.use_module(module_id)

    def tags(self) -> list[Tag]:
        """Stored tags, newest first, and then the built-in ones."""
        stored = [tag.shown() for tag in self._store.tags() if tag.tag not in self._builtins.tags]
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
        if self._store.has_deleted():
            self._store.remove_deleted()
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
                data, stackable = read_path(path), self.config.stackable_controllers
                found[name], _ = self._add(data, path.name, OPERATOR, stackable, metered=False)
        except (Refusal, ValueError, OSError) as error:
            raise Refusal(f"{flag('controllers')}: cannot install {path}: {error}") from None
        with self._store.writing():
            return [tag for name in found for tag in self._install(name, found[name])]

    def _install(self, name: str, module_id: str) -> list[Tag]:
        """Release a file that has changed. Otherwise its tags stay, as after a rollback."""
        by = flag("controllers")
        if (installed := self._store.noted("installed", name)) is None:
            # Format 1 kept no note, but the newest dated tag tells, and its tags had no owner.
            family = [tag for tag in self._store.tags() if names.family_of(tag.tag) == name]
            dated = [tag for tag in family if names.is_dated(tag.tag) and tag.updated_by == by]
            if dated:
                installed = max(dated, key=lambda tag: (tag.updated_at, tag.tag)).module_id
                self._store.set_tags([replace(tag, owner=OPERATOR) for tag in family])
        made = []
        if installed != module_id:
            tags = names.release_tags(
                name, lambda tag: self._dated_module(tag) not in (None, module_id)
            )
            made = self._tag(module_id, tags, ADMIN, by)
        self._store.note("installed", name, module_id)
        return made

    def _find(self, controller: str, caller: Caller) -> Program:
        name = names.without_github(controller)
        if names.is_module_id(name):
            self._require_admin_if_tagged_only("running a module by its id", caller)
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

    def _add(
        self, data: bytes, filename: str, owner: str, stackable: bool, *, metered: bool
    ) -> tuple[str, Module]:
        if len(data) > MAX_UPLOAD_BYTES:
            raise Refusal(f"the upload is larger than {MAX_UPLOAD_BYTES // MIB} MiB", 413)
        if len(filename) > 255 or not filename.isprintable():
            raise Refusal("a filename is at most 255 printable characters")
        module_id = names.module_id_of(data)
        add = partial(self._store.add_module, owner=owner, stackable=stackable, metered=metered)
        if data.startswith(b"\0asm"):
            if stored := self._store.use_module(module_id):
                return module_id, add(module_id, stored, data, {})
            program = Program("wasm", "controller.wasm", data)
            runnable = self._builder.compile(data)
            compiled = {self._builder.cache_key(): runnable}
        else:
            program = self._builder.check(data, filename)
            runnable, compiled = program.source, {}
        module = Module(program.language, program.filename, len(data), len(runnable))
        stored = add(module_id, module, program.source, compiled)
        if stored.language != program.language:
            raise Refusal(f"the same bytes are already stored as {stored.language}", 409)
        return module_id, stored

    def _tag(self, module_id: str, tags: Sequence[str], caller: Caller, by: str) -> list[Tag]:
        self._check_tags(tags)
        with self._store.writing():
            owners = {name: self._owner_after_move(name, module_id, caller) for name in tags}
            if program := self._builtins.programs.get(module_id):
                size = len(program.source)
                module = Module(program.language, program.filename, size, size)
                if program.source:  # a copy, since the next release may ship another
                    add = partial(self._store.add_module, owner=OPERATOR, stackable=True)
                    add(module_id, module, program.source, {}, metered=False)
            else:
                module = self._stored_module(module_id)
            now, sizes = int(time.time()), (module.wasm_size, module.compiled_size)
            made = [OwnedTag(name, module_id, now, by, *sizes, owners[name]) for name in owners]
            self._store.set_tags(made)
        return [tag.shown() for tag in made]

    def _owner_after_move(self, name: str, module_id: str, caller: Caller) -> str:
        """Refuse unless `caller` may point this tag at this module."""
        if names.is_dated(name) and self._dated_module(name) not in (None, module_id):
            raise Refusal(f"the tag {name!r} is dated, and a dated tag never moves", 403)
        # Clients take NAME-latest and a dated NAME for the work of whoever has NAME.
        if tag := self._store.tag(name) or self._store.tag(names.family_of(name)):
            _check_owner(f"the tag {tag.tag!r}", tag.owner, caller)
        # A tag that anyone could move stays so, or the first to move it would lock out the rest.
        return NOBODY if tag and tag.owner == NOBODY and not caller.is_admin else caller.owner

    def _dated_module(self, name: str) -> str | None:
        tag = self._store.tag(name)
        return tag.module_id if tag else self._store.noted("retired", name)

    def _check_may_tag(self, caller: Caller) -> None:
        if self.config.admin_key and not caller.is_admin:
            raise Refusal(f"tagging needs the admin key ({flag('admin_key')})", 403)
        # Or anybody could tag a stored module, and then run it.
        self._require_admin_if_tagged_only("tagging", caller)

    def _check_not_needed(self, name: str, what: str) -> None:
        if preset := self.needed.get(name):
            raise Refusal(f"the preset {preset} names {what}; change {flag('presets')} first", 409)

    def _check_tags(self, tags: Sequence[str]) -> None:
        if len(tags) > MAX_TAGS_AT_ONCE:
            raise Refusal(f"at most {MAX_TAGS_AT_ONCE} tags can be set at once")
        for name in tags:
            names.check_tag(name)
            if name == "none" or name in self._builtins.tags:
                raise Refusal(f"the tag {name!r} is built in, and cannot be overwritten")

    def _require_admin_if_tagged_only(self, what: str, caller: Caller) -> None:
        if self.config.tagged_only and not caller.is_admin:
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


def _check_owner(what: str, owner: str, caller: Caller) -> None:
    if not caller.may_change(owner):
        whose = "the operator's" if owner == OPERATOR else "another API key's"
        key = f"the admin key ({flag('admin_key')})"
        raise Refusal(f"{what} is {whose}, and only its owner or {key} can change it", 403)


def _check_keys(argument: str, controller: str) -> None:
    try:
        check_keys(argument)
    except RepeatedKey as error:
        raise Refusal(f"in the argument of {controller}, {error}") from None


def _check_text(text: str, field: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise Refusal(f"{field} has a lone surrogate at character {error.start}") from None
    if size > MAX_PROGRAM_BYTES:
        raise Refusal(f"{field} is larger than {MAX_PROGRAM_BYTES // MIB} MiB", 413)
