"""Says whether two replies are the same, and if not, why.

Rounding depends on what else is in a batch, so two right replies can part where two tokens are
nearly tied. The judge has the model compare the two tokens at which they part, in a fresh request.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from aici_bench.backend import Refused
from aici_bench.differential.answers import Answer, Choice, Position, ask
from aici_bench.differential.corpus import Case
from aici_bench.live import Live

Verdict = Literal[
    "same",
    "near tie",
    "stock refuses it",  # such as tools, on a server that has no parser for them
    "stock blocks the model's choice",
    "stock blocks an alternative",  # so only the log probabilities differ
    "stock's reply is invalid",
    "stock's reply does not end",
    "different",  # the one verdict that is a fault
]
_Side = Literal["stock", "ours", "neither"]
# A reply that is still unfinished after this many tokens counts as endless.
_PATIENCE = 128


class Finding(NamedTuple):
    case: Case
    verdict: Verdict
    detail: str = ""


class Judge:
    def __init__(self, live: Live, tolerance: float) -> None:
        self._live = live
        self._tolerance = tolerance

    def compare(self, case: Case, stock: Answer, ours: Answer) -> Finding:
        if stock.error:
            return Finding(case, "stock refuses it", stock.error)
        if ours.error:
            return Finding(case, "different", ours.error)
        if not stock.choices or stock.choices.keys() != ours.choices.keys():
            return Finding(case, "different", f"choices {[*ours.choices]}, not {[*stock.choices]}")
        finding, has_parted = Finding(case, "same"), False
        for index, theirs in stock.choices.items():
            mine = ours.choices[index]
            if case.replaces_format and not mine.is_cut:
                # A controller ends its reply itself, with no EOS.
                mine, ours.usage = (
                    replace(mine, tokens=mine.tokens + theirs.tokens[-1:]),
                    stock.usage,
                )
            if detail := _difference(theirs, mine):
                found = Finding(case, self._explain(case, index, stock, theirs, mine), detail)
            else:
                found = self._compare_logprobs(case, theirs.logprobs, mine.logprobs)
            if found.verdict == "different":
                return found
            has_parted = has_parted or bool(detail)
            finding = finding if found.verdict == "same" else found
        if not has_parted and stock.usage != ours.usage:
            return Finding(case, "different", f"usage {ours.usage}, not {stock.usage}")
        return finding

    def _compare_logprobs(self, case: Case, stock: list[Position], ours: list[Position]) -> Finding:
        if len(stock) != len(ours):
            return Finding(case, "different", f"{len(ours)} log probabilities, not {len(stock)}")
        finding = Finding(case, "same")
        for index, (theirs, mine) in enumerate(zip(stock, ours, strict=True)):
            if self._agree(case, theirs, mine):
                continue
            detail = f"at {index}, {mine}, not {theirs}"
            if not (case.has_format and self._agree(case, theirs, _within_mask(theirs, mine))):
                return Finding(case, "different", detail)
            finding = Finding(case, "stock blocks an alternative", detail)
        return finding

    def _agree(self, case: Case, stock: Position, ours: Position) -> bool:
        """The likeliest are compared by rank, since rounding may swap two of them."""
        theirs, mine = (
            [each.logprob, *heapq.nlargest(2, each.top.values())] for each in (stock, ours)
        )
        # Under a format they are shares of a mask, and two masks may differ in unlikely tokens.
        scale: Callable[[float], float] = math.exp if case.has_format else float
        pairs = zip_longest(theirs, mine, fillvalue=-math.inf)
        return all(abs(scale(a) - scale(b)) <= self._tolerance for a, b in pairs)

    def _explain(
        self, case: Case, index: int, answer: Answer, stock: Choice, ours: Choice
    ) -> Verdict:
        prompt, theirs, mine = answer.prompt, stock.tokens, ours.tokens
        if not prompt:
            prompt, theirs, mine = self._as_tokens(case, stock, ours)
        pairs = enumerate(zip(theirs, mine, strict=False))
        if (at := next((i for i, (a, b) in pairs if a != b), None)) is None:
            return "different"  # the model made the same choices
        if not self._exists(theirs[at]):
            return "stock's reply is invalid"
        side = self._preferred(case, index, prompt, theirs[:at], theirs[at], mine[at])
        if side == "neither":
            return "near tie"
        # Only a format gives two masks cause to differ. Its one effect on thinking is that we open
        # the block, where the parser waits for one.
        thinks_otherwise = at > 0 and stock.reasoning != ours.reasoning
        if not case.has_format or thinks_otherwise or not _is_valid(case, ours):
            return "different"
        if side == "ours":
            return "stock blocks the model's choice"
        return self._fault_of_stock(case)

    def _preferred(
        self, case: Case, index: int, prompt: list[int], before: list[int], stock: int, ours: int
    ) -> _Side:
        """Whose token the request's sampling takes, even if the other gains the tolerance."""
        fields, bias = case.fields, {}
        for token in stock, ours:
            # The text so far goes in as a prompt, which these two penalties would not count.
            count = before.count(token)
            penalty = fields.get("frequency_penalty", 0) * count
            penalty += fields.get("presence_penalty", 0) * bool(count)
            bias[token] = fields.get("logit_bias", {}).get(str(token), 0) - penalty
        sampling = {
            name: fields[name] for name in ("temperature", "repetition_penalty") if name in fields
        }
        if "seed" in fields:
            sampling |= {"seed": fields["seed"] + index, "top_p": 1, "top_k": 0}

        def wins_when_helped(token: int) -> bool:
            helped = bias | {token: bias[token] + self._tolerance}
            limits = {"allowed_token_ids": [stock, ours], "logit_bias": helped}
            return self._next(prompt + before, **sampling, **limits)["token_ids"] == [token]

        if not wins_when_helped(ours):
            return "stock"
        return "neither" if wins_when_helped(stock) else "ours"

    def _fault_of_stock(self, case: Case) -> Verdict:
        fields = {**case.fields, "max_tokens": _PATIENCE, "stop": None}
        choices = ask(self._live, replace(case, fields=fields)).choices.values()
        if any(choice.is_cut for choice in choices):
            return "stock's reply does not end"
        return (
            "different" if all(_is_valid(case, c) for c in choices) else "stock's reply is invalid"
        )

    def _as_tokens(self, case: Case, stock: Choice, ours: Choice) -> list[list[int]]:
        """The prompt and both texts, for a route that gives no tokens."""
        chat = replace(case, route="chat")
        theirs, mine = ask(self._live, chat), ask(self._live, chat, controlled=True)
        prompt, again = theirs.prompt, [theirs.choices[0], mine.choices[0]]
        if [*map(_words, again)] == [_words(stock), _words(ours)]:
            return [prompt, *(choice.tokens for choice in again)]
        # Rounding has gone another way this time.
        body = {"model": self._live.model, "add_special_tokens": False}
        texts = [
            self._live.post("../tokenize", {**body, "prompt": choice.text})["tokens"]
            for choice in (stock, ours)
        ]
        short, long = sorted(texts, key=len)
        has_ended = not (stock if short is texts[0] else ours).is_cut
        if has_ended and len(short) < len(long) and short == long[: len(short)]:
            other = self._next(prompt + short, logit_bias={long[len(short)]: -100})
            if other["finish_reason"] == "stop":
                short += other["token_ids"]  # the EOS, which has no text
        return [prompt, *texts]

    def _exists(self, token: int) -> bool:
        """A model may have more logits than its tokenizer has tokens, and stock can draw those."""
        try:
            body = {"model": self._live.model, "tokens": [token]}
            return bool(self._live.post("../detokenize", body)["prompt"])
        except Refused as refusal:
            return "out of vocabulary" not in str(refusal)

    def _next(self, tokens: list[int], **fields: Any) -> dict[str, Any]:
        body = {"model": self._live.model, "prompt": tokens, "max_tokens": 1, "temperature": 0}
        reply = self._live.post("completions", {**body, "return_token_ids": True, **fields})
        return reply["choices"][0]


def _words(choice: Choice) -> tuple[str, str]:
    return choice.reasoning, choice.text


def _difference(stock: Choice, ours: Choice) -> str:
    for name in "text", "reasoning", "calls", "tokens", "finish_reason", "stop_reason":
        if (mine := getattr(ours, name)) != (theirs := getattr(stock, name)):
            return f"{name} {mine!r}, not {theirs!r}"
    return ""


def _within_mask(stock: Position, ours: Position) -> Position:
    """Our shares without the tokens that stock would have listed if its mask allowed them."""
    least = min(stock.top.values(), default=0.0)
    kept = {text: value for text, value in ours.top.items() if text in stock.top or value <= least}
    blocked = sum(math.exp(ours.top[text]) for text in ours.top.keys() - kept.keys())
    rest = math.log(max(1 - blocked, 1e-9))
    return Position(ours.logprob - rest, {text: value - rest for text, value in kept.items()})


def _is_valid(case: Case, choice: Choice) -> bool:
    """A reply that was cut short cannot be judged, and passes."""
    texts = [arguments for _, arguments in choice.calls.values()] or [choice.text]
    return choice.is_cut or all(map(case.accepts, texts))
