"""Reply with JSON that fits a schema, and write again any field that fails its check.

    {"schema": {"type": "object", "properties": {"tags": {"type": "array"}}},
     "checks": {"/tags/*": "(?!misc$)[a-z]+"}}

`checks` is for what a schema cannot enforce, such as look-around and back-references. It maps a
field's path, with `*` for any item of an array, to a Python regex. A string there must match it in
full, and so must the JSON text of a number, a boolean or null. The result is
`{"value": ..., "retries": {path: count}}`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

import pyaici.server as aici

LEXEME = re.compile(rb'(?P<text>"(?:[^"\\]|\\.)*("|\\?$))(?P<key>:)?|[-+.\w]+|[][{}]')
OPEN_ENDED = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "prefixItems"}


class Arg(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any] | bool
    checks: dict[Annotated[str, Meta(pattern="^/")], str] = {}
    max_retries: Annotated[int, Meta(ge=0)] = 4  # for each field; after that the run fails
    retry_temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    prefill: str = ""  # forced ahead of the JSON

    def __post_init__(self) -> None:
        for path, pattern in self.checks.items():
            aici.require_private()  # Python's regexes backtrack
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"the check for {path} is not a regex: {error}") from None
            if not may_hold(self.schema, path):
                raise ValueError(f"the schema has no field {path} to check")


def may_hold(schema: Any, path: str) -> bool:
    """Catch a misspelt path, which would check nothing. What is not plainly wrong passes."""
    if not path or not isinstance(schema, dict) or schema.keys() & OPEN_ENDED:
        return True
    if isinstance(schema.get("properties"), dict) and not schema.get("additionalProperties"):
        fields = {f"/{key}": value for key, value in schema["properties"].items()}
    elif schema.get("type") == "array":
        fields = {"/*": schema.get("items")}
    else:
        return schema.get("type") not in ("string", "number", "integer", "boolean", "null")
    return any(
        f"{path}/".startswith(f"{step}/") and may_hold(value, path.removeprefix(step))
        for step, value in fields.items()
    )


def finished_fields(document: bytes) -> Iterator[tuple[str, int, str]]:
    """The path, offset and text of each scalar in a JSON document that may be unfinished."""
    path: list[str] = []
    for lexeme in LEXEME.finditer(document):
        if lexeme[0] in (b"{", b"["):
            path.append("/*")
        elif lexeme[0] in (b"}", b"]"):
            path.pop()
        elif lexeme["key"]:
            path[-1] = "/" + msgspec.json.decode(lexeme["text"])
        elif lexeme.end() < len(document):
            text = msgspec.json.decode(lexeme[0]) if lexeme["text"] else lexeme[0].decode()
            yield "".join(path), lexeme.start(), text


async def write_checked(arg: Arg, retries: Counter[str]) -> str:
    start = aici.Label()
    constraint = aici.JsonConstraint(arg.schema)
    failures: Counter[int] = Counter()  # by the field's offset
    temperature = None
    while True:
        await aici.gen_tokens(
            constraint=constraint, stop_at=[",", "]", "}"], max_tokens=None, temperature=temperature
        )
        tokens = start.tokens_since()
        offset = -1
        for path, offset, text in finished_fields(aici.detokenize(tokens)):
            if path in arg.checks and not re.fullmatch(arg.checks[path], text):
                failures[offset] += 1
                if failures[offset] > arg.max_retries:
                    raise ValueError(f"{path} still fails its check: {text!r}")
                retries[path] += 1
                break
        else:
            if constraint.eos_allowed():
                return start.text_since()
            if offset >= max(failures, default=0):
                temperature = None
            continue

        # Go back to the token in which the field starts. What stands before it is kept.
        while len(aici.detokenize(tokens)) > offset:
            tokens.pop()
        await aici.backtrack(len(start.tokens_since()) - len(tokens))
        constraint = aici.JsonConstraint(arg.schema)
        for token in tokens:
            constraint.append_token(token)
        temperature = arg.retry_temperature


async def main() -> None:
    arg = aici.get_arg(Arg)
    await aici.FixedTokens(arg.prefill, special=False)
    retries: Counter[str] = Counter()
    text = await (write_checked(arg, retries) if arg.checks else aici.gen_text(json=arg.schema))
    aici.set_result({"value": msgspec.json.decode(text), "retries": retries})


aici.log_level = 0
aici.start(main())
