"""The jailed process of a one-off job."""

import importlib
import math
import os
import signal
import sys
from typing import NoReturn

import msgspec

from vllm_aici.config import MIB, Config
from vllm_aici.errors import ControllerError
from vllm_aici.sandbox.child import modules
from vllm_aici.sandbox.handshake import JOB_FAILED, Job


def main() -> None:
    job = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Job)
    output = os.dup(1)
    try:
        module, name = job.function.split(":")
        function = getattr(importlib.import_module(module), name)
        if job.system_has_jail:
            _enter_jail(job, output)
        _finish(output, function(job.data), 0)
    except MemoryError:
        message = f"processing it needs more memory than {job.memory_mb} MiB"
    except ControllerError as error:
        message = str(error)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
    _finish(output, message.encode(errors="backslashreplace"), JOB_FAILED)


def _enter_jail(job: Job, output: int) -> None:
    import resource

    from vllm_aici.sandbox.linux import jail, seccomp, syscalls

    layers = jail.usable_layers(Config(unsafe_no_sandbox=job.unsafe_no_sandbox))
    modules.reset_environment()
    if job.imports is None:
        modules.Archive(modules.OWN_PACKAGES).install()
    else:
        modules.for_programs(job.imports).install()
    syscalls.syscall("prctl", syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir("/")
    jail.yield_to_engine()
    jail.keep_only(output)
    jail.limit_memory(syscalls.read_sizes("/proc/self/status"), job.memory_mb * MIB)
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
