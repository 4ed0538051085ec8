"""Tracebacks that show a program's own lines, and none of ours."""

from collections.abc import Container
from traceback import StackSummary, TracebackException

from vllm_aici.config import flag

# CPython drops a `MemoryError` if it has no memory to unwind it with, and then says one of these.
_LOST_ERROR = "without exception set", "without setting an exception"


def describe(exception: BaseException, filenames: Container[str] = ()) -> str:
    """Format an exception, and those chained to it, with only the frames in `filenames`."""
    is_lost = type(exception) is SystemError and str(exception).endswith(_LOST_ERROR)
    if is_lost or isinstance(exception, MemoryError):
        exception.args = (f"the controller is out of memory; see {flag('memory_mb')}",)
    report = TracebackException.from_exception(exception, lookup_lines=False)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack = StackSummary.from_list([f for f in part.stack if f.filename in filenames])
        linked = [part.__cause__, part.__context__, *(part.exceptions or ())]
        pending += [other for other in linked if other is not None]
    return "".join(report.format()).rstrip("\n")
