"""Each sampler's rule in plain NumPy and loops, with none of the package's code.

A rule takes the model's row and the tokens so far, and returns the row to sample from.
"""

import math

import numpy as np


def log_softmax(x):
    x = np.asarray(x, float) - np.max(x)
    return x - np.log(np.exp(x).sum())


def keeping(x, kept):
    return np.where(kept, x, -np.inf)


def top_n_sigma(n):
    return lambda x, tokens: keeping(x, x >= x.max() - n * x[np.isfinite(x)].std())


def no_repeat_ngram(n):
    def rule(x, tokens):
        seen = {tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1)}
        tail = tuple(tokens[len(tokens) - n + 1 :])
        return keeping(x, [(*tail, token) not in seen for token in range(len(x))])

    return rule


def dry(multiplier, base, allowed_length, breakers, texts=(), window=None):
    """`breakers` are tokens, and `texts` are breakers of several bytes, for a model of bytes."""

    def rule(x, tokens):
        ends = [
            i + 1
            for i in range(len(tokens))
            for t in texts
            if [*t] == [*tokens[: i + 1]][-len(t) :]
        ]
        limit = min(50, len(tokens) - max(ends, default=0))
        longest, tokens = {}, tokens[-window:] if window else tokens
        for i, token in enumerate(tokens):
            n = 0
            while n < min(i, limit) and tokens[i - 1 - n] == tokens[-1 - n] not in breakers:
                n += 1
            longest[token] = max(n, longest.get(token, 0))
        x = x.copy()
        for token, n in longest.items():
            if n >= allowed_length and token not in breakers:
                x[token] -= multiplier * base ** (n - allowed_length)
        return x

    return rule


def xtc(threshold):
    def rule(x, tokens):
        likely = sorted(np.flatnonzero(np.exp(log_softmax(x)) >= threshold), key=x.__getitem__)
        x = x.copy()
        x[likely[1:]] = -np.inf
        return x

    return rule


def typical(mass):
    def rule(x, tokens):
        logprobs = {t: value for t, value in enumerate(log_softmax(x)) if value > -math.inf}
        entropy = -sum(math.exp(value) * value for value in logprobs.values())
        kept, total = np.zeros(len(x), bool), 0
        for token in sorted(logprobs, key=lambda t: abs(-logprobs[t] - entropy)):
            kept[token] = total < mass
            total += math.exp(logprobs[token])
        return keeping(x, kept)

    return rule


def mirostat(tau, eta):
    """Call it for each token of one reply in turn."""
    mu, last = 2 * tau, None

    def rule(x, tokens):
        nonlocal mu, last
        if last is not None:
            mu -= eta * (-log_softmax(last)[tokens[-1]] / math.log(2) - tau)
        last = keeping(x, (-log_softmax(x) / math.log(2) <= mu) | (x == x.max()))
        return last

    return rule


# An outer entry that reports what the rest of the stack drew, and the mass that was left to it.
RECORDER = """import pyaici.server as aici
async def main():
    await aici.GetPrompt()
    aici.track(dropped_mass=True)
    start = aici.Label()
    await aici.rest()
    aici.set_result([[step.token, step.log_kept_mass] for step in start.steps_since()])
aici.start(main())
"""


def check_steps(steps, prompt, rows, rule, greedy, valid):
    """`steps` is the recorder's result, and `rows` has the model's logits before each of them."""
    tokens, changed = list(prompt), 0
    for (token, log_kept), raw in zip(steps, rows, strict=True):
        x = keeping(raw, valid)
        wanted = rule(x, tokens)
        kept = np.exp(log_softmax(raw))[wanted > -np.inf].sum()
        assert abs(math.log(kept) - log_kept) < 2e-3, f"another set after {len(tokens)} tokens"
        assert wanted[token] > (wanted.max() - 2e-3 if greedy else -np.inf)
        changed += not np.array_equal(wanted, x)
        tokens.append(token)
    assert changed, "the rule never had anything to do"
