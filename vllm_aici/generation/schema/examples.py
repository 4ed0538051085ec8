"""Skeletons of the values that fit a schema, from which a reply's keys can be guessed."""

import json
from itertools import count
from typing import Any

from vllm_aici.generation.schema.shapes import Shape

_MAX_BYTES = 4096
_MAX_VALUES = 400  # in one skeleton
_MAX_CONSTANTS = 64  # of one value
_MAX_DEPTH = 6
_VARIANTS = 4  # each takes another branch of the unions


def examples_of(root: Shape) -> bytes:
    """A JSON array of the skeletons, and then of the strings that their values are chosen from.

    The strings, and then deep parts, are dropped to fit. It is empty if there are no keys to show.
    """
    for depth in range(_MAX_DEPTH, 0, -1):
        constants: dict[str, None] = {}
        variants = (_example(root, variant, depth, constants) for variant in range(_VARIANTS))
        if not (texts := [text for text in dict.fromkeys(variants) if '": ' in text]):
            continue
        for kept in [*texts, *map(json.dumps, constants)], texts, texts[:1]:
            if len(whole := f"[{', '.join(kept)}]".encode()) <= _MAX_BYTES:
                return whole
    return b"[]"


def _example(root: Shape, variant: int, depth: int, constants: dict[str, None]) -> str:
    counter = count()

    def skeleton(shape: Shape, around: tuple[Shape, ...]) -> Any:
        is_shown = len(around) < depth and shape not in around and next(counter) < _MAX_VALUES
        objects = [parts for parts in shape.objects if parts.named]
        if objects and is_shown:
            named = objects[variant % len(objects)].named
            return {key: skeleton(value, (*around, shape)) for key, value in named.items()}
        if shape.arrays and shape.schemas and is_shown:
            parts = shape.arrays[variant % len(shape.arrays)]
            items = [*parts.named.values()] or parts.others[:1] * 2
            return [skeleton(item, (*around, shape)) for item in items]
        if len(shape.constants) <= _MAX_CONSTANTS:
            constants.update(dict.fromkeys(shape.constants))
        return "" if shape.lengths or shape.constants else 0

    return json.dumps(skeleton(root, ()), ensure_ascii=False)
