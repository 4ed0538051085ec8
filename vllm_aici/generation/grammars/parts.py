"""What a structural tag is read into, on its way to Lark. A plain `str` is a literal."""

from typing import NamedTuple

ANY_TEXT = "/(?s:.*)/"


class Text(NamedTuple):
    """Matches of a Lark terminal that contain none of `excludes`."""

    lark: str = ANY_TEXT
    excludes: tuple[str, ...] = ()
    is_free: bool = False  # and so it ends at the first match of the literal after it


class Rule(NamedTuple):
    body: "str | Parts"  # Lark, or parts that end in a literal
    capture: str = ""


class Either(NamedTuple):
    options: "list[Parts]"


class Repeat(NamedTuple):
    parts: "Parts"
    least: int = 0
    most: int | None = None


Parts = list[str | Text | Rule | Either | Repeat]
SPACE = Text(r"/[ \n\r\t]{0,16}/")
