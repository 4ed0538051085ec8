"""Makes uploads ready to run. Whatever parses one does so in a jail."""

import functools
import logging
import threading
from pathlib import Path

import msgspec

from vllm_aici.config import MIB, Config
from vllm_aici.errors import ControllerError, Refusal
from vllm_aici.protocol import Entry, Program
from vllm_aici.registry.check import check_syntax
from vllm_aici.registry.description import Description
from vllm_aici.registry.store import Store

logger = logging.getLogger(__name__)

MAX_JOBS = 2
_CHECK_LIMITS = (20.0, 1024)  # seconds, MiB
_COMPILE_LIMITS = (120.0, 4096)
_MAX_DESCRIPTION_BYTES = MIB // 4


class Builder:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._slots = threading.Semaphore(MAX_JOBS)
        self._rebuilding: set[str] = set()
        self._known_key: str | None = None
        self.describe = functools.lru_cache(maxsize=64)(self._describe)
        self.check_argument = functools.lru_cache(maxsize=64)(self._check_argument)

    def cache_key(self) -> str:
        """The first call loads wasmtime, which is too slow for the event loop."""
        from vllm_aici.runtimes.wasm import cache_key

        self._known_key = cache_key()
        return self._known_key

    def check(self, data: bytes, filename: str) -> Program:
        request = msgspec.msgpack.encode((data, filename))
        reply = self._run("vllm_aici.registry.check:check_upload", request, *_CHECK_LIMITS)
        outcome = msgspec.msgpack.decode(reply, type=tuple[Program | None, str, bool])
        program, message, is_too_large = outcome
        if program is None:
            raise Refusal(message, 413 if is_too_large else 400)
        return program

    def compile(self, wasm: bytes) -> bytes:
        return self._run("vllm_aici.runtimes.wasm:compile_module", wasm, *_COMPILE_LIMITS)

    def runnable_wasm(self, module_id: str) -> Path:
        """The compiled module or, until there is one, the plain Wasm, which a run compiles."""
        if self._known_key and (path := self._store.use_compiled(module_id, self._known_key)):
            return path
        if module_id not in self._rebuilding:
            self._rebuilding.add(module_id)
            threading.Thread(
                name="aici-rebuild", target=self._rebuild, args=[module_id], daemon=True
            ).start()
        return self._store.code_path(module_id)

    def _check_argument(self, entry: Entry) -> None:
        """As far as the type that a Python program gives `get_arg` can tell."""
        program = entry.program
        if program.language != "python":
            return
        if b"get_arg" not in program.source:
            # Only the operator's programs come here, and a jail takes a second to start.
            try:
                check_syntax(program)
            except ValueError as error:
                raise Refusal(f"bad program: {error}") from None
            return
        if cause := self._introspect("check_argument", entry, program, "bad program"):
            raise Refusal(f"invalid argument: {cause[:1000].decode(errors='replace')}")

    def _describe(self, program: Program) -> Description:
        if program.language != "python":
            return Description(program.language)
        source = Path(program.path).read_bytes() if program.path else program.source
        request = Program("python", program.filename, source)
        fault = "cannot describe this controller"
        reply = self._introspect("describe_program", request, program, fault)
        # The program has run in that process, so the reply may be anything.
        if len(reply) > _MAX_DESCRIPTION_BYTES:
            raise Refusal(f"{fault}: it would take more than {_MAX_DESCRIPTION_BYTES} bytes")
        try:
            return msgspec.json.decode(reply, type=Description)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{fault}: {error}") from None

    def _introspect(self, name: str, request: object, program: Program, fault: str) -> bytes:
        # The operator's packages may be slow to load, and the library uses none.
        imports = () if program.builtin else self._config.allowed_imports
        function, data = f"vllm_aici.registry.introspect:{name}", msgspec.msgpack.encode(request)
        return self._run(function, data, *_CHECK_LIMITS, fault, imports)

    def _rebuild(self, module_id: str) -> None:
        key = self.cache_key()
        try:
            if not self._store.use_compiled(module_id, key):
                compiled = self.compile(self._store.code_path(module_id).read_bytes())
                self._store.add_compiled(module_id, key, compiled)
        except (Refusal, OSError) as error:
            # It stays in the set, so that each request does not try again.
            logger.warning("cannot cache the compiled form of module %s: %s", module_id, error)
        else:
            self._rebuilding.discard(module_id)

    def _run(
        self,
        function: str,
        data: bytes,
        timeout_s: float,
        memory_mb: int,
        fault: str = "bad upload",
        imports: tuple[str, ...] | None = None,
    ) -> bytes:
        from vllm_aici.sandbox.host.job import run_job  # for Linux only

        with self._slots:
            try:
                return run_job(
                    function,
                    data,
                    self._config,
                    timeout_s=timeout_s,
                    memory_mb=memory_mb,
                    imports=imports,
                )
            except ControllerError as error:
                raise Refusal(f"{fault}: {error}") from None
