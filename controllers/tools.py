"""Let the model call tools in the middle of its reply, with its KV cache kept.

    {"tools": [{"name": "weather", "parameters": {"type": "object"}}], "required": true}

A call is `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, and always fits the tool's
schema. `calculator` runs here. Any other call goes to the client through `ask`. It is the
prompt's job to tell the model which tools there are. A call within its thinking is only a thought.
"""

import ast
import json
import operator
from fractions import Fraction
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

import pyaici.server as aici

OPEN, CLOSE = "<tool_call>", "</tool_call>"
CALCULATOR = {
    "type": "object",
    "properties": {"expression": {"type": "string", "pattern": r"^[0-9(-][0-9+*/(). -]{0,79}$"}},
    "required": ["expression"],
    "additionalProperties": False,
}
OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class Tool(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]+\Z")]
    parameters: dict[str, Any] | None = None
    # Unused, and accepted because OpenAI's function objects have them. Calls are always strict.
    description: str | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        """As in OpenAI's API, arguments are an object, and no `parameters` means an empty one."""
        if self.parameters is None:
            return {"type": "object", "additionalProperties": False}
        if self.parameters.get("type", "object") != "object":
            raise ValueError(f"the `parameters` of {self.name} must describe an object")
        return {**self.parameters, "type": "object"}


class Arg(Struct, forbid_unknown_fields=True):
    tools: Annotated[
        list[dict[str, Any]],
        Meta(description="OpenAI's function objects, each bare or in its `function` wrapper"),
    ] = []
    calculator: Annotated[bool, Meta(description="Offer the built-in calculator")] = True
    required: Annotated[bool, Meta(description="Begin with a call")] = False
    max_calls: Annotated[int, Meta(ge=1, description="The most calls in a reply")] = 8

    def __post_init__(self) -> None:
        names = [name for name, _ in self.schemas()] + ["calculator"] * self.calculator
        if not names or len(set(names)) < len(names):
            raise ValueError("`tools` needs at least one tool, and no name twice")

    def schemas(self) -> list[tuple[str, dict[str, Any]]]:
        bare = [unwrapped(tool) for tool in self.tools]
        return [(tool.name, tool.schema) for tool in msgspec.convert(bare, list[Tool])]


def unwrapped(tool: dict[str, Any]) -> Any:
    """Chat completions nest a function under its type, and the Responses API sets it beside."""
    if tool.get("type") != "function":
        return tool
    return tool.get("function") or {key: value for key, value in tool.items() if key != "type"}


def evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(left), evaluate(right))
    raise SyntaxError


def calculate(expression: str) -> int | float | str:
    """A mistake is told to the model, which may try again."""
    try:
        value = evaluate(ast.parse(expression, mode="eval").body)
    except SyntaxError:
        return "error: use numbers, + - * / and parentheses"
    except ZeroDivisionError:
        return "error: division by zero"
    return int(value) if value.denominator == 1 else float(value)


def stops_for(marker: str) -> list[str | int]:
    """A special token has no text that a stop could match."""
    tokens = aici.tokenize(marker)
    return [marker, *(token for token in tokens[:1] if not aici.detokenize([token]))]


def as_answer(result: Any) -> str:
    """Where the model has no token for a tag, only JSON's escape keeps a result from forging it."""
    text = json.dumps(result, ensure_ascii=False)
    for tag in OPEN, CLOSE, "<tool_response>", "</tool_response>":
        if aici.tokenize(tag) == aici.tokenize(tag, special=False):
            text = text.replace(tag, r"\u003c" + tag[1:])
    return text


def begins_in_thought(opener: str) -> bool:
    if parser := aici.reasoning():
        state = aici.thinking()
        return state == "open" or (state == "due" and parser.start == "implied")
    return aici.detokenize(aici.get_tokens()[-16:]).rstrip().endswith(opener.encode())


async def main() -> None:
    arg = aici.get_arg(Arg)
    schemas = dict(arg.schemas())
    if arg.calculator:
        schemas["calculator"] = CALCULATOR
    for schema in schemas.values():
        aici.JsonConstraint(schema)  # a bad one fails now, not at its first call
    await aici.GetPrompt()
    parser = aici.reasoning()
    opener, closer = (parser.open, parser.close) if parser else ("<think>", "</think>")
    is_thinking = begins_in_thought(opener)
    calls: list[dict[str, Any]] = []
    aici.set_result({"calls": calls})

    while True:
        if is_thinking or calls or not arg.required:
            stops = stops_for(closer) if is_thinking else stops_for(OPEN) + stops_for(opener)
            await aici.gen_tokens(stop_at=stops, keep_stop=False, max_tokens=None)
            stop = aici.last_stop()
            if stop is None or stop.reason != "stop_at":
                return
            if stop.match not in stops_for(OPEN):
                await aici.FixedTokens(closer if is_thinking else opener)
                is_thinking = not is_thinking
                continue
            if len(calls) == arg.max_calls:
                return
        await aici.FixedTokens(OPEN + '\n{"name": "')
        name = await aici.gen_text(one_of=list(schemas), followed_by='",', max_tokens=None)
        await aici.FixedTokens(' "arguments": ')
        arguments = json.loads(await aici.gen_text(json=schemas[name], followed_by="}\n"))
        await aici.FixedTokens(CLOSE)

        call = {"name": name, "arguments": arguments}
        if schemas[name] is CALCULATOR:
            result = calculate(arguments["expression"])
        else:
            result = await aici.ask(call)
        calls.append(call | {"result": result})
        aici.set_result({"calls": calls})
        await aici.FixedTokens("\n<tool_response>\n")
        await aici.FixedTokens(as_answer(result), special=False)
        await aici.FixedTokens("\n</tool_response>\n")


aici.log_level = 0
aici.start(main())
