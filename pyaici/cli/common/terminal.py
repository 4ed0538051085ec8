"""Text that is safe to show, and colour where it is wanted."""

import os
import re
import sys

# Control characters other than tab and newline, and those that reorder a line.
_HARMFUL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STYLES = {"forced": "36", "sampled": "32", "backtracked": "9;31", "inherited": "2"}


def harmless(text: str) -> str:
    """Spell out what a terminal would obey, since models and controllers can write anything."""
    return _HARMFUL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"


def painted(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{harmless(text)}\x1b[0m" if text else ""
