"""`with draft(...)`: a guess at what the model will write, which saves passes where it is right."""

import contextlib
from collections.abc import Iterator

from msgspec import structs

from vllm_aici.config import MAX_PROGRAM_BYTES, MIB
from vllm_aici.controller.checks import as_bytes
from vllm_aici.controller.session import current


@contextlib.contextmanager
def draft(text: str | bytes | None = None) -> Iterator[None]:
    """Guess that what is generated inside the block will be `text`, or much like it.

    With no text, guess that it copies from the prompt and the reply so far. No token changes.
    """
    session = current()
    outer = session.prediction
    if text is None:
        session.prediction = structs.replace(outer, copies=True)
    elif len(data := as_bytes("text", text)) <= MAX_PROGRAM_BYTES:
        session.prediction = structs.replace(outer, text=data)
    else:
        raise ValueError(f"a draft takes at most {MAX_PROGRAM_BYTES // MIB} MiB")
    session.link.notify(session.prediction)
    try:
        yield
    finally:
        session.prediction = outer
        session.link.notify(outer)
