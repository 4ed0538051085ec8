"""The reply that a request would have had with no controller. It lies inside every stack.

Every token of it is the model's own draw. Text that a format forces has several spellings in
tokens, and what the model goes on to write depends on the one that it chose.
"""

from vllm_aici.controller.api.thoughts import answer_tokens, think
from vllm_aici.controller.generating import generate
from vllm_aici.controller.link import Link
from vllm_aici.controller.session import Session, current
from vllm_aici.generation.formats import Purpose
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Format


async def generate_reply(session: Session) -> None:
    options, start = session.link.stack.options, len(session.tokens)
    if options.format and not session.link.chat.grammar_thinks:
        await think()
    # Under a format, vLLM lists each token's share of what the mask allows.
    listed = options.logprobs if options.format else None
    if listed is not None:
        session.update_sampling(top_in_mask=listed)
    # The sampler enforces these, and it never sees forced text.
    is_restricted = options.bad_words or options.allowed_token_ids is not None
    fast_forward = session.link.fast_forward and not is_restricted
    while True:
        stop = _write(session, fast_forward)
        is_early = isinstance(stop.match, str) and len(session.tokens) - start <= options.min_tokens
        is_ignored = stop.reason == "eos" and options.ignore_eos
        goes_on = (is_early or is_ignored) and stop.match not in options.stop_token_ids
        if options.format or not (goes_on and session.tokens_left()):
            break
    has_ended = stop.reason != "max_tokens" and not goes_on
    if stop.reason == "constraint" and not fast_forward:
        has_ended = _end_format(session, len(session.tokens) - start)
    if listed is not None:
        session.update_sampling(top_in_mask=None)
    session.last_stop, session.cut_short = stop, not has_ended


def _write(session: Session, fast_forward: bool) -> Stop:
    options, vocabulary = session.link.stack.options, session.vocabulary
    source, stops = None, options.stop
    if wanted := options.format:
        source = _source(wanted, "match" if wanted.guidance and not fast_forward else "write")
        # A format could not go on after a stop that came too early, so the server finds these.
        stops = [] if options.min_tokens else stops
    instruction = Generate(
        source,
        fast_forward,
        mask=vocabulary.valid_mask,
        stop_texts=tuple(stop.encode() for stop in stops),
        stop_ids=tuple(set(options.stop_token_ids) - set(vocabulary.eos_ids)),
        keep_stop=options.keep_stop,
        max_tokens=session.tokens_left(),
        is_last=True,
    )
    return generate(session, instruction).stop


def _end_format(session: Session, count: int) -> bool:
    """Add the token that ends a complete text of `count` tokens. Return whether it had room."""
    options, vocabulary = session.link.stack.options, session.vocabulary
    assert options.format is not None
    if not session.tokens_left():
        return False
    ends = {*vocabulary.eos_ids, *(() if options.format.guidance else options.stop_token_ids)}
    if count < options.min_tokens:
        cause = f"{options.format.name} allowed no more than {count} tokens"
        session.link.warn(f"min_tokens is not met: {cause}", about_request=True)
    elif len(ends) > 1 or options.logprobs is not None:
        session.sample(vocabulary.mask_of(ends))
        return True
    session.splice(0, [vocabulary.eos_ids[0]])  # the model has no choice, so it takes no pass
    return True


def why_unfit(link: Link, start: int) -> str:
    """How the tokens from `start` on break the request's format, if they do."""
    wanted, vocabulary = link.stack.options.format, link.vocabulary
    assert wanted is not None
    tokens = current().tokens[start:]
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
