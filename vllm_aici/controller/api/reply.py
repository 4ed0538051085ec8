"""The reply that a request would have had with no controller. It lies inside every stack."""

from vllm_aici.controller.api.gen import gen_tokens
from vllm_aici.controller.api.leases import sample_until
from vllm_aici.controller.api.thoughts import think
from vllm_aici.controller.link import Link
from vllm_aici.controller.session import Session
from vllm_aici.generation.formats import format_constraint
from vllm_aici.generation.stops import Stop


async def generate_reply(session: Session) -> None:
    options, left = session.link.stack.options, session.tokens_left()
    if options.format:
        if not session.link.chat.grammar_thinks:
            await think()
        session.undo_heal()
        constraint = format_constraint(session.vocabulary, options.format)
        fast_forward = session.link.fast_forward
        await gen_tokens(
            constraint=constraint, max_tokens=session.tokens_left(), fast_forward=fast_forward
        )
    elif left and (last := (await sample_until())[-1]) in session.vocabulary.eos_ids:
        session.last_stop = Stop("eos", True, last)
    else:
        session.last_stop = Stop("max_tokens", False)
    session.cut_short = session.last_stop is not None and session.last_stop.reason == "max_tokens"


def why_unfit(link: Link, tokens: list[int]) -> str:
    """How these tokens break the request's format, if they do."""
    assert link.stack.options.format is not None
    constraint = format_constraint(link.vocabulary, link.stack.options.format)
    try:
        for count, token in enumerate(tokens):
            if not constraint.token_allowed(token):
                text = link.vocabulary.detokenize(tokens[: count + 1]).decode(errors="replace")
                return f"it goes wrong at the end of {text[-60:]!r}"
            constraint.append_token(token)
        if not constraint.eos_allowed():
            return "it is unfinished"
        constraint.append_token(link.vocabulary.eos_ids[0])
    except RuntimeError as failed_check:
        return str(failed_check)
    return ""
