"""Stacks: controllers nested like web middleware.

All entries share one process and one session. `rest` runs the next entry from its top level to
its end before it returns, so whatever an outer entry has in scope holds for all that is inside.
"""

import contextlib
from collections.abc import Iterator

from vllm_aici.controller.api.reply import generate_reply, why_unfit
from vllm_aici.controller.session import Session, ready
from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Warn


class _Attributed(ControllerError):
    """An error that names its entry, and passes through the outer ones unchanged."""


async def rest(*, fast_forward: bool = False) -> str:
    """Run the remainder of the stack, and return the text that it added.

    After the last entry, generate the reply as the request would have with no controller.
    `last_stop` tells how that ended. If tokens ran out, the fork ends with `length` once its
    controllers return. `fast_forward` splices in what the request's own format forces, which takes
    fewer passes but does not always give the tokens of a request with no controller.
    """
    session = await ready()
    link = session.link
    # Not a `Label`, which would hold the text back. `heal` may spell two tokens anew.
    start = max(0, len(session.tokens) - 2)
    before = session.vocabulary.detokenize(session.tokens[start:] + session.healed)
    link.reached = link.depth + 1
    outer, link.fast_forward = link.fast_forward, link.fast_forward or fast_forward
    try:
        if link.reached < len(link.entries):
            with session.nested():
                link.run_entry()
        else:
            await generate_reply(session)
    except (ValueError, RuntimeError) as error:
        raise _Attributed(f"{', '.join(link.names())}: {error}") from None
    finally:
        link.fast_forward = outer
    text = session.vocabulary.detokenize(session.tokens[start:] + session.healed)
    return text.removeprefix(before).decode(errors="replace")


@contextlib.contextmanager
def entered(session: Session) -> Iterator[None]:
    """Around the run of an entry: name it in its errors, and see that it left nothing undone."""
    link = session.link
    name, start = link.name_of(link.depth), len(session.tokens if link.depth else session.prompt)
    try:
        yield
    except _Attributed:
        raise
    except ControllerError as error:
        link.failed_entry = link.depth
        if link.private:
            link.private_error = link.for_operator(str(error))
            raise _Attributed(f"{name} failed; the server's log says why") from None
        if not link.stack.inner:
            raise
        where = f"{name}, inside {link.outer_names()}" if link.depth else name
        raise _Attributed(f"{where}: {str(error).removeprefix(f'{name}: ')}") from None
    if link.reached > link.depth:
        return
    if link.depth + 1 < len(link.entries):
        link.unfit = (
            f"{name} never calls rest(), so {link.name_of(link.depth + 1)} cannot follow it"
        )
        return
    options = link.stack.options
    if options.stop and not options.keep_stop:
        link.notify(Warn(f"stop had no effect: it ends rest(), which {name} never calls"))
    try:
        if options.format and (cause := why_unfit(link, start)):
            link.unfit = f"{name} wrote a reply that breaks {options.format.name}: {cause}"
    except (ValueError, RuntimeError) as error:
        raise _Attributed(f"{', '.join(link.names())}: {error}") from None
