"""What `turn` adds is prompt."""

import pytest

import pyaici
import pyaici.server as aici
from pyaici import testing
from tests.constraint_tools import SMOL


def test_max_tokens_counts_only_what_lies_outside_the_turns():
    @pyaici.program(max_tokens=10)
    async def talk(text: str) -> list[int]:
        def left():
            return aici.get_request().tokens_left

        await aici.turn(text)
        lefts = [left(), len(await aici.gen_tokens(regex="[ab]{50}", max_tokens=3))]
        start = aici.Label()
        await aici.turn(text)
        await aici.fork(2)
        lefts.append(left())
        await aici.FixedTokens([30], following=start)
        return [*lefts, left(), len(await aici.gen_tokens(regex="[ab]{50}", max_tokens=5))]

    assert talk.test("word " * 300, tokenizer=SMOL) == [10, 3, 7, 6, 5]


def test_the_limit_still_ends_a_run_that_has_taken_a_turn_back():
    source = """
import pyaici.server as aici
async def main():
    await aici.turn("Hi")
    start = aici.Label()
    await aici.turn("word " * 300)
    await aici.FixedTokens([5000] * 100, following=start)
aici.start(main())
"""
    (fork,) = testing.run(source, tokenizer=SMOL, max_tokens=10).forks
    assert (fork.finish_reason, fork.token_ids.count(5000)) == ("length", 10)


def test_a_document_that_is_too_long_is_an_error_with_both_lengths():
    @pyaici.program(max_tokens=10)
    async def read(words: int) -> int:
        await aici.turn(" word" * words)
        return 1

    limit = testing.CONTEXT_LENGTH
    cause = rf"a prompt of \d+ tokens is too long for the model's context of {limit}"
    with pytest.raises(pyaici.ControllerFailed, match=cause):
        read.test(limit, tokenizer=SMOL)
