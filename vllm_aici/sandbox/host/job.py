"""One-off work on untrusted data, such as compiling an upload, in a jailed process of its own."""

import subprocess
import tempfile

import msgspec

from vllm_aici.config import Config, flag
from vllm_aici.errors import ControllerError, Refusal
from vllm_aici.sandbox import launch
from vllm_aici.sandbox.handshake import JOB_FAILED, Job

_MAX_ERROR_BYTES = 1 << 15


def run_job(
    function: str,
    data: bytes,
    config: Config,
    *,
    timeout_s: float,
    memory_mb: int,
    imports: tuple[str, ...] | None = None,
) -> bytes:
    """Return what `function`, a "module:name" from bytes to bytes, makes of `data`.

    It blocks. A failure raises `ControllerError`, or `Refusal` if `data` is not to blame.
    With `imports`, it can import what a controller can, and those packages too.
    """
    if not (launch.has_jail() or config.unsafe_no_sandbox):
        raise ControllerError(f"only Linux has the jail, so this needs {flag('unsafe_no_sandbox')}")
    job = Job(
        function, data, config.unsafe_no_sandbox, timeout_s, memory_mb, launch.has_jail(), imports
    )
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.run(
                launch.command("vllm_aici.sandbox.child.job", "main"),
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
        if status == JOB_FAILED:
            raise ControllerError(output.read(_MAX_ERROR_BYTES).decode(errors="replace"))
    if launch.was_killed(status):
        raise Refusal(
            f"the sandbox was killed from outside: it {launch.describe_death(status)}", 500
        )
    raise ControllerError(
        f"processing it {launch.describe_death(status)}; it may need more than {memory_mb} MiB"
    )
