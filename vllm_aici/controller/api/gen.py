"""`gen_tokens` and `gen_text`: their arguments."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Literal, ParamSpec

from msgspec import UNSET, UnsetType, structs

from vllm_aici.controller.api.decoding.sampling import check_sampling, overrides_of
from vllm_aici.controller.api.tokens import Token, detokenize, tokens_repr
from vllm_aici.controller.api.variables import check_name, set_var
from vllm_aici.controller.checks import as_bytes, check_count, check_tokens
from vllm_aici.controller.generating import generate
from vllm_aici.controller.session import current, logs_steps, ready
from vllm_aici.generation import constraints
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.stops import Stop

DEFAULT_MAX_TOKENS = 20

StopAt = str | bytes | Token | Sequence[str | bytes | Token]
Split = Literal["word", "char", "sentence"]
Whitespace = Literal["spaced", "flexible", "compact"]
Arguments = ParamSpec("Arguments")
Schema = Mapping[str, Any] | bool | str


async def gen_tokens(
    regex: str | None = None,
    yacc: str | None = None,
    substring: str | None = None,
    substring_end: str = '"',
    options: Sequence[str | bytes] | None = None,
    store_var: str | None = None,
    stop_at: StopAt | None = None,
    max_tokens: int | UnsetType | None = UNSET,
    *,
    json: Schema | None = None,
    lark: str | None = None,
    one_of: Sequence[str | bytes] | None = None,
    constraint: constraints.Constraint | None = None,
    substring_split: Split = "word",
    fast_forward: bool = True,
    stop_regex: str | None = None,
    keep_stop: bool = True,
    followed_by: str | None = None,
    max_bytes: int | None = None,
    max_words: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    special: bool = False,
    gbnf: str | None = None,
    whitespace: Whitespace = "flexible",
    extra_keys: bool = False,
    retry_temperature: float | None = None,
    whole_characters: bool = False,
) -> list[Token]:
    """Generate under at most one constraint, and return the tokens.

    It ends at EOS (which is kept), when the constraint allows nothing more, at a stop, or at a
    limit; `last_stop` tells which. `max_tokens` is 20 by default only where there is no
    constraint and no stop. Text that failed a check is written again at `retry_temperature`, if
    that is given. With `special`, free text may have special tokens, and `options` may spell them.
    With `whole_characters`, one that `max_tokens` leaves unfinished is taken back.
    """
    session = await ready()
    sources: dict[str, tuple[Any, ...]] = {
        "regex": (regex,),
        "yacc": (yacc,),
        "substring": (substring, substring_end, substring_split),
        "options": (options, special),
        "json": (json, whitespace, extra_keys),
        "lark": (lark,),
        "gbnf": (gbnf,),
        "one_of": (one_of,),
    }
    given = [kind for kind, arguments in sources.items() if arguments[0] is not None]
    source = Source(given[0], sources[given[0]]) if given else None
    if constraint is not None:
        given.append("constraint")
    if len(given) > 1:
        raise ValueError(f"give at most one constraint, not {' and '.join(given)}")
    if store_var is not None:
        check_name(store_var)
    if json is None and (whitespace != "flexible" or extra_keys):
        raise ValueError(f"`{'extra_keys' if extra_keys else 'whitespace'}` is only for `json`")
    if retry_temperature is not None:
        check_sampling({"temperature": retry_temperature})
    stops = (
        stop_at if isinstance(stop_at, list | tuple) else [] if stop_at in (None, "") else [stop_at]
    )
    if max_tokens is UNSET:
        has_an_end = given or stops or stop_regex is not None or followed_by
        max_tokens = None if has_an_end else DEFAULT_MAX_TOKENS
    limits = {"max_tokens": max_tokens, "max_bytes": max_bytes, "max_words": max_words}
    for name, limit in limits.items():
        if limit is not None:
            check_count(name, limit)
    overrides = overrides_of(temperature=temperature, top_p=top_p, top_k=top_k)
    if not isinstance(stop_regex, str | None):
        stop_regex = as_bytes("stop_regex", stop_regex)
    instruction = Generate(
        source,
        fast_forward,
        mask=session.vocabulary.valid_mask if special else None,
        stop_texts=tuple(as_bytes("stop_at", s) for s in stops if not isinstance(s, int)),
        stop_ids=tuple(check_tokens(session.link, [s for s in stops if isinstance(s, int)])),
        stop_regex=stop_regex,
        keep_stop=keep_stop,
        followed_by=b"" if followed_by is None else as_bytes("followed_by", followed_by),
        max_tokens=max_tokens,
        max_bytes=max_bytes,
        max_words=max_words,
        retry_temperature=retry_temperature,
        whole_characters=whole_characters,
    )
    sampling = structs.replace(session.sampling, **overrides)
    outcome = generate(session, instruction, sampling, constraint)
    session.last_stop, tokens = outcome.stop, outcome.result
    if store_var is not None:
        set_var(store_var, detokenize(tokens))
    if logs_steps():
        print("GEN:", tokens_repr(tokens))
    return tokens


def _for_text(
    tokens_of: Callable[Arguments, Awaitable[list[Token]]],
) -> Callable[Arguments, Coroutine[Any, Any, str]]:
    """This gives editors and type checkers the arguments of `gen_text`, with no second list."""

    async def gen_text(*args: Arguments.args, **options: Arguments.kwargs) -> str:
        """Like `gen_tokens`, but return the text. `whole_characters` is on by default.

        Invalid UTF-8 becomes replacement characters.
        """
        options.setdefault("whole_characters", True)
        return detokenize(await tokens_of(*args, **options)).decode(errors="replace")

    gen_text.__qualname__ = "gen_text"  # for the warning that it was never awaited
    return gen_text


gen_text = _for_text(gen_tokens)


def last_stop() -> Stop | None:
    """What ended this fork's last `gen_tokens` or `gen_text`."""
    return current().last_stop
