"""`with ban(...)`: text that no generation inside may write."""

from collections.abc import Callable, Iterable

from msgspec import structs

from vllm_aici.controller.ban_scope import BanScope
from vllm_aici.controller.checks import as_bytes, check_list
from vllm_aici.controller.session import current
from vllm_aici.generation.bans import searches_for
from vllm_aici.generation.instruction import Ban


class ban:  # lower case, as it is used like a function
    """Keep phrases, and matches of regexes, out of all that is generated inside the block.

    When one appears, generation goes back and has the model choose otherwise. `rewinds` counts
    that, and `on_rewind` is called with each new count.
    """

    def __init__(
        self,
        phrases: Iterable[str | bytes] = (),
        regexes: Iterable[str] = (),
        ignore_case: bool = False,
        *,
        on_rewind: Callable[[int], object] | None = None,
    ) -> None:
        check_list("phrases", phrases)
        check_list("regexes", regexes)
        rule = Ban(
            tuple(as_bytes("a phrase", phrase) for phrase in phrases),
            tuple(as_bytes("a regex", source).decode() for source in regexes),
            bool(ignore_case),
        )
        self._is_empty = not searches_for(rule)
        self._scope = BanScope(rule, on_rewind)

    @property
    def rewinds(self) -> int:
        return self._scope.rewinds

    def __enter__(self) -> "ban":
        self._session = session = current()
        self._scope.open_at(session.end, session.lead)
        self._scope.depth = session.link.depth
        self._scope.ban = structs.replace(self._scope.ban, secret=session.link.private)
        if not self._is_empty:
            session.bans.append(self._scope)
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_empty:
            self._session.bans.remove(self._scope)


def is_banned(text: str | bytes) -> bool:
    """Whether a ban in scope would object if the reply went on with `text`, and ended there."""
    session, data = current(), as_bytes("text", text)
    end, lead = len(session.tokens), session.lead
    return any(scope.breach(session.spell, end, lead, data) for scope in session.bans)
