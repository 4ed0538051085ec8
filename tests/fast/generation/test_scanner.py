import gc
import json

import pytest

from vllm_aici.generation.schema.scanner import Scanner, values

DOCUMENT = {"a/b": [1, -2.5e-9, {"~": 'x\\"]é'}, []], "": {"k": None}, "z": True}


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_each_span_holds_the_value_at_its_path(layout):
    text = json.dumps(DOCUMENT, ensure_ascii=False, **layout).encode()
    found = values(text)
    assert [value.pointer for value in found] == [
        *("/a~1b/0", "/a~1b/1", "/a~1b/2/~0", "/a~1b/2", "/a~1b/3", "/a~1b", "//k", "/", "/z", "")
    ]
    for value in found:
        expected = DOCUMENT
        for step in value.path:
            expected = expected[step]
        assert json.loads(text[value.start : value.end]) == expected


def test_neither_the_pieces_nor_a_rewind_change_what_is_found():
    text = json.dumps(DOCUMENT, ensure_ascii=False).encode()
    whole = Scanner().scan(text)
    for cut in range(len(text)):
        scanner = Scanner()
        before = [value for end in range(cut + 1) for value in scanner.scan(text[:end])]
        scanner.scan(text)
        scanner.rewind(cut)
        assert before + scanner.scan(text) == whole


def test_a_number_stays_open_until_something_follows():
    scanner = Scanner()
    assert scanner.scan(b"12") == []
    assert [(value.start, value.end) for value in scanner.scan(b"123", final=True)] == [(0, 3)]


def test_a_long_text_gives_the_garbage_collector_nothing_to_visit():
    scanner, text = Scanner(), json.dumps(["a", 1] * 5000).encode()
    gc.collect()
    before = len(gc.get_objects())
    scanner.scan(text)
    gc.collect()
    assert len(gc.get_objects()) - before < 100
