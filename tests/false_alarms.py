"""Counts how often the guards fire on real text: the files of the installed Python packages.

python -m tests.false_alarms [FILES_OF_EACH_KIND]
"""

import random
import re
import sys
import sysconfig
from collections import Counter
from itertools import pairwise
from pathlib import Path

from pyaici.guards import Redact
from pyaici.guards.edits import mend
from pyaici.guards.loops import find_loop

KINDS = {
    "code": (".py", ".h", ".js", ".cuh"),
    "prose": (".md", ".rst", ".txt"),
    "tables": (".csv", ".tsv"),
    "JSON": (".json",),
    "logs": (".log", "RECORD"),
}
REPLY_CHARS = 12_000


def replies(count):
    """For each kind, a piece of each of `count` files."""
    rng = random.Random(0)
    files = sorted(Path(sysconfig.get_path("purelib")).rglob("*"))
    for kind, endings in KINDS.items():
        own = [path for path in files if path.name.endswith(endings) and path.is_file()]
        for path in rng.sample(own, min(count, len(own))):
            text = path.read_text(encoding="utf-8", errors="replace")
            start = rng.randrange(max(1, len(text) - REPLY_CHARS))
            if text.strip():
                yield kind, path, text[start : start + REPLY_CHARS]


def breaks_a_loop(text):
    """The guard looks at the end of each line, and within long ones. It acts on a second sight."""
    ends = (match.end() for match in re.finditer(r".{0,255}\n|.{256}", text))
    return any(all(pair) for pair in pairwise(find_loop(text[:end]) for end in ends))


def edits(text, rng):
    """Quote a few lines of the text rightly, and with a slip. Say what the guard made of each."""
    lines = text.split("\n")
    first = rng.randrange(len(lines))
    quote = "\n".join(lines[first : first + rng.randint(1, 6)]).strip("\n")
    if len(quote.split()) < 4:
        return
    call = {"function": {"name": "read", "arguments": {"path": "a"}}}
    shown = "\n".join(f"{number:6}\t{line}" for number, line in enumerate(lines, 1))
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": shown}]
    yield "right, changed" if mend(messages, {"path": "a", "old_str": quote}) else "right, left"
    place = rng.randrange(len(quote))
    slipped = rng.choice([re.sub(" +", "  ", quote), quote[:place] + quote[place + 1 :]])
    if slipped not in text:
        mended = mend(messages, {"path": "a", "old_str": slipped}).get("old_str")
        # A slip at an edge may leave the span a character longer or shorter.
        is_right = mended and (mended.strip() in quote or quote.strip() in mended)
        yield "slip, mended" if is_right else "slip, misplaced" if mended else "slip, left"


def measure(count):
    counts, rng = Counter(), random.Random(0)
    redactors = {kind: Redact(kinds=[kind]) for kind in ("phone", "card", "key")}
    for kind, path, text in replies(count):
        fired = [f"redact {name}" for name, each in redactors.items() if each.find(text)[0]]
        fired += ["no-loops"] * breaks_a_loop(text)
        fired += [f"exact-edits: {outcome}" for outcome in edits(text, rng)]
        counts.update(["replies", f"replies: {kind}", *fired])
        if alarms := [each for each in fired if not each.endswith(("left", "mended"))]:
            print(*alarms, path)
    return counts


if __name__ == "__main__":
    for name, number in sorted(measure(int(sys.argv[1]) if sys.argv[1:] else 1000).items()):
        print(f"{number:6} {name}")
