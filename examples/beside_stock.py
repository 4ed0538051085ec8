"""One reply from stock vLLM and under drafts, with both times: python examples/beside_stock.py"""

import os
import sys
import time

import httpx

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
    },
    "required": ["name", "age", "city"],
}
QUESTION = (
    "The prize went to Tom Becker, 52, a baker from Berlin.\n\n"
    "Give this as JSON, with the keys name, age, city."
)


def main() -> int:
    client = httpx.Client(
        base_url=os.environ.get("AICI_API_BASE", "http://127.0.0.1:8000/v1/"),
        headers={"Authorization": f"Bearer {os.environ.get('AICI_API_KEY', 'none')}"},
        timeout=300,
    )
    request = {
        "model": client.get("models").raise_for_status().json()["data"][0]["id"],
        "messages": [{"role": "user", "content": QUESTION}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": SCHEMA}},
        "temperature": 0,
        "max_tokens": 64,
    }
    sides = {"no controller": {}, "copy-ahead": {"vllm_xargs": {"controller": "copy-ahead"}}}
    texts = []
    for name, extra in sides.items():
        for _ in range(2):  # the first request compiles the schema, and fills the prefix cache
            start = time.monotonic()
            reply = client.post("chat/completions", json=request | extra).raise_for_status()
        texts.append(reply.json()["choices"][0]["message"]["content"])
        print(f"{name:>13}: {time.monotonic() - start:5.2f} s  {texts[-1]!r}")
    is_same = texts[0] == texts[1]
    print("The two replies are the same." if is_same else "The replies differ.")
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
