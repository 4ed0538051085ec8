"""Tokenizers of three families, and ways to exercise a constraint with no model."""

from functools import cache
from importlib.resources import files
from types import SimpleNamespace

from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.stops import Stop
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.protocol import Sample, Sampled
from vllm_aici.vocabulary import Vocabulary, byte_spec, load_spec, spec_from_tokenizer

BYTES = Vocabulary(byte_spec())
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ["byte-level", "sentencepiece", "tiktoken"]


@cache
def mistral_tokenizer(family):
    from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    data = files("mistral_common") / "data"
    if family == "tiktoken":
        return Tekkenizer.from_file(str(data / "tekken_240911.json"))
    return SentencePieceTokenizer(str(data / "mistral_instruct_tokenizer_240323.model.v3"))


@cache
def vocabulary_of(family):
    if family == "byte-level":
        return Vocabulary(load_spec(SMOL))
    inner = mistral_tokenizer(family)
    wrapper = SimpleNamespace(tokenizer=inner)  # as vLLM's MistralTokenizer holds it
    return Vocabulary(spec_from_tokenizer(wrapper, vocab_size=inner.n_words, eos_ids=[2]))


def mask(constraint):
    allowed = TokenSet(constraint.vocabulary.size)
    constraint.allow_tokens(allowed)
    return allowed


def allowed_texts(constraint):
    return {constraint.vocabulary.token_bytes(token) for token in mask(constraint).ids()}


def feed(constraint, text):
    """Append `text` for as long as the masks allow it. Return whether all of it went in."""
    for token in constraint.vocabulary.tokenize(text, special=False):
        fits = constraint.token_allowed(token)
        assert fits == mask(constraint)[token]
        if not fits:
            return False
        constraint.append_token(token)
    return True


def matches(constraint, text):
    return feed(constraint, text) and constraint.eos_allowed()


def walk(constraint, rng, favoured='"]},', patience=10, max_tokens=300):
    """The bytes of a random completion, or None if it runs too long.

    To get anywhere it often picks a character of `favoured`. After `patience` tokens it does so
    more, and ends as soon as it may.
    """
    vocabulary = constraint.vocabulary
    favourites = [vocabulary.tokenize(char)[0] for char in favoured]
    tokens = []
    while len(tokens) < max_tokens:
        late = len(tokens) >= patience
        if constraint.eos_forced() or (late and constraint.eos_allowed()):
            return vocabulary.detokenize(tokens)
        step = constraint.forced_tokens() if rng.random() < 0.5 else []
        if not step:
            allowed = mask(constraint)
            allowed.remove_mask(vocabulary.eos_mask)
            choices = [token for token in favourites if allowed[token]]
            if not choices or rng.random() > (0.85 if late else 0.5):
                choices = list(allowed.ids())
            assert choices, f"dead end after {vocabulary.detokenize(tokens)}"
            step = [rng.choice(choices)]
        for token in step:
            assert vocabulary.token_bytes(token), "a control token"
            constraint.append_token(token)
        tokens += step
    return None


def passes(constraint, text):
    """Whether `text` gets through the masks and the checks."""
    try:
        for token in (*constraint.vocabulary.tokenize(text, special=False), BYTES.eos_ids[0]):
            constraint.append_token(token)
    except RuntimeError:
        return False
    return True


def generate(constraint, choose, max_tokens=300):
    """Run the generation machine, with `choose(text, allowed ids)` for a model.

    Return the text, or None if it runs too long, and each text that could have been streamed.
    """
    vocabulary = constraint.vocabulary
    generation = Generation(vocabulary, Generate(max_tokens=max_tokens), constraint)
    streamed, allowed = [], TokenSet(vocabulary.size)
    while not isinstance(action := generation.next(), Stop):
        if isinstance(action, Sample):
            streamed.append(vocabulary.detokenize(generation.output.tokens[: action.hold]))
            allowed.bits[:] = action.mask
            token = choose(bytes(generation.output.text), list(allowed.ids()))
            generation.take(Sampled(0, [token], token))
    text = bytes(generation.output.text)
    assert all(map(text.startswith, streamed)), "streamed text was taken back"
    return text.decode() if action.complete else None, streamed


def at_random(rng, favoured, patience=12):
    """A model of bytes that likes `favoured`, and in time the first of them that it may write."""

    def choose(text, allowed):
        liked = [token for token in (BYTES.eos_ids[0], *favoured.encode()) if token in allowed]
        if liked and len(text) > patience and rng.random() < 0.5:
            return liked[0]
        return rng.choice(liked if liked and rng.random() < 0.9 else allowed)

    return choose


def wanting(*texts):
    """A model of bytes that writes the first of `texts` that is still open to it."""

    def choose(text, allowed):
        for wanted in ([*wanted.encode(), BYTES.eos_ids[0]] for wanted in texts):
            if wanted[: len(text)] == [*text] and wanted[len(text)] in allowed:
                return wanted[len(text)]
        return next((token for token in b'"]}' if token in allowed), allowed[-1])

    return choose
