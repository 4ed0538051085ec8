"""What the real model writes under `json`, beside what it writes under stock's own grammar.

A prompt that repeats one line makes even a small model want that line.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def complete(server, prompt, temperature=0, **body):
    completion = server.openai.completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=60,
        temperature=temperature,
        timeout=200,
        extra_body=body,
    )
    return completion.choices[0].text


def ours(server, schema, prompt, **body):
    arg = json.dumps({"schema": schema})
    xargs = {"controller": "json", "controller_arg": arg}
    return complete(server, prompt, vllm_xargs=xargs, **body)


def stock(server, schema, prompt, **body):
    return complete(server, prompt, structured_outputs={"json": schema}, **body)


@pytest.mark.parametrize(
    ("schema", "line"),
    [
        (record(age=INTEGER, size=INTEGER), '{"size": 1, "age": 2}'),
        (record(["city"], city={"enum": ["Kiel", "Köln"]}), r'{"city": "K\u00f6ln"}'),
        (record(["path"], path=STRING | {"maxLength": 7}), r'{"path": "usr\/bin"}'),
    ],
)
def test_the_model_gets_a_spelling_that_stock_blocks(server, schema, line):
    prompt = f"{line}\n" * 5
    assert ours(server, schema, prompt) == line
    assert stock(server, schema, prompt) != line


def test_what_we_allow_beyond_stock_leads_no_model_astray(server):
    """Each line has a comma or a backslash that we allow, and that leads to nothing valid."""
    person = record(["name", "age"], name=STRING, zip=STRING, age=INTEGER)
    cases = [
        (person, '{"name": "Ann", "age": 30, "city": "Oslo"}'),
        (person, '{\n  "name": "Ann",\n  "age": 30,\n  "city": "Oslo"\n}'),
        (record(zip=STRING, name=STRING), '{"name": "Ann", "city": "Oslo"}'),
        (record(["word"], word=STRING | {"pattern": "^[a-z]{1,9}$"}), r'{"word": "one\ntwo"}'),
        (record(["word"], word=STRING | {"pattern": "^[a-z]{1,9}$"}), r'{"word": "caf\u00e9"}'),
        (record(["pet"], pet={"enum": ["cat", "dog"]}), r'{"pet": "\"dog\""}'),
    ]

    def replies(side):
        with ThreadPoolExecutor(len(cases)) as pool:
            return list(pool.map(lambda case: side(server, case[0], f"{case[1]}\n" * 5), cases))

    assert replies(ours) == replies(stock)


@pytest.mark.parametrize("seed", range(4))
def test_a_backslash_that_is_taken_back_leaves_a_seeded_reply_as_stocks(server, seed):
    schema = record(["word"], word=STRING | {"pattern": "^[a-z ]{1,30}$"})
    prompt, drawn = '{"word": "one\\ntwo"}\n' * 5, {"temperature": 1, "seed": seed}
    assert ours(server, schema, prompt, **drawn) == stock(server, schema, prompt, **drawn)
