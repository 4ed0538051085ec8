"""Many runs of one controller: a few at a time, in order, and never one twice."""

import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from pyaici.errors import AiciError, APIError

DEFAULT_CONCURRENCY = 16
OVERLOAD_PATIENCE_S = 600.0


class Record(msgspec.Struct, omit_defaults=True):
    """A line of a batch's file."""

    index: int
    input: Any
    program: str  # a digest of the controller and the options
    result: Any = None
    text: str = ""
    error: str | None = None


def run_batch(
    call: Callable[[Any], tuple[Any, str]],
    inputs: Sequence[Any],
    program: str,
    concurrency: int,
    path: Path | None,
    progress: bool | None,
) -> list[Record | AiciError]:
    """`call` gives an input's result and text. Those that `path` has already are not run again."""
    if concurrency < 1:
        raise ValueError(f"concurrency must be at least 1, not {concurrency}")
    records = _finished_before(path, inputs, program) if path else {}
    errors: dict[int, AiciError] = {}
    with ExitStack() as stack:
        if path:
            _save(path, records)
            stack.callback(_save, path, records)
            journal = stack.enter_context(path.open("ab", buffering=0))
        hidden = None if progress is None else not progress
        bar = tqdm(total=len(inputs), initial=len(records), unit="run", disable=hidden)
        stack.enter_context(bar)
        pool = ThreadPoolExecutor(concurrency)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        todo = (index for index in range(len(inputs)) if index not in records)
        futures = {pool.submit(_patiently, call, inputs[index]): index for index in todo}
        for future in as_completed(futures):
            index = futures[future]
            try:
                records[index] = Record(index, inputs[index], program, *future.result())
            except Exception as error:
                errors[index] = error if isinstance(error, AiciError) else AiciError(repr(error))
                records[index] = Record(index, inputs[index], program, error=str(errors[index]))
                bar.set_postfix(failed=len(errors))
            if path:
                journal.write(msgspec.json.encode(records[index]) + b"\n")
            bar.update()
    return [errors.get(index) or records[index] for index in range(len(inputs))]


def _patiently(call: Callable[[Any], tuple[Any, str]], value: Any) -> tuple[Any, str]:
    deadline, pause_s = time.monotonic() + OVERLOAD_PATIENCE_S, 0.25
    while True:
        try:
            return call(value)
        except APIError as error:
            if error.status != 429 or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(pause_s, 2 * pause_s))
        pause_s = min(2 * pause_s, 8)


def _finished_before(path: Path, inputs: Sequence[Any], program: str) -> dict[int, Record]:
    """The file's successes, at the places that their inputs have now."""
    places = defaultdict(list)
    for index, value in reversed(list(enumerate(inputs))):
        places[msgspec.json.encode(value)].append(index)
    lines = path.read_text("utf-8-sig").split("\n") if path.exists() else []
    found = {}
    for number, line in enumerate(lines, 1):
        try:
            record = msgspec.json.decode(line, type=Record)
        except msgspec.DecodeError:
            cut_off = number == len(lines) and '{"index":'.startswith(line[:9])
            if cut_off or not line.strip():
                continue
            raise ValueError(f"{path}, line {number}, is not a result; name another file") from None
        if record.error is None:
            free = places[msgspec.json.encode(record.input)]
            if record.program != program or not free:
                raise ValueError(
                    f"{path}, line {number}, is the result of another program, other options or "
                    "another input; name another file, or delete this one"
                )
            record.index = free.pop()
            found[record.index] = record
    return found


def _save(path: Path, records: dict[int, Record]) -> None:
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    staged.write_bytes(msgspec.json.Encoder().encode_lines(records[i] for i in sorted(records)))
    staged.replace(path)
