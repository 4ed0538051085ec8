"""A guest's life, from `Start` to `Exit`."""

import contextlib
import importlib
import typing
from types import ModuleType

from vllm_aici import protocol
from vllm_aici.controller.api import stack
from vllm_aici.controller.link import Channel, Link
from vllm_aici.controller.session import Cancelled, Session, current, swap_session
from vllm_aici.errors import ControllerError
from vllm_aici.runtimes.logs import LoggingChannel, LogStream, encodable
from vllm_aici.runtimes.tracebacks import describe
from vllm_aici.vocabulary import Vocabulary

MAX_ERROR_CHARS = 1 << 15


def preload(vocabulary: Vocabulary) -> None:
    """Import and warm up every runtime, while files can still be read."""
    for language in typing.get_args(protocol.Language):
        _runtime(language).preload(vocabulary)


def serve(channel: Channel, vocabulary: Vocabulary) -> None:
    """Run the program that the host sends. After a fork, this returns in each process."""
    start = channel.receive()
    assert isinstance(start, protocol.Start)
    logging_channel = LoggingChannel(channel)
    link = Link(logging_channel, vocabulary, start)
    swap_session(Session(link, start.prompt))
    link.run_entry = _run_entry
    stream = typing.cast(typing.TextIO, LogStream(logging_channel, link))
    error, cancelled = "", False
    try:
        with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
            _run_entry()
    except Cancelled:
        cancelled = True
    except BaseException as exception:  # the CPU limit is not an `Exception`
        error = str(exception) if isinstance(exception, ControllerError) else ""
        error = error or describe(exception)
    error, private = (_shortened(encodable(text)) for text in (error, link.private_error))
    micros = link.take_micros()
    entry = link.failed_entry
    link.notify(
        protocol.Exit(
            error, cancelled, micros, unfit=link.unfit, private_error=private, entry=entry
        )
    )
    channel.flush()


def _run_entry() -> None:
    session = current()
    link = session.link
    program = link.entries[link.depth].program
    with stack.entered(session):
        _runtime(program.language).run(session, program)
        if not link.depth:
            current().finish()  # it raises if the program has caught its own `cancel`


def _runtime(language: protocol.Language) -> ModuleType:
    return importlib.import_module(f"vllm_aici.runtimes.{language}")


def _shortened(error: str) -> str:
    if len(error) <= MAX_ERROR_CHARS:
        return error
    half = MAX_ERROR_CHARS // 2
    return f"{error[:half]}\n[{len(error) - 2 * half} characters left out]\n{error[-half:]}"
