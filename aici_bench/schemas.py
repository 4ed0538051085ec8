"""How many of a file's JSON Schemas are enforced, by us and by the libraries that vLLM uses.

Each line of the file is `{"name", "schema", "tests": [{"valid", "data"}]}`. A case passes if every
valid example can be written, byte by byte, and no invalid one can. Each valid one is tried as
`json.dumps` writes it with and without `indent` and `ensure_ascii`.
"""

import argparse
import importlib.util
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLMatcher

from vllm_aici.generation.compiled import LIMITS, token_trie
from vllm_aici.generation.constraints import JsonConstraint
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.matcher import BYTES
from vllm_aici.generation.schema import compile_schema
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Sample, Sampled, Splice, allows

Accepts = Callable[[str, bool], bool]  # a text, and whether it is whole or only a beginning

OUTCOMES = (
    "passed",
    "passed with extra_keys",
    "passed in another order of keys",
    "refused",
    "refused, with no valid example",
    "valid blocked",
    "invalid accepted",
)
_MAX_ORDER_TRIES = 3000
_DRAFTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft6": "http://json-schema.org/draft-06/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
}


class Example(msgspec.Struct):
    valid: bool
    data: Any


class Case(msgspec.Struct):
    name: str
    schema: dict[str, Any] | bool
    tests: list[Example] = []


def ours(schema: Any) -> Accepts:
    probe = _by_llguidance(compile_schema(schema, extra_keys=True).lark)

    def accepts(text: str, whole: bool) -> bool:
        return probe(text, whole) and (not whole or _is_written(schema, True, text))

    return accepts


def _is_written(schema: Any, extra_keys: bool, text: str) -> bool:
    """Whether a model that wants `text` gets it from a generation, with nothing taken back."""
    wanted, written = [*text.encode(), BYTES.eos_ids[0]], []
    try:
        generation = Generation(
            BYTES, Generate(), JsonConstraint(BYTES, schema, "flexible", extra_keys)
        )
        while not isinstance(action := generation.next(), Stop):
            if not isinstance(action, Sample):
                if not isinstance(action, Splice) or action.backtrack:
                    return False
                written += action.ff_tokens
                continue
            start, lease = len(written), action.lease
            for token in wanted[start : start + (lease.max_tokens if lease else 1)]:
                if action.mask and not allows(action.mask, token):
                    return False
                written.append(token)
                if lease and lease.until and allows(lease.until, token):
                    break
            if len(written) == start:
                return False
            generation.take(Sampled(0, written[start:], written[-1]))
    except RuntimeError:
        return False
    return generation.output.text == text.encode()


def llguidance(schema: Any) -> Accepts:
    return _by_llguidance(llguidance_grammar(schema))


def llguidance_grammar(schema: Any) -> str:
    return LLMatcher.grammar_from_json_schema(json.dumps({} if schema is True else schema))


def _by_llguidance(grammar: str) -> Accepts:
    start = LLMatcher(token_trie(BYTES), grammar, log_level=0, limits=LIMITS)
    if start.is_error():
        raise RuntimeError(start.get_error())

    def accepts(text: str, whole: bool) -> bool:
        matcher, tokens = start.deep_copy(), list(text.encode())
        fits = matcher.try_consume_tokens(tokens) == len(tokens)
        return fits and (not whole or matcher.is_accepting())

    return accepts


def xgrammar(schema: Any) -> Accepts:
    import xgrammar as xgr

    # With no tokens there are no masks to prepare, which is most of its time.
    compiler = xgr.GrammarCompiler(xgr.TokenizerInfo([]), max_threads=1, cache_enabled=False)
    grammar = compiler.compile_json_schema(json.dumps(schema), strict_mode=False)

    def accepts(text: str, whole: bool) -> bool:
        matcher = xgr.GrammarMatcher(grammar, terminate_without_stop_token=True)
        return matcher.accept_string(text) and (not whole or matcher.is_terminated())

    return accepts


SYSTEMS = {"vllm-aici": ours, "llguidance": llguidance, "xgrammar": xgrammar}


