"""`aici compare`: the same requests with a controller or a preset, and without.

Both sides go through the OpenAI endpoints, as an application's requests do. They take turns at a
few rows at a time, so that neither waits for the other, and neither reads the other's cache.
"""

import argparse
import itertools
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from pyaici.batches.inputs import Row, need_column, read_rows
from pyaici.batches.runner import concurrently
from pyaici.cli.common import comparison
from pyaici.cli.common.comparison import Pair, Reply, Totals
from pyaici.cli.common.options import add_sampling, add_server
from pyaici.cli.common.rows import add_input, checked_input, module_of, prompt_of
from pyaici.client import Client
from pyaici.errors import AiciError

_MAX_TOKENS = 512
_ROUNDS_PER_TURN = 8  # a turn has this many times `--concurrency` rows
# Columns of these names go into the request, so that a log of real requests can be the input.
_REQUEST_FIELDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "structured_outputs"),
    *("stop", "chat_template_kwargs", "max_tokens", "max_completion_tokens", "temperature", "seed"),
    *("top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("min_p", "logit_bias", "stop_token_ids", "ignore_eos", "min_tokens", "reasoning_effort"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program", metavar="PROGRAM", help="a controller's file or folder, a preset, or a tag"
    )
    add_input(parser)
    parser.add_argument("--arg", "-a", default="", metavar="TEXT", help="the controller's argument")
    parser.add_argument("--chat", action="store_true", help="send a text as a user's message")
    parser.add_argument("--expected", metavar="COLUMN", help="the column with the right replies")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write every difference there")
    add_server(parser)
    add_sampling(parser, max_tokens=None)


class _Server(Client):
    def models(self) -> list[str]:
        return [model["id"] for model in self._send(self._get("models"), dict)["data"]]

    def reply(self, side: dict[str, Any], request: dict[str, Any]) -> Reply:
        path = "chat/completions" if "messages" in request else "completions"
        response = self._send(self._post(path, request | side), dict)
        choice = response["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        calls = [call.get("function") or call["custom"] for call in message.get("tool_calls") or ()]
        return Reply(
            message.get("content") or "",
            message.get("reasoning") or "",
            [f"{call['name']}({call.get('arguments', call.get('input'))})" for call in calls],
            choice["finish_reason"],
            response["usage"]["completion_tokens"],
            (choice.get("aici") or {}).get("warnings", []),
        )


def main(args: argparse.Namespace) -> int:
    if args.program.rpartition(":")[0].endswith(".py"):
        raise ValueError(
            "a typed program writes its own prompt, so no request is the same without it; "
            "compare a controller or a preset"
        )
    if args.html and args.html.resolve() == args.input.resolve():
        raise ValueError("--html would replace the input; name another file")
    with checked_input(args, args.html) as path, _Server(args.url) as server:
        # A bad row or path stops it before any work.
        total = sum(1 for row in read_rows(path, args.html) if _case(row, args))
        if args.html:
            args.html.open("a").close()
        sides = _sides(server, args)
        totals = Totals(args.program, has_expected=bool(args.expected))
        rows = tqdm(read_rows(path, args.html), total=total, unit="row", disable=None, leave=False)
        with tempfile.TemporaryFile() as kept:
            for pair in _pairs(server, sides, rows, args, totals):
                totals.add(pair)
                if not pair.is_same:
                    kept.write(msgspec.json.encode(pair) + b"\n")

            def differences() -> Iterator[Pair]:
                kept.seek(0)
                return (msgspec.json.decode(line, type=Pair) for line in kept)

            if args.html:
                with args.html.open("w", encoding="utf-8") as file:
                    file.writelines(comparison.as_html(totals, differences()))
            write = comparison.as_json if args.json else comparison.as_text
            sys.stdout.writelines(write(totals, differences()))
    return 1 if any(side.failed for side in totals.sides) else 0


def _sides(server: _Server, args: argparse.Namespace) -> list[dict[str, Any]]:
    """What a request has besides its row: without the program, and with it."""
    if preset := server.info()["limits"].get("default_preset"):
        raise ValueError(f"this server gives every request the preset {preset}, so none is without")
    base, *others = server.models()
    without = {"model": args.model or base}
    if args.program in others and not Path(args.program).exists():
        if args.arg or args.model:
            raise ValueError("a preset takes neither --arg nor --model")
        controlled = {"model": args.program}
    else:
        named = {"controller": module_of(server, args.program), "controller_arg": args.arg}
        controlled = without | {"vllm_xargs": named}
    return [side | {"cache_salt": uuid.uuid4().hex} for side in (without, controlled)]


def _case(row: Row, args: argparse.Namespace) -> tuple[str, dict[str, Any], Any]:
    """A row's name, its request, and its right reply."""
    _, prompt = prompt_of(row, args, args.expected)
    if not isinstance(prompt, str | list):
        raise ValueError(f"{row.place} has neither a prompt nor a list of messages")
    if args.chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    request = {"max_tokens": _MAX_TOKENS, "temperature": 0, "seed": 0}
    cells = row.value if isinstance(row.value, dict) else {}
    for name in _REQUEST_FIELDS:
        if (value := cells.get(name)) not in (None, ""):
            decoded = comparison.parsed(value)  # a cell of CSV is text
            is_one_stop = name == "stop" and not isinstance(decoded, list)
            request[name] = value if is_one_stop else decoded
    for name in "max_tokens", "temperature", "seed":
        if getattr(args, name) is not None:
            request[name] = getattr(args, name)
    if args.max_tokens is not None:
        request.pop("max_completion_tokens", None)
    request["prompt" if isinstance(prompt, str) else "messages"] = prompt  # type: ignore[assignment]
    name = str(row.value[need_column(args.id, row)]) if args.id else row.place.rstrip(",")
    return name, request, args.expected and row.value[need_column(args.expected, row)]


def _pairs(
    server: _Server,
    sides: list[dict[str, Any]],
    rows: Iterable[Row],
    args: argparse.Namespace,
    totals: Totals,
) -> Iterator[Pair]:
    cases = (_case(row, args) for row in rows)
    for turn in itertools.count():
        if not (batch := list(itertools.islice(cases, _ROUNDS_PER_TURN * args.concurrency))):
            return
        requests = list(enumerate(request for _, request, _ in batch))
        if turn == 0:  # a server's first request is slow, and so is a controller's
            for side in sides:
                first = side | {"cache_salt": uuid.uuid4().hex}
                list(concurrently(partial(server.reply, first), 1, requests[:1]))
        replies: list[dict[int, Reply | AiciError]] = [{}, {}]
        for number in (turn % 2, 1 - turn % 2):
            began, call = time.monotonic(), partial(server.reply, sides[number])
            replies[number] = dict(concurrently(call, args.concurrency, requests))
            totals.sides[number].seconds += time.monotonic() - began
        for index, (name, request, expected) in enumerate(batch):
            both = [side[index] for side in replies]
            without, controlled = (r if isinstance(r, Reply) else Reply(error=str(r)) for r in both)
            prompt = request.get("prompt", request.get("messages"))
            yield Pair(name, prompt, without, controlled, expected)
