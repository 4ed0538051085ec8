"""Sampling many tokens for one answer, so that the engine does not wait for the controller."""

from collections.abc import Iterable

import regex

from vllm_aici.controller.api.branches import mask_of
from vllm_aici.controller.api.tokens import Token, TokenSet
from vllm_aici.controller.checks import as_bytes, check_count, check_list, check_mask
from vllm_aici.controller.generating import generate
from vllm_aici.controller.session import current, ready
from vllm_aici.generation.instruction import Generate

# Whatever makes a match depend on text around it, or on the direction of matching.
_CONTEXT = regex.compile(rb"\(\?(?![ims]*[:)]|P?<\w)|\(\*|\\[bBmMGKg0-9]|[*+?}]\+")
# A character beyond ASCII, any other escape, or a class.
_ATOM = regex.compile(r"(?s)(?P<wide>\\?[^\0-\x7f])|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*+\]")


async def sample_until(
    until: TokenSet | None = None, *, mask: TokenSet | None = None, max_tokens: int | None = None
) -> list[Token]:
    """Sample under one mask, up to and including EOS or a token of `until`.

    It gives what a loop of `NextToken` would, at the speed of a plain request.
    """
    session = await ready()
    ends = session.vocabulary.eos_mask if until is None else mask_of("until", until)
    allowed = session.vocabulary.valid_mask if mask is None else mask_of("mask", mask)
    check_mask(allowed)
    session.undo_heal()
    if max_tokens is None:
        max_tokens = max(1, session.tokens_left())
    check_count("max_tokens", max_tokens, least=1)
    return generate(session, Generate(mask=allowed, until=ends, max_tokens=max_tokens)).tokens


def tokens_containing(texts: Iterable[str | bytes]) -> TokenSet:
    """Every token that holds one of the texts whole."""
    check_list("texts", texts)
    tokens = TokenSet()
    for text in texts:
        tokens.add_mask(current().vocabulary.tokens_containing(as_bytes("a text", text)))
    return tokens


def tokens_completing(
    texts: Iterable[str | bytes] = (), regexes: Iterable[str | bytes] = ()
) -> TokenSet:
    """Every token in which one of the texts, or a match of one of the regexes, can end.

    The regexes are over bytes. The set may hold further tokens, but never lacks one.
    """
    check_list("texts", texts)
    check_list("regexes", regexes)
    vocabulary = current().vocabulary
    tokens = TokenSet()
    for text in texts:
        tokens.add_mask(vocabulary.tokens_that_may_complete(as_bytes("a text", text)))
    last_bytes = set().union(*(_last_bytes(as_bytes("a regex", source)) for source in regexes))
    if len(last_bytes) == 256:
        tokens.set_all(True)
    else:
        for byte in last_bytes:
            tokens.add_mask(vocabulary.tokens_containing(byte))
    return tokens


def byte_pattern(source: str) -> bytes:
    """A regex as one over UTF-8 bytes, in which `é+` still repeats the whole character."""

    def whole(atom: "regex.Match[str]") -> str:
        if atom["wide"]:
            return f"(?:{atom[0][-1]})"
        if not atom[0].isascii():
            raise ValueError(
                f"the class {atom[0]} would match single bytes of its characters; "
                "write those beyond ASCII as alternatives, like (?:é|ü)"
            )
        return atom[0]

    return _ATOM.sub(whole, source).encode()


def _last_bytes(source: bytes) -> list[bytes]:
    candidates = [bytes([byte]) for byte in range(256)]
    if _CONTEXT.search(source):
        return candidates
    backwards = regex.compile(source, regex.REVERSE)
    return [byte for byte in candidates if backwards.match(byte, partial=True)]
