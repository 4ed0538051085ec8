import json

import pytest

from aici_bench import schemas

PAIR = {"properties": {"a": {}, "b": {}}, "required": ["a"], "additionalProperties": False}
CASES = [
    ("unique", {"uniqueItems": True}, [(True, [1, 2]), (False, [1, 1])]),
    ("order", PAIR, [(True, {"b": 1, "a": {}})]),
    ("mislabelled as valid", PAIR, [(True, {"c": 1})]),
    ("mislabelled as invalid", PAIR, [(False, {"a": 1})]),
    ("escapes", {"enum": ["é"]}, [(True, "é")]),
    ("extra", {"properties": {}}, [(True, {"a": 1})]),
    ("impossible", False, [(False, 1)]),
]


def test_each_outcome_is_counted(tmp_path):
    lines = [
        json.dumps(
            {"name": name, "schema": schema, "tests": [{"valid": v, "data": d} for v, d in tests]}
        )
        for name, schema, tests in CASES
    ]
    file = tmp_path / "cases.jsonl"
    file.write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    ours, theirs = schemas.report(str(file), ["vllm-aici", "llguidance"], False).splitlines()[2:]
    assert ours.startswith("| vllm-aici | 2 | 1 | 1 | 0 | 1 | 1 | 1 |")
    assert theirs.startswith("| llguidance | 1 | 0 | 1 | 1 | 1 | 2 | 1 |")


def test_a_bad_line_is_named(tmp_path):
    (file := tmp_path / "cases.jsonl").write_text('\n{"name": "a"}')
    with pytest.raises(ValueError, match=r"line 2: .*`schema`"):
        schemas.report(str(file), ["vllm-aici"], False)
