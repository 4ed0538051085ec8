"""Runs a batch: a few inputs at a time, in bounded memory, and never one twice."""

import itertools
import random
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from queue import SimpleQueue
from typing import Any, TypeVar

import msgspec
from tqdm import tqdm

from pyaici.batches.outputs import Output
from pyaici.batches.records import Answer, Item, Record, Summary, key_of
from pyaici.errors import AiciError, APIError

DEFAULT_CONCURRENCY = 16
OVERLOAD_PATIENCE_S = 600.0

Tag = TypeVar("Tag")
Reply = TypeVar("Reply")
# Given tags and inputs, it yields each tag with its answer or its error, in any order.
Engine = Callable[[Iterable[tuple[Any, Any]]], Iterator[tuple[Any, Answer | AiciError]]]


def concurrently(
    call: Callable[[Any], Reply], concurrency: int, inputs: Iterable[tuple[Tag, Any]]
) -> Iterator[tuple[Tag, Reply | AiciError]]:
    """An `Engine`, given its first two arguments. It takes an input only when it can start it."""
    if concurrency < 1:
        raise ValueError(f"concurrency must be at least 1, not {concurrency}")
    pool, inputs = ThreadPoolExecutor(concurrency), iter(inputs)
    running: dict[Future[Reply], Tag] = {}
    finished: SimpleQueue[Future[Reply]] = SimpleQueue()
    try:
        while True:
            for tag, value in itertools.islice(inputs, concurrency - len(running)):
                running[future := pool.submit(_patiently, call, value)] = tag
                future.add_done_callback(finished.put)
            if not running:
                return
            tag = running.pop(future := finished.get())
            try:
                outcome: Reply | AiciError = future.result()
            except Exception as error:
                outcome = error if isinstance(error, AiciError) else AiciError(repr(error))
            yield tag, outcome
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _patiently(call: Callable[[Any], Reply], value: Any) -> Reply:
    deadline, pause_s = time.monotonic() + OVERLOAD_PATIENCE_S, 0.25
    while True:
        try:
            return call(value)
        except APIError as error:
            if error.status != 429 or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(pause_s, 2 * pause_s))
        pause_s = min(2 * pause_s, 8)


class _Ledger:
    """Each input's record, in a temporary database that spills to disk.

    Equal inputs are separate runs, since sampling can give each another result.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript("""
            CREATE TABLE earlier (key, record);
            CREATE INDEX by_key ON earlier (key);
            CREATE TABLE records (place INTEGER PRIMARY KEY, key, record);
        """)

    def remember(self, key: str, record: Record) -> None:
        self._db.execute("INSERT INTO earlier VALUES (?, ?)", (key, _encode(record)))

    def enter(self, index: int, key: str) -> bool:
        """Give an input its place, and an earlier record if one is left. Return whether one is."""
        query = "SELECT rowid, record FROM earlier WHERE key = ? LIMIT 1"
        rowid, record = self._db.execute(query, (key,)).fetchone() or (None, None)
        self._db.execute("DELETE FROM earlier WHERE rowid = ?", (rowid,))
        self._db.execute("INSERT INTO records VALUES (?, ?, ?)", (index, key, record))
        return record is not None

    def put(self, record: Record) -> None:
        query = "UPDATE records SET record = ? WHERE place = ?"
        self._db.execute(query, (_encode(record), record.index))

    def get(self, index: int, item: Item) -> Record | None:
        query = "SELECT key, record FROM records WHERE place = ?"
        key, encoded = self._db.execute(query, (index,)).fetchone() or (None, None)
        if key != key_of(item.input):
            raise ValueError("the input changed while the batch ran; run it again")
        record = encoded and msgspec.json.decode(encoded, type=Record)
        return record and msgspec.structs.replace(record, index=index, input=item.input)

    @property
    def unclaimed(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM earlier").fetchone()[0])

    def close(self) -> None:
        self._db.close()


def _encode(record: Record) -> bytes:
    return msgspec.json.encode(msgspec.structs.replace(record, input=None))


def run_batch(
    engine: Engine,
    items: Callable[[], Iterable[Item]],
    digests: Sequence[str],
    output: Output | None,
    progress: bool | None,
    keep: Callable[[int, Any], object] = lambda index, outcome: None,
) -> Summary:
    """Run the items that `output` has no result for. `keep` gets each one's `Record` or error.

    `items` is called several times. `digests` are those that the program's results may have, and
    new ones get the first.
    """
    summary, began = Summary(), time.monotonic()
    with closing(_Ledger()) as ledger, ExitStack() as stack:
        for place, key, record in output.earlier() if output else ():
            if record.program not in digests:
                raise ValueError(
                    f"{place} is the result of another program or other options; name another "
                    "file, or delete this one"
                )
            ledger.remember(key, msgspec.structs.replace(record, program=digests[0]))
        total = 0
        for total, item in enumerate(items(), 1):  # a bad row stops it before any work
            summary.kept += ledger.enter(total - 1, key_of(item.input))
        summary.dropped = ledger.unclaimed

        def todo() -> Iterator[tuple[tuple[int, Item], Any]]:
            for index, item in enumerate(items()):
                if record := ledger.get(index, item):
                    keep(index, record)
                else:
                    yield (index, item), item.input

        def results() -> Iterator[tuple[Item, Record]]:
            pairs = ((item, ledger.get(index, item)) for index, item in enumerate(items()))
            return ((item, record) for item, record in pairs if record)

        append = stack.enter_context(output.appending()) if output else None
        hidden = None if progress is None else not progress
        bar = tqdm(total=total, initial=summary.kept, unit="run", disable=hidden)
        stack.enter_context(bar)
        for (index, item), outcome in engine(todo()):
            record = Record(index, item.input, digests[0])
            if isinstance(outcome, AiciError):
                record.error = str(outcome) or type(outcome).__name__
                summary.failures.add(record.error)
                bar.set_postfix(failed=summary.failures.total(), refresh=False)
            else:
                record.result, record.text = outcome.result, outcome.text
                record.warnings = list(outcome.warnings)
                summary.done += 1
                summary.tokens += outcome.tokens
                for warning in record.warnings:
                    summary.warnings.add(warning)
            if append:
                append(item, record)
                ledger.put(record)
            keep(index, outcome if isinstance(outcome, AiciError) else record)
            bar.update()
        stack.close()
        if output:
            output.replace(results)
    summary.seconds = time.monotonic() - began
    return summary
