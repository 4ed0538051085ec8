"""The controllers that the workloads run."""

import json
import textwrap
from typing import Any

from aici_bench.backend import Job

_FRAME = """\
import json, time
import pyaici.server as aici

aici.log_level = 0
arg = json.loads(aici.get_arg())

async def main():
{body}
aici.start(main())
"""

GENERATE = "await aici.gen_tokens(**arg)"

NEW_MASKS = """\
mask = aici.all_tokens()

class Step(aici.NextToken):
    def mid_process(self):
        return aici.MidProcessResult.bias(mask)

for token in range(100_000, 110_000):
    mask[token] = False
    await Step()
    until = time.monotonic() + arg["think_s"]
    while time.monotonic() < until:
        pass
"""

TEMPLATE = """\
for label in arg["labels"]:
    await aici.FixedTokens(label)
    await aici.gen_tokens(regex=arg["regex"], max_tokens=1)
"""

# `needed` is the number of distinct positions. Nothing follows a last token, so it needs none.
FORK = """\
await aici.gen_tokens(max_tokens=arg["lead"])
shared = len(aici.get_tokens())
await aici.FixedTokens(arg["openings"][await aici.fork(len(arg["openings"]))])
await aici.gen_tokens(max_tokens=arg["length"])
own = await aici.gather(len(aici.get_tokens()) - shared - 1)
aici.set_result({"needed": shared + sum(own.values())})
"""

BACKTRACK = """\
await aici.gen_tokens(max_tokens=arg["lead"])
label = aici.Label()
await aici.gen_tokens(max_tokens=arg["length"])
dropped = len(label.tokens_since()) - 1
await aici.FixedTokens(arg["opening"], following=label)
await aici.gen_tokens(max_tokens=arg["length"])
aici.set_result({"needed": dropped + len(aici.get_tokens()) - 1})
"""

EDITS = """\
await aici.GetPrompt()
while True:
    label = aici.Label() if arg["edit"] == "a backtrack" else None
    if label:
        await aici.FixedTokens(" so")
    await aici.gen_tokens(max_tokens=1)
    if arg["edit"]:
        await aici.FixedTokens(" and", following=label)
"""

SHORT_FORKS = """\
await aici.gen_tokens(max_tokens=1)
for child in range(1, arg["count"] + 1):
    if await aici.fork(2):
        return
    await aici.wait_forks(child)
"""

# A mask, a bias and a copy of a block.
EVERY_PATH = """\
aici.set_sampling(logit_bias={aici.eos_token(): -5.0})
await aici.gen_tokens(regex="[a-z ]+", max_tokens=2)
await aici.fork(2)
await aici.gen_tokens(max_tokens=2)
"""


def job(body: str, prompt: str, limit: int, salt: str | None = None, /, **arg: Any) -> Job:
    """A request for up to `limit` tokens that runs `body`, which sees the keywords as `arg`."""
    source = _FRAME.format(body=textwrap.indent(body, "    "))
    return Job(prompt, limit, salt, "pyctrl", source, json.dumps(arg))
