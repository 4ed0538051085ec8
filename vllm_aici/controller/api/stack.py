"""Stacks: controllers nested like web middleware.

All entries share one process and one session. `rest` runs the next entry from its top level to
its end before it returns, so whatever an outer entry has in scope holds for all that is inside.
"""

import contextlib
from collections.abc import Iterator

from vllm_aici.controller.api.reply import generate_reply, why_unfit
from vllm_aici.controller.link import Link
from vllm_aici.controller.session import ready
from vllm_aici.errors import ControllerError


class _Attributed(ControllerError):
    """An error that names its entry, and passes through the outer ones unchanged."""


async def rest(*, fast_forward: bool = True) -> str:
    """Run the remainder of the stack, and return the text that it added.

    After the last entry, generate the reply as the request would have with no controller.
    `last_stop` tells how that ended. If tokens ran out, the fork ends with `length` once its
    controllers return. `fast_forward` is that of `gen_tokens`, for the request's own format.
    """
    session = await ready()
    link = session.link
    # Not a `Label`, which would hold the text back. `heal` may spell two tokens anew.
    start = max(0, len(session.tokens) - 2)
    before = session.vocabulary.detokenize(session.tokens[start:] + session.healed)
    link.reached = link.depth + 1
    outer, link.fast_forward = link.fast_forward, link.fast_forward and fast_forward
    try:
        if link.reached < len(link.entries):
            with session.nested():
                link.run_entry()
        else:
            await generate_reply(session)
    except (ValueError, RuntimeError) as error:
        raise _Attributed(f"{', '.join(_all_names(link))}: {error}") from None
    finally:
        link.fast_forward = outer
    text = session.vocabulary.detokenize(session.tokens[start:] + session.healed)
    return text.removeprefix(before).decode(errors="replace")


def inner_names(link: Link) -> list[str]:
    return _all_names(link, link.depth + 1)


@contextlib.contextmanager
def entered(link: Link) -> Iterator[None]:
    """Around the run of an entry: name it in its errors, and see that it left nothing undone."""
    name, start = link.name_of(link.depth), len(link.tokens)
    try:
        yield
    except _Attributed:
        raise
    except ControllerError as error:
        if link.private:
            raise _Attributed(f"{name} failed; its operator can run it to see why") from None
        raise _Attributed(f"{name}: {error}" if link.stack.inner else str(error)) from None
    if link.reached > link.depth:
        return
    if link.depth + 1 < len(link.entries):
        link.unfit = (
            f"{name} never calls rest(), so {link.name_of(link.depth + 1)} cannot follow it"
        )
    elif link.stack.options.format and (cause := why_unfit(link, link.tokens[start:])):
        link.unfit = f"{name} wrote a reply that breaks {link.stack.options.format.name}: {cause}"


def _all_names(link: Link, depth: int = 0) -> list[str]:
    names = [link.name_of(inner) for inner in range(depth, len(link.entries))]
    reply_format = link.stack.options.format
    return [*dict.fromkeys(names), *([reply_format.name] if reply_format else [])]
