"""Making forks, and what they know of each other."""

import json
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

from vllm_aici import protocol
from vllm_aici.controller.api.branches import Branch, MidProcessResult
from vllm_aici.controller.api.steps import NextToken
from vllm_aici.controller.checks import MAX_ITEMS, as_json, check_count
from vllm_aici.controller.session import Cancelled, current, ready

SeqId: TypeAlias = int


class _Fork(NextToken):
    def __init__(self, branches: Sequence[Branch]) -> None:
        self._branches = branches

    def mid_process(self) -> MidProcessResult:
        return MidProcessResult(self._branches)


async def fork(forks: int | Sequence[Branch]) -> int:
    """Become several sequences, each with a copy of all the program's state.

    Takes their number, or a `Branch` for each. Returns this one's position among them, from 0.
    """
    session = await ready()
    if isinstance(forks, list | tuple):
        await _Fork(forks)
    elif (count := check_count("forks", forks, least=1)) > 1:
        session.fork_group = session.link.fork(count)
    else:
        return 0
    return session.fork_group.index(session.link.seq_id)


def self_seq_id() -> SeqId:
    """This fork's id. Ids count from 0 in each run."""
    return current().link.seq_id


def running_sequences() -> list[SeqId]:
    return current().link.call(protocol.ListSequences(), protocol.Sequences).seq_ids


async def wait_forks(*ids: SeqId) -> None:
    """Wait until these forks have ended."""
    session = await ready()
    if len(ids) > MAX_ITEMS:
        raise ValueError(f"wait_forks takes at most {MAX_ITEMS} ids")
    wait = protocol.WaitForks([check_count("a fork's id", seq_id) for seq_id in ids])
    session.link.call(wait, protocol.Resumed)


async def gather(value: Any) -> dict[SeqId, Any]:
    """Each fork's JSON value by id, once every live fork has called this or ended."""
    session = await ready()
    session.link.check_forks_are_its_own()
    gathered = session.link.call(protocol.Gather(as_json(value)), protocol.Gathered)
    return {seq_id: json.loads(encoded) for seq_id, encoded in sorted(gathered.json.items())}


def cancel() -> NoReturn:
    """End this fork with the finish reason `abort`. It will not be the reply."""
    current().cancelled = True
    raise Cancelled


def cancel_others() -> None:
    """End every other fork with the finish reason `abort`."""
    link = current().link
    link.check_forks_are_its_own()
    link.notify(protocol.CancelOthers())
    link.channel.flush()
