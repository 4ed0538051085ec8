"""The guards of the library, for a controller of your own. They use `pyaici.server` alone.

await guards.run(guards.NoLoops(), guards.Redact(kinds=["key"]))
"""

from pyaici.guards.base import Guard, run
from pyaici.guards.calls import ValidCalls
from pyaici.guards.edits import ExactEdits
from pyaici.guards.empty import NoEmptyReply
from pyaici.guards.loops import NoLoops
from pyaici.guards.redaction import Redact
from pyaici.guards.repeats import NoRepeatCalls

__all__ = [
    "ExactEdits",
    "Guard",
    "NoEmptyReply",
    "NoLoops",
    "NoRepeatCalls",
    "Redact",
    "ValidCalls",
    "run",
]
