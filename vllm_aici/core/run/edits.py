"""Every change to a sequence's tokens. Each may raise `ControllerError`."""

from msgspec.structs import replace

from vllm_aici import protocol as p
from vllm_aici.core import events
from vllm_aici.core.reply import Reply
from vllm_aici.core.run import drafting
from vllm_aici.core.run.state import RunState
from vllm_aici.core.sampling import check_change, with_followers_by, with_readouts
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.core.states import advanced
from vllm_aici.errors import ControllerError


def set_prompt(run: RunState, sequence: Sequence, tokens: list[int]) -> None:
    if run.usage.sampled_tokens:
        raise ControllerError("the prompt can only be replaced before the first step")
    if tokens[: run.spec.media_end] != list(run.prompt[: run.spec.media_end]):
        raise ControllerError("the prompt can only be changed after its images and other media")
    if len(tokens) >= run.context.max_model_len:
        raise ControllerError(f"a prompt of {len(tokens)} tokens fills the model's context")
    run.context.checks.tokens(tokens)
    sequence.set_prompt(tokens)
    if run.reply:
        run.reply = Reply(tokens, run.context.vocabulary, run.spec.stack.options)
    run.emit(events.PromptSet(sequence.id, tokens))


def begin_sample(run: RunState, sequence: Sequence, sample: p.Sample) -> None:
    checks = run.context.checks
    run.micros[sequence.id] += sample.micros
    run.context.counts["controller_micros"] += sample.micros
    _set_sampling(run, sequence, sample.sampling)
    sequence.overrun = p.MAX_OVERRUN if sample.private else 0
    if not sample.private or sequence.private_from is None:
        sequence.private_from = len(sequence) if sample.private else None
    if (length := len(sequence)) >= run.limit(sequence) or sample.at_limit:
        if sample.private:
            run.tell(sequence, p.Sampled(0, [], -1))
        else:
            run.finish(sequence, "length")
        return
    lease = sample.lease
    if lease and sample.splices:
        raise ControllerError("a lease cannot have splices")
    first = sample.splices[0] if sample.splices else None
    is_certain = first and not (first.when_sampled or first.backtrack)
    sequence.then = first.ff_tokens if first and is_certain else sample.then
    checks.tokens(sequence.then)
    if lease and lease.until is not None:
        checks.mask_size(lease.until)
    drafts = (lease and lease.drafts) or ()
    if sequence.guess:
        sequence.heeds_guesses, sequence.guess = len(drafts) == len(sequence.guess), []
    sequence.path = tuple(p.Draft(draft.token, checks.mask(draft.mask)) for draft in drafts)
    mask = checks.mask(sample.mask)
    sequence.mask_repeats = sequence.mask_repeats + 1 if mask == sequence.mask else 0
    _set_mask(run, sequence, mask)
    hold = length if sample.hold is None else min(sample.hold, length)
    sequence.settled = max(sequence.settled, min(hold, run.reply_end(sequence)))
    sequence.leased, sequence.reads_drafts = lease is not None, sample.reads_drafts
    sequence.steered = lease is None or lease.steers
    sequence.call = sample
    pad(run, sequence)
    if sample.layout:
        drafting.lay_out(run, sequence, sample.layout)
    accept(run, sequence)


def _set_mask(run: RunState, sequence: Sequence, mask: bytes | None) -> None:
    sequence.mask = mask
    if run.restrictions:
        run.restrictions.check_mask(sequence)


def _set_sampling(run: RunState, sequence: Sequence, given: p.Sampling | None) -> None:
    old = sequence.sampling
    new = old if given is None else with_readouts(given, run.spec, run.request)
    if new.programs:
        new = with_followers_by(new, len(sequence))
    if new is not old and new != old:
        longest = min(run.reply_end(sequence), run.context.max_model_len)
        check_change(old, new, run.context, longest)
        sequence.sampling = new
        run.usage.ff_tokens += sum(len(f.prompt) for f in {*new.followers} - {*old.followers})


def veil(run: RunState, sequence: Sequence, rewind: p.Splice) -> None:
    """A client may not see what a preset takes back, and the likeliest tokens there would tell."""
    start, stack = max(0, len(sequence) - rewind.backtrack), run.spec.stack
    was_a_peek = sequence.private_from is not None and start >= sequence.private_from
    if stack.private and stack.options.logprobs and not was_a_peek:
        end = min(start + len(rewind.ff_tokens), run.limit(sequence))
        sequence.veiled.update(range(start, max(end, len(sequence))))


