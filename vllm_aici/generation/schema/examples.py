"""Skeletons of the values that fit a schema, from which a reply's keys can be guessed."""

import json
from itertools import count
from typing import Any

from vllm_aici.generation.schema.shapes import Shape

_MAX_BYTES = 4096
_MAX_VALUES = 400  # in one skeleton
_MAX_DEPTH = 6
_VARIANTS = 4  # each takes another branch of the unions


def examples_of(root: Shape) -> bytes:
    """A JSON array. Deep parts are dropped to fit, and it is empty if there are no keys to show."""
    for depth in range(_MAX_DEPTH, 0, -1):
        variants = dict.fromkeys(_example(root, variant, depth) for variant in range(_VARIANTS))
        texts = [text for text in variants if '": ' in text]
        for kept in texts, texts[:1]:
            if len(whole := f"[{', '.join(kept)}]".encode()) <= _MAX_BYTES:
                return whole
    return b"[]"


def _example(root: Shape, variant: int, depth: int) -> str:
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
        return "" if shape.lengths else 0

    return json.dumps(skeleton(root, ()), ensure_ascii=False)
