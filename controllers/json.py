"""Reply with JSON that fits a schema, and write again any field that fails its check.

    {"schema": {"type": "object", "properties": {"tags": {"type": "array"}}},
     "checks": {"/tags/*": "(?!misc$)[a-z]+"}}

All of JSON Schema is enforced. `checks` adds rules of your own: it maps a field's JSON Pointer,
with `*` for any item of an array, to a Python regex. A string there must match it in full, and so
must the JSON text of a number, a boolean or null.
The result is `{"value": ..., "retries": {path: count}}`.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

import pyaici.server as aici


class Arg(Struct, forbid_unknown_fields=True):
    schema: Annotated[dict[str, Any] | bool, Meta(description="A JSON Schema, of any draft")]
    checks: Annotated[
        dict[Annotated[str, Meta(pattern="^/")], str],
        Meta(description="For a field's path, a Python regex that it must match"),
    ] = {}
    max_retries: Annotated[
        int, Meta(ge=0, description="For each field in `checks`; after that the run fails")
    ] = 4
    retry_temperature: Annotated[
        Annotated[float, Meta(ge=0, le=2)] | None,
        Meta(description="For a value that is written again, in place of the request's"),
    ] = None
    whitespace: Annotated[
        Literal["flexible", "spaced", "compact"],
        Meta(description="The model's own; an optional space after commas and colons; or none"),
    ] = "flexible"
    extra_keys: Annotated[
        bool, Meta(description="Allow undeclared keys even where the schema does not invite them")
    ] = False
    prefill: Annotated[str, Meta(description="Forced ahead of the JSON")] = ""
    confidence: Annotated[bool, Meta(description="Report each field's probability")] = False


async def main() -> None:
    arg = aici.get_arg(Arg)
    constraint = aici.JsonConstraint(
        arg.schema,
        whitespace=arg.whitespace,
        extra_keys=arg.extra_keys,
        patterns=arg.checks,
        max_retries=arg.max_retries,
    )
    await aici.think()
    await aici.FixedTokens(arg.prefill, special=False)
    if arg.confidence:
        aici.track(logprobs=True)
    text = await aici.gen_text(
        constraint=constraint, max_tokens=None, retry_temperature=arg.retry_temperature
    )
    result = {"value": msgspec.json.decode(text), "retries": constraint.retries}
    if arg.confidence:
        result["confidence"] = {path: f.probability for path, f in aici.last_fields().items()}
    aici.set_result(result)


aici.log_level = 0
aici.start(main())
