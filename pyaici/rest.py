"""AICI's client, for the scripts written against it. New code is better off with `Client`."""

import json
import os
import sys
import time
from typing import Any
from urllib.parse import urljoin

import requests

from pyaici.endpoint import default_url, error_message, split_url

base_url = default_url()
# 0 prints errors, 1 the first fork's text, 2 its logs, 3 all logs, 4 requests too, 5 raw lines too.
log_level = 1
ast_module = ""  # unused here; AICI's tests keep a module id in it

_TIMEOUT_S = (10, 600)  # to connect, and between two reads
_JSON_OUT = "JSON-OUT: "


def require_explicit_base_url() -> None:
    if not os.environ.get("AICI_API_BASE"):
        sys.exit(f"Set AICI_API_BASE to the server's URL, such as {default_url()}")


def req(tp: str, path: str, base_url: str | None = None, **kwargs: Any) -> requests.Response:
    """Send the HTTP method `tp` to a path under the base URL, or under its host if absolute."""
    base, key = split_url(base_url or globals()["base_url"])
    url = urljoin(base, path)
    # vLLM reads the second. The first is what a proxy made for AICI expects.
    headers = {"api-key": key, "authorization": f"Bearer {key}"} if key else {}
    headers |= kwargs.pop("headers", None) or {}
    if log_level >= 4:
        print(f"{tp.upper()} {url}")
        if "json" in kwargs:
            print(json.dumps(kwargs["json"]))
    kwargs.setdefault("timeout", _TIMEOUT_S)
    return requests.request(tp, url, headers=headers, **kwargs)


def detect_prefixes() -> list[str]:
    """The paths under which AICI's proxy serves its models. A plain server has only the root."""
    response = req("get", "/proxy/info")
    return response.json()["prefixes"] if response.status_code == 200 else ["/"]


def upload_module(file_path: str | os.PathLike[str]) -> str:
    with open(file_path, "rb") as file:
        params = {"filename": os.path.basename(file_path)}
        upload = _ok(req("post", "controllers", data=file.read(), params=params)).json()
    if log_level >= 1:
        print(
            f"uploaded {upload['module_id'][:8]}: {upload['wasm_size']} bytes, "
            f"{upload['compiled_size']} compiled"
        )
    return upload["module_id"]


def tag_module(module_id: str, tags: list[str]) -> list[dict[str, Any]]:
    body = {"module_id": module_id, "tags": tags}
    made = _ok(req("post", "controllers/tags", json=body)).json()["tags"]
    if log_level >= 1:
        for tag in made:
            print(pp_tag(tag))
    return made


def list_tags() -> list[dict[str, Any]]:
    return _ok(req("get", "controllers/tags")).json()["tags"]


def pp_tag(d: dict[str, Any]) -> str:
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(d["updated_at"]))
    return (
        f"{d['tag']} -> {d['module_id'][:8]} ({d['wasm_size']} bytes, {d['compiled_size']} "
        f"compiled; {when} by {d['updated_by']})"
    )


def run_controller(
    *,
    controller: str,
    controller_arg: Any = "",
    prompt: str = "",
    temperature: float | None = None,
    max_tokens: int | None = 200,
    base_url: str | None = None,
) -> dict[str, Any]:
    """Run until the end or the first error, which is returned under `error` and not raised."""
    body = _without_none(
        {
            "controller": controller,
            "controller_arg": controller_arg,
            "prompt": prompt,
            "temperature": temperature,
            "max_tokens": max_tokens,
        }
    )
    run: dict[str, Any] = {
        "request": body,
        "response": [],
        "text": [""],
        "logs": [""],
        "json_out": [[]],
        "storage": {},
        "raw_storage": {},
        "error": None,
        "usage": {},
        "timing": {},
        "tps": {},
    }
    started = time.perf_counter()
    with _ok(req("post", "run", base_url, json=body, stream=True)) as response:
        run["timing"]["http_response"] = time.perf_counter() - started
        for line in filter(None, response.iter_lines(chunk_size=None)):
            if log_level >= 5:
                print(line.decode(errors="replace"))
            if line == b"data: [DONE]":
                break
            if not line.startswith(b"data: {"):
                raise RuntimeError(f"unexpected line in the stream: {line[:200]!r}")
            _add_event(run, json.loads(line[6:]), time.perf_counter() - started)
            if run["error"] is not None:
                break
        else:
            raise RuntimeError("the stream ended before the run did")
    if not run["usage"]:
        raise RuntimeError("the stream reported no usage")
    timing = run["timing"]
    run["tps"]["sampling"] = run["usage"]["sampled_tokens"] / timing["last_token"]
    if log_level == 1:
        print()
    return run


def _add_event(run: dict[str, Any], event: dict[str, Any], elapsed_s: float) -> None:
    run["response"].append(event)
    run["usage"] = event.get("usage", run["usage"])
    timing = run["timing"]
    timing.setdefault("data0", elapsed_s)
    if "forks" not in event:
        return
    if "first_token" not in timing:
        timing["first_token"] = elapsed_s
        run["tps"]["prompt"] = event["usage"]["ff_tokens"] / elapsed_s
    timing["last_token"] = elapsed_s
    for fork in event["forks"]:
        _add_fork(run, fork)
        _print_fork(fork)


def _add_fork(run: dict[str, Any], fork: dict[str, Any]) -> None:
    index = fork["index"]
    while len(run["text"]) <= index:
        run["text"].append("")
        run["logs"].append("")
        run["json_out"].append([])
    run["text"][index] += fork["text"]
    run["logs"][index] += fork["logs"]
    for line in fork["logs"].split("\n"):
        if line.startswith(_JSON_OUT):
            run["json_out"][index].append(json.loads(line.removeprefix(_JSON_OUT)))
    for command in fork.get("storage", []):
        # As in AICI, an append replaces the value here, though not on the server.
        if write := command.get("WriteVar"):
            run["raw_storage"][write["name"]] = write["value"]
            run["storage"][write["name"]] = bytes.fromhex(write["value"]).decode(errors="ignore")
    if fork.get("error") and run["error"] is None:
        run["error"] = fork["error"]


def _print_fork(fork: dict[str, Any]) -> None:
    if log_level >= 3:
        for line in fork["logs"].splitlines():
            print(f"[{fork['index']}]: {line}")
    elif log_level >= 1 and fork["index"] == 0:
        print(fork["text" if log_level == 1 else "logs"], end="", flush=True)
    if fork.get("error") and log_level < 3:  # at 3 the logs have repeated it
        print(f"fork {fork['index']} failed: {fork['error']}")


def _ok(response: requests.Response) -> requests.Response:
    if response.status_code != 200:
        raise RuntimeError(f"{error_message(response.text)} (HTTP {response.status_code})")
    return response


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_none(item) for item in value]
    return value