def judge(system: Callable[[Any], Accepts], case: Case) -> tuple[str, str]:
    """One of `OUTCOMES`, and the error or the example that led to it."""
    schema = case.schema
    if isinstance(schema, dict) and (draft := _DRAFTS.get(re.split("[/:]", case.name)[0])):
        schema = {"$schema": draft} | schema
    try:
        accepts = system(schema)
    except (RuntimeError, ValueError) as error:
        is_owed = not case.tests or any(test.valid for test in case.tests)
        return "refused" if is_owed else "refused, with no valid example", str(error)
    outcome = "passed", ""
    for test in sorted(case.tests, key=lambda test: test.valid):
        text = _dumps(test.data)
        if not test.valid:
            if accepts(text, True):
                return "invalid accepted", text
            continue
        if not accepts(text, True):
            if not (text := _in_some_order(accepts, test.data)):
                return "valid blocked", _dumps(test.data)
            outcome = "passed in another order of keys", _dumps(test.data)
        for spelling in _other_spellings(text):
            if not accepts(spelling, True):
                return "valid blocked", spelling
    if system is ours and outcome[0] == "passed":
        for text in (_dumps(test.data) for test in case.tests if test.valid):
            if not _is_written(schema, False, text):
                return "passed with extra_keys", text
    return outcome


def _other_spellings(text: str) -> list[str]:
    data = json.loads(text)
    options = product((None, 2), (False, True))
    spellings = {json.dumps(data, indent=n, ensure_ascii=is_ascii) for n, is_ascii in options}
    return sorted(spellings - {text})


def _in_some_order(accepts: Accepts, data: Any) -> str:
    """A text for `data` that is accepted, if a bounded search finds one."""
    tries = iter(range(_MAX_ORDER_TRIES))

    def fits(text: str) -> bool:
        return next(tries, None) is not None and accepts(text, False)

    def write(text: str, value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            yield from members(text + "{", value, "")
        elif isinstance(value, list):
            yield from items(text + "[", value, "")
        elif fits(text + _dumps(value)):
            yield text + _dumps(value)

    def members(text: str, left: dict[str, Any], comma: str) -> Iterator[str]:
        if not left and fits(text + "}"):
            yield text + "}"
        for key in left:
            # How a value is ordered within does not bear on what may follow it.
            if fits(head := f"{text}{comma}{_dumps(key)}: "):
                for longer in islice(write(head, left[key]), 1):
                    yield from members(longer, {k: v for k, v in left.items() if k != key}, ", ")

    def items(text: str, left: list[Any], comma: str) -> Iterator[str]:
        for item in left:
            if not (text := next(write(text + comma, item), "")):
                return
            comma = ", "
        yield text + "]"

    return next((text for text in write("", data) if accepts(text, True)), "")


def _dumps(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)


def read_cases(path: str) -> Iterator[Case]:
    with Path(path).open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield msgspec.json.decode(line, type=Case)
            except msgspec.DecodeError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None


def report(path: str, names: list[str], verbose: bool) -> str:
    cases = list(read_cases(path))
    if not cases:
        raise ValueError(f"{path} has no cases")
    rows = [
        f"| {len(cases)} cases | {' | '.join(OUTCOMES)} | CPU s |",
        "|---" * (len(OUTCOMES) + 2) + "|",
    ]
    for name in names:
        if name == "xgrammar" and importlib.util.find_spec(name) is None:
            rows.append(f"| {name} | not installed |")
            continue
        counts: Counter[str] = Counter()
        start = time.process_time()
        for case in cases:
            outcome, detail = judge(SYSTEMS[name], case)
            counts[outcome] += 1
            if verbose and outcome != "passed":
                print(f"{name}: {case.name!r}: {outcome}: {detail[:200]!r}", file=sys.stderr)
        cells = [name, *(str(counts[outcome]) for outcome in OUTCOMES)]
        rows.append(f"| {' | '.join(cells)} | {time.process_time() - start:.0f} |")
    return "\n".join(rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("JSON Schema coverage, in place of the workloads")
    group.add_argument("--schemas", metavar="FILE", help="schemas with examples, one a line")
    group.add_argument("--system", choices=SYSTEMS, action="append", help="default: all")
    group.add_argument("--mask-cost", metavar="TOKENIZER", help="time masks instead, with this one")
    group.add_argument("--failures", action="store_true", help="list the cases that do not pass")
