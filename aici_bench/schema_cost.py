"""The CPU time of a schema's masks and checks, beside bare llguidance's on the same tokens."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import thread_time
from typing import Any

from llguidance import LLMatcher

from aici_bench.schemas import llguidance_grammar, read_cases
from vllm_aici.generation.compiled import LIMITS, token_trie
from vllm_aici.generation.constraints import JsonConstraint, preload
from vllm_aici.generation.schema import compile_schema
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.vocabulary import Vocabulary, load_spec

MAX_CASES = 150


def report(path: str, tokenizer: str) -> str:
    """Each schema is new, and is used for its first valid example, if both sides can write that."""
    vocabulary = Vocabulary(load_spec(tokenizer))
    preload(vocabulary)
    cases = list(read_cases(path))
    total: Counter[str] = Counter()
    for case in cases[:: len(cases) // MAX_CASES + 1]:
        for data in [test.data for test in case.tests if test.valid][:1]:
            with suppress(RuntimeError):
                total.update(
                    _measure(vocabulary, case.schema, json.dumps(data, ensure_ascii=False))
                )
    if not total:
        raise ValueError(f"{path} has no valid example that both sides can write")

    def row(title: str, ours: str, theirs: str, per: str, goal: str) -> str:
        times = (f"{total[name] / (total[per] or 1) * 1e6:.1f}" for name in (ours, theirs))
        ratio = total[ours] / (total[theirs] or 1)
        return f"| {title} | {' | '.join(times)} | {ratio:.3f} | {goal} |"

    return "\n".join(
        [
            f"| {total['cases']} schemas, {total['tokens']} tokens | µs | other | ratio | goal |",
            "|---" * 5 + "|",
            row("A mask, against llguidance's", "mask", "bare mask", "tokens", "at most 1.3"),
            row("Compiling, against llguidance", "compile", "bare compile", "cases", ""),
            row(
                "Checks where the grammar is exact, against the rest of our time",
                *("exact check", "exact rest", "exact cases", "at most 0.05"),
            ),
        ]
    )


def _measure(vocabulary: Vocabulary, schema: Any, text: str) -> dict[str, float]:
    tokens = vocabulary.tokenize(text, special=False)
    spent: dict[str, float] = {"cases": 1, "tokens": len(tokens)}

    @contextmanager
    def timing(name: str) -> Iterator[None]:
        start = thread_time()
        yield
        spent[name] = thread_time() - start

    with timing("bare compile"):
        grammar = llguidance_grammar(schema)
        bare = LLMatcher(token_trie(vocabulary), grammar, log_level=0, limits=LIMITS)
    with timing("bare mask"):
        for token in tokens:
            bare.compute_bitmask()
            bare.consume_token(token)
    if bare.is_error():
        raise RuntimeError(bare.get_error())

    with timing("compile"):
        constraint = JsonConstraint(vocabulary, schema, extra_keys=True)
        checks = constraint.checks()
    allowed = TokenSet(vocabulary.size)
    with timing("mask"):
        for token in tokens:
            constraint.allow_tokens(allowed)
            constraint.append_token(token)
    texts = [vocabulary.detokenize(tokens[: n + 1]) for n in range(len(tokens))]
    with timing("check"):
        for so_far in texts:
            for check in checks:
                check.inspect(so_far, final=False)
                _ = check.pending_from
        checks[-1].inspect(texts[-1], final=True)
    if not compile_schema(schema, extra_keys=True).root.is_checked:
        rest = spent["compile"] + spent["mask"]
        spent |= {"exact cases": 1, "exact check": spent["check"], "exact rest": rest}
    return spent
