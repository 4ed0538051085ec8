"""The pages of the manual, and the examples in them.

- A Python block that starts a controller runs against the scripted model.
- One whose first line is `# NAME.py` is also saved, for the blocks after it on its page.
- Any other Python block, and each `$` line of a `console` block, runs against a real server. The
  other lines of a `console` block must be in the output.
- `<!-- tested by PATH -->` ahead of a block leaves it to a test that has what it needs.
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"(?:^<!-- tested by (\S+) -->\n+)?^```(\w*)\n(.*?)^```", re.S | re.M)


class Block(NamedTuple):
    tested_by: str
    language: str
    text: str

    @property
    def is_controller(self):
        starts = re.search(r"^aici\.(start|test|register)\(", self.text, re.M)
        return self.language == "python" and starts and '= """' not in self.text[: starts.start()]

    @property
    def filename(self):
        return (named := re.match(r"# (\w+\.py)\n", self.text)) and named[1]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return [Block(*groups) for groups in FENCED.findall(page.read_text(encoding="utf-8"))]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))
