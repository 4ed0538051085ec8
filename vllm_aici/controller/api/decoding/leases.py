"""Sampling many tokens for one answer, so that the engine does not wait for the controller."""

from collections.abc import Iterable

from vllm_aici.controller.api.branches import mask_of
from vllm_aici.controller.api.tokens import Token, TokenSet
from vllm_aici.controller.checks import as_bytes, check_count, check_list, check_mask
from vllm_aici.controller.generating import generate
from vllm_aici.controller.session import current, ready
from vllm_aici.generation.constraints.base import check_text
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.charsets import Chars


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


def tokens_completing(texts: Iterable[str | bytes] = (), regexes: Iterable[str] = ()) -> TokenSet:
    """Every token in which one of the texts, or a match of one of the regexes, can end.

    The set may hold further tokens, but never lacks one.
    """
    check_list("texts", texts)
    check_list("regexes", regexes)
    vocabulary, tokens = current().vocabulary, TokenSet()
    for text in texts:
        tokens.add_mask(vocabulary.tokens_that_may_complete(as_bytes("a text", text)))
    for source in regexes:
        tree = syntax.parse(check_text("a regex", source), to_write=False)
        chars, may_be_empty = _last_characters(tree)
        # With these, whether a match ends here depends on text that is not part of it.
        if may_be_empty or any(isinstance(node, _CONTEXT) for node in syntax.walk(tree)):
            tokens.set_all(True)
            break
        for byte in _last_bytes(chars):
            tokens.add_mask(vocabulary.tokens_containing(bytes([byte])))
    return tokens


_CONTEXT = syntax.Look, syntax.Boundary, syntax.Reference


def _last_characters(node: syntax.Node) -> tuple[Chars, bool]:
    """Those that a match can end with, and whether it can be empty."""
    match node:
        case Chars():
            return node, False
        case syntax.Group(body):
            return _last_characters(body)
        case syntax.Repeat(body, least):
            chars, may_be_empty = _last_characters(body)
            return chars, may_be_empty or not least
        case syntax.Choice(parts):
            endings = [_last_characters(part) for part in parts]
            ranges = (span for chars, _ in endings for span in chars.ranges)
            return Chars.spanning(ranges), any(may_be_empty for _, may_be_empty in endings)
        case syntax.Sequence(parts):
            chars = Chars()
            for more, may_be_empty in map(_last_characters, reversed(parts)):
                chars |= more
                if not may_be_empty:
                    return chars, False
            return chars, True
    return Chars(), True


def _last_bytes(chars: Chars) -> set[int]:
    """In UTF-8 there are 128 of one byte, and beyond those the last byte repeats every 64."""
    codes = (code for low, high in chars.ranges for code in range(low, min(high, low + 191) + 1))
    return {code if code < 0x80 else 0x80 | code & 0x3F for code in codes}
