"""What a controller imports: `import pyaici.server as aici`.

It can be imported anywhere, and called only inside a run.
"""

import sys
from types import ModuleType

from vllm_aici.controller import api as _api
from vllm_aici.controller import session as _session
from vllm_aici.controller.api import *  # noqa: F403

#: At 1 or above, the logs show what is forced, removed and generated. Assign 0 to silence that.
log_level = 1

__all__ = ["log_level"]
__all__ += _api.__all__


class _Module(ModuleType):
    """Programs assign to `log_level`, and the level belongs to their run."""

    @property
    def log_level(self) -> int:
        return _session.current().log_level if _session.is_server_side() else log_level

    @log_level.setter
    def log_level(self, level: int) -> None:
        if _session.is_server_side():
            _session.current().log_level = level
        else:
            globals()["log_level"] = level


sys.modules[__name__].__class__ = _Module
