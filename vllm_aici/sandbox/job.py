"""One-off work on untrusted data, such as compiling an upload, in a jailed process of its own."""

import importlib
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
from typing import NoReturn

import msgspec

from vllm_aici.config import MIB, Config
from vllm_aici.errors import ControllerError
from vllm_aici.sandbox import jail, launch, linux, modules, seccomp

_FAILED = 3  # the exit status when the output is an error message
_MAX_ERROR_BYTES = 1 << 15


class Job(msgspec.Struct, frozen=True):
    function: str
    data: bytes
    unsafe_no_sandbox: bool
    timeout_s: float
    memory_mb: int


def run_job(
    function: str, data: bytes, config: Config, *, timeout_s: float, memory_mb: int
) -> bytes:
    """Return what `function`, a "module:name" from bytes to bytes, makes of `data`.

    It blocks. Any failure raises `ControllerError`.
    """
    job = Job(function, data, config.unsafe_no_sandbox, timeout_s, memory_mb)
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.run(
                launch.command(__name__, "main"),
                input=msgspec.msgpack.encode(job),
                stdout=output,
                env=launch.bare_environment(),
                timeout=timeout_s,
            ).returncode
        except subprocess.TimeoutExpired:
            raise ControllerError(f"processing it took longer than {timeout_s:g} s") from None
        output.seek(0)
        if status == 0:
            return output.read()
        if status == _FAILED:
            raise ControllerError(output.read(_MAX_ERROR_BYTES).decode(errors="replace"))
    raise ControllerError(
        f"processing it {launch.describe_death(status)}; it may need more than {memory_mb} MiB"
    )


def main() -> None:
    job = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Job)
    output = os.dup(1)
    try:
        module, name = job.function.split(":")
        function = getattr(importlib.import_module(module), name)
        _enter_jail(job, output)
        _finish(output, function(job.data), 0)
    except MemoryError:
        message = f"processing it needs more memory than {job.memory_mb} MiB"
    except ControllerError as error:
        message = str(error)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
    _finish(output, message.encode(errors="backslashreplace"), _FAILED)


def _enter_jail(job: Job, output: int) -> None:
    layers = jail.usable_layers(Config(unsafe_no_sandbox=job.unsafe_no_sandbox))
    modules.Archive(modules.OWN_PACKAGES).install()
    linux.syscall("prctl", linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir("/")
    os.environ.clear()
    jail.yield_to_engine()
    jail.keep_only(output)
    jail.limit_memory(linux.read_sizes("/proc/self/status"), job.memory_mb * MIB)
    jail.lower_limit(resource.RLIMIT_FSIZE, job.memory_mb * MIB)
    jail.lower_limit(resource.RLIMIT_CPU, math.ceil(job.timeout_s) + 1)
    jail.drop_privileges(layers)
    if jail.SECCOMP in layers:
        seccomp.restrict(may_fork=False)


def _finish(output: int, data: bytes, status: int) -> NoReturn:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(output, rest) :]
    os._exit(status)
