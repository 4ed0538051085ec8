"""A controller that steers a model, too small to call tools, through the task of `agent_task`.

It only adds to logits, so the model's text is sampled like any other, and can be taken back. The
user's message names the fault that the model is to make.
"""

import json

import pyaici.server as aici

CLOSER = "</tool_call>"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n{CLOSER}"


READ = call("read")
EDIT = call("edit", old_string="colour = red", new_string="colour = blue")
FAULTS = {
    "none": EDIT,
    "empty": "",
    "loop": "I should think about what the colour is going to be. " * 30,
    "repeat": READ,
    "name": EDIT.replace("edit", "edits"),
    "arguments": EDIT.replace("new_string", "new_text"),
    "inexact": EDIT.replace("= red", "=  red"),
}


def toward(x, text, strength, start=None):
    """Favour what follows in `text`: after the reply from `start`, or else after any end of it."""
    wanted = [*aici.tokenize(text), aici.eos_token()]
    size, tokens = len(wanted), aici.tensor(wanted)
    last = aici.context()[-size:]
    if start is None:
        pairs = [(n, i) for n in range(size) for i in range(n)]
        differs = (
            last[aici.tensor([size - n + i for n, i in pairs])] != tokens[[i for _, i in pairs]]
        )
        misses = aici.tensor([0.0] * size).scatter_reduce([n for n, _ in pairs], differs, "sum")
        count = ((misses == 0) * aici.tensor([*range(size)])).argmax()
    else:
        count = aici.position() - start
        places = aici.tensor([*range(-size, 0)]) + count
        strength = strength * ((places < 0) | (tokens[places] == last)).all()
    return x + (aici.token_ids() == tokens[count]) * strength


async def main():
    start, messages = len(await aici.GetPrompt()), aici.conversation().messages
    results = [message["content"] for message in messages if message["role"] == "tool"]
    is_editing = bool(results) and "shape" in results[-1]
    right, wrong = "Done." if results else READ, None
    if is_editing:
        right, wrong = EDIT, FAULTS[messages[0]["content"]]
    elif messages[0]["content"] == "grammar":
        right, wrong = call("move", input="go 12"), call("move", input="go on")
    x = toward(aici.logits(), right, 40.0)
    if wrong is not None:
        x = toward(x, wrong, 70.0, start)
    ending = aici.tokenize(CLOSER)
    has_called = (aici.context()[-len(ending) :] == aici.tensor(ending)).all()
    with aici.set_logits(x + (aici.token_ids() == aici.eos_token()) * has_called * 200.0):
        await aici.rest()


aici.log_level = 0
aici.start(main())
