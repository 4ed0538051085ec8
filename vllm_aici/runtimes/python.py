"""Runs a Python controller as the module `__main__`."""

import importlib
import mmap
import re
from types import ModuleType

import regex

from vllm_aici import isolation
from vllm_aici.controller import chat
from vllm_aici.controller.api.driver import run_program
from vllm_aici.controller.session import Cancelled, Session
from vllm_aici.errors import ControllerError
from vllm_aici.generation import constraints, search
from vllm_aici.protocol import Program
from vllm_aici.runtimes.python_sources import Sources, defined_once
from vllm_aici.runtimes.tracebacks import describe
from vllm_aici.vocabulary import Vocabulary

# Imported on first use by `traceback`, `zipfile`, the source decoder or a program.
LATE_IMPORTS = (
    "unicodedata",
    "encodings.cp437",
    "encodings.utf_8_sig",
    "pyaici.guards",
    "pyaici.server_native",
    "pyaici.typed.loader",
)
# Given up on failure, so that a program that has used all its memory still gets a traceback.
RESERVE_BYTES = 2 << 20
# What the API raises for a bad pattern, schema or grammar, or at a limit of the server's.
_BAD_ARGUMENT = ValueError, RuntimeError, TimeoutError, re.error, regex.error


def preload(vocabulary: Vocabulary) -> None:
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    constraints.preload(vocabulary)
    chat.preload(vocabulary)
    search.preload(vocabulary)


def run(session: Session, program: Program) -> None:
    if isolation.is_shared:  # one that fails here is run again in private, which reports why
        run_program(defined_once(program.source, program.filename))
        return
    sources = Sources(program)
    with sources.installed() as main:
        _run(session, sources, main, program)


def _run(session: Session, sources: Sources, main: ModuleType, program: Program) -> None:
    reserve = mmap.mmap(-1, RESERVE_BYTES, access=mmap.ACCESS_COPY)
    try:
        try:
            run_program(lambda: sources.execute(sources.main, main))
        finally:
            reserve.close()  # first, for even matching an exception against a tuple takes memory
    except (Cancelled, ControllerError):
        raise
    except BaseException as exception:
        if program.builtin and isinstance(exception, _BAD_ARGUMENT):
            # Its caller did not write it, and has no use for its lines.
            raise ControllerError(f"{program.name or program.filename}: {exception}") from None
        if not (isinstance(exception, SystemExit) and exception.code in (None, 0)):
            raise ControllerError(
                describe(exception, session.link.shipped_files or sources.files)
            ) from None
