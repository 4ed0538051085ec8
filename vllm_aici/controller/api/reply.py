"""The reply that a request would have had with no controller. It lies inside every stack."""

from vllm_aici.controller.api.thoughts import answer_tokens, think
from vllm_aici.controller.generating import generate
from vllm_aici.controller.link import Link
from vllm_aici.controller.session import Session
from vllm_aici.generation.formats import Purpose
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.protocol import Format


async def generate_reply(session: Session) -> None:
    options, fast_forward = session.link.stack.options, session.link.fast_forward
    if options.format and not session.link.chat.grammar_thinks:
        await think()
    # The sampler enforces these, and it never sees forced text.
    if options.bad_words or options.allowed_token_ids is not None:
        fast_forward = False
    while True:
        # A stop string counts only once `min_tokens` are reached, which the server sees to.
        stops = [] if options.min_tokens else options.stop
        instruction = Generate(
            _source(options.format, "write" if fast_forward else "match")
            if options.format
            else None,
            fast_forward,
            mask=session.vocabulary.valid_mask,
            stop_texts=tuple(stop.encode() for stop in stops),
            stop_ids=tuple(set(options.stop_token_ids) - set(session.vocabulary.eos_ids)),
            keep_stop=options.keep_stop,
            max_tokens=session.tokens_left(),
        )
        stop = generate(session, instruction).stop
        assert stop is not None
        if not (stop.reason == "eos" and options.ignore_eos and not options.format):
            break
    if stop.reason == "constraint" and not fast_forward and session.tokens_left():
        session.sample(session.vocabulary.eos_mask)
    session.last_stop, session.cut_short = stop, stop.reason == "max_tokens"


def why_unfit(link: Link, start: int) -> str:
    """How the tokens from `start` on break the request's format, if they do."""
    wanted, vocabulary = link.stack.options.format, link.vocabulary
    assert wanted is not None
    tokens = link.tokens[start:]
    if not link.chat.grammar_thinks:
        tokens = answer_tokens(vocabulary, tokens)
    constraint = _source(wanted, "judge").make(vocabulary, b"")
    try:
        for count, token in enumerate(tokens):
            if not constraint.token_allowed(token):
                text = vocabulary.detokenize(tokens[: count + 1]).decode(errors="replace")
                return f"it goes wrong at the end of {text[-60:]!r}"
            constraint.append_token(token)
        if not constraint.eos_allowed():
            return "it is unfinished"
        constraint.append_token(vocabulary.eos_ids[0])
    except RuntimeError as failed_check:
        return str(failed_check)
    return ""


def _source(wanted: Format, purpose: Purpose) -> Source:
    return Source("format", (wanted.kind, wanted.source, wanted.whitespace, purpose))