def apply_splice(run: RunState, sequence: Sequence, splice: p.Splice, unreported: int = 0) -> None:
    """`unreported` is 1 if the last token was just sampled and is in no event yet."""
    backtrack = splice.backtrack
    if backtrack > len(sequence):
        raise ControllerError(f"cannot backtrack {backtrack} of {len(sequence)} tokens")
    if len(sequence) - backtrack < run.spec.media_end:
        last = f"the prompt's last image or other media, which ends at {run.spec.media_end}"
        raise ControllerError(f"cannot backtrack into or before {last}")
    if run.reply:
        run.reply.check(sequence, splice)
    sequence.overrun = 0
    kept, context = len(sequence) - backtrack, run.context.max_model_len
    added = len(splice.ff_tokens) if splice.is_prompt and not run.reply else 0
    if added and kept + added >= context:
        prompt = f"a prompt of {kept + added} tokens"
        raise ControllerError(f"{prompt} is too long for the model's context of {context}")
    given = sequence.given = sequence.given.after(kept, added)
    room = max(0, run.limit(sequence) - kept)
    tokens = splice.ff_tokens[:room]
    run.context.checks.tokens(tokens)
    if backtrack or tokens:
        sequence.splice(backtrack, tokens, splice.keeps_seed)
        sequence.given = given
        options, is_own = run.spec.stack.options, not (splice.generated or sequence.has_searched)
        if is_own and (options.stop or options.stop_token_ids):
            sequence.own.update(range(len(sequence) - len(tokens), len(sequence)))
        sequence.has_searched = False
        run.usage.ff_tokens += len(tokens)
        run.context.counts["forced_tokens"] += len(tokens)
        run.context.counts["backtracked_tokens"] += backtrack
        told = events.Spliced(
            sequence.id, backtrack - unreported, tokens, True, reason=splice.reason
        )
        run.emit(told)
    if len(tokens) < len(splice.ff_tokens):
        run.finish(sequence, "length")


def accept(run: RunState, sequence: Sequence) -> None:
    while sequence.ahead and isinstance(sample := sequence.call, p.Sample):
        draw = sequence.ahead.popleft()
        if not sequence.continued_by(draw):
            sequence.discard_draws()
            return
        if draw.readout.fault:
            raise ControllerError(draw.readout.fault)
        if draw.mask is not None and not p.allows(draw.mask, draw.token):
            # A sampler returns some id even when nothing is left to choose from.
            raise ControllerError("the mask and the request's own limits allow no token")
        _append(run, sequence, sample, draw)


def _append(run: RunState, sequence: Sequence, sample: p.Sample, draw: Draw) -> None:
    token = draw.token
    run.count_step(sequence)
    if draw.readout.step and run.spec.stack.options.logprobs is not None:
        sequence.steps[len(sequence)] = draw.readout.step
    if draw.drafted:
        drafting.take(run, sequence)
    sequence.context.append(token)
    sequence.unfed += 1
    sequence.drawn.append(draw)
    if (values := draw.readout.next_states) or (sequence.states and sequence.states.values):
        sequence.states = advanced(draw.sampling, sequence.states, len(sequence), values)
    run.context.counts["sampled_tokens"] += 1

    splice = p.splice_for(token, sample.splices) if sample.splices else None
    replaced = 1 if splice and splice.backtrack else 0
    if run.spec.run_id and not replaced:
        step = draw.readout.step
        if step and draw.sampling.top_of_result:  # a client expects the model's own
            step = replace(step, top=[])
        run.emit(events.Spliced(sequence.id, 0, [token], False, step, draw.drafted))
    if splice:
        apply_splice(run, sequence, splice, unreported=replaced)

    if run.spec.program is None:
        sequence.drawn.clear()
        sequence.settled = len(sequence)
        if not run.spec.ignore_eos and token in run.context.vocabulary.eos_ids:
            run.finish(sequence, "eos")
        elif len(sequence) >= run.limit(sequence):
            run.finish(sequence, "length")
    elif sample.lease is None or not _lease_goes_on(run, sequence, sample.lease, token):
        _deliver(run, sequence, splice, replaced)
    elif sample.hold is None and not sample.private:
        sequence.settled = len(sequence)


def _lease_goes_on(run: RunState, sequence: Sequence, lease: p.Lease, token: int) -> bool:
    if lease.until and p.allows(lease.until, token):
        return False
    if len(sequence.drawn) == lease.max_tokens or len(sequence) >= run.limit(sequence):
        sequence.steered = lease.drafts is not None
        return False
    if lease.drafts is None:
        return True
    if not sequence.path or sequence.path[0].token != token:
        return False
    _set_mask(run, sequence, sequence.path[0].mask)
    sequence.path = sequence.path[1:]
    return True


def _deliver(run: RunState, sequence: Sequence, splice: p.Splice | None, replaced: int) -> None:
    drawn, sequence.drawn = sequence.drawn, []
    tokens = [] if replaced else [draw.token for draw in drawn]
    drafts, sequence.path = [], ()
    if sequence.reads_drafts and sequence.drafts:
        drafts = [*(draw.token for draw in sequence.ahead), *sequence.drafts][: p.MAX_DRAFTS]
    elif sequence.reads_drafts and not sequence.ahead:
        drafts = drafting.guess(run, sequence, run.context.price)
    sequence.guess = [] if sequence.drafts else drafts
    sampled = p.Sampled(
        backtrack=splice.backtrack - replaced if splice else 0,
        tokens=tokens + splice.ff_tokens if splice else tokens,
        sampled=drawn[-1].token,
        steps=[draw.readout.step for draw in drawn if draw.readout.step],
        drafts=drafts,
    )
    run.tell(sequence, sampled)


def pad(run: RunState, sequence: Sequence) -> None:
    if not sequence.context:
        sequence.context.append(run.context.pad_token)
        sequence.pad = 1
