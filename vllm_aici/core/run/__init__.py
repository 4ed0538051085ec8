"""A run: every transition of its sequences.

Messages from guests and draws from the engine come in. What has to happen in the sandbox goes out
as `actions`, and what the client should know as a `Report`. The engine reads what it needs from
each `Sequence`. A `ControllerError` fails the one sequence at fault, and never leaves this package.
"""

from vllm_aici.core.run.dispatch import Run

__all__ = ["Run"]
