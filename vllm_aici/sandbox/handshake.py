"""What a new child process and its host say to each other before any controller runs."""

import msgspec

from vllm_aici.config import Config
from vllm_aici.protocol import Message
from vllm_aici.vocabulary import TokenizerSpec

HELLO = b"\0"
OUT_OF_MEMORY = 12  # the exit status of a guest that cannot even report it
JOB_FAILED = 3  # the exit status of a job whose output is an error message


class Setup(Message, frozen=True):
    spec: TokenizerSpec
    config: Config


class Ready(msgspec.Struct, frozen=True):
    layers: list[str] = []
    modules: list[str] = []
    memory: int = 0  # anonymous bytes that a guest starts with
    error: str = ""


class Job(msgspec.Struct, frozen=True):
    function: str
    data: bytes
    unsafe_no_sandbox: bool
    timeout_s: float
    memory_mb: int
    system_has_jail: bool = True
    imports: tuple[str, ...] | None = None  # if it runs a controller's code, the packages allowed
