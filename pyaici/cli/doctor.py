"""`aici doctor`: check vLLM, the sandbox and the server, and say how to fix what is wrong."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

from pyaici.client import Client
from pyaici.errors import AiciError, APIError, ControllerFailed, TransportError
from vllm_aici.config import Config, flag

_TIMEOUT_S = 120  # a server's first sampling step may compile code

_PROGRAM = """
import pyaici.server as aici

async def main():
    await aici.FixedTokens("2 + 2 =")
    await aici.gen_text(regex=" [0-9]")

aici.start(main())
"""

# A server may allow no forks, so only the trial on this machine has one.
_FORKING_PROGRAM = _PROGRAM.replace("main():", "main():\n    await aici.fork(2)")

_LAYER_FIXES = {
    "landlock": "It is a second wall behind seccomp. It needs Linux 5.13 with landlock among the "
    "kernel's lsm= modules, and a container profile that allows its system calls.",
    "seccomp-notify": "Without it a fork replays its controller from the start. Use a container "
    "runtime that does not hold a seccomp listener of its own.",
}
_JAIL_FIX = (
    "Use a kernel and a container profile that allow seccomp filters, as Docker's default does. "
    f"Otherwise the server starts only with {flag('unsafe_no_sandbox')}."
)


class Finding(NamedTuple):
    level: Literal["ok", "warn", "FAIL"]
    text: str
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="the server (default: AICI_API_BASE, or vLLM's local port)")
    parser.add_argument("--no-server", action="store_true", help="check this machine alone")


def main(args: argparse.Namespace) -> int:
    failed = False
    for finding in _findings(args):
        print(f"{finding.level:<5} {finding.text}", flush=True)
        if finding.fix:
            print(f"      {finding.fix}", flush=True)
        failed |= finding.level == "FAIL"
    return int(failed)


def _findings(args: argparse.Namespace) -> Iterator[Finding]:
    vllm, llama = _installed("vllm"), _installed("llama-cpp-python")
    if vllm:
        yield _check_vllm(vllm)
    if llama:
        yield Finding("ok", f"llama-cpp-python {llama}")
    if not (vllm or llama):
        fix = "A client needs none. To serve, run this in the checkout: pip install '.[vllm]'"
        yield Finding("warn", "vLLM is not installed", fix + ", or '.[llama]' for a GGUF model")
    yield from _check_sandbox(serves=bool(vllm or llama))
    if not args.no_server:
        yield from _check_server(args.url)


def _installed(package: str) -> str:
    """Its version, if it has one."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _check_vllm(version: str) -> Finding:
    from vllm_aici.plugin import check_vllm_version

    try:
        check_vllm_version()
    except RuntimeError as error:
        return Finding("FAIL", str(error))  # it says what to install
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "aici" not in allowed.split(","):
        return Finding(
            "FAIL", "VLLM_PLUGINS leaves this plugin out", "Add aici to it, or unset it."
        )
    return Finding("ok", f"vLLM {version}")


def _check_sandbox(serves: bool) -> Iterator[Finding]:
    if sys.platform != "linux":
        fix = f"The client works here, and so does aici serve with {flag('unsafe_no_sandbox')}."
        yield Finding("warn", "sandbox: it needs Linux", fix)
        return
    from vllm_aici.sandbox.linux import jail, memory

    problems = jail.probe()
    for layer, problem in problems.items():
        if not problem:
            yield Finding("ok", f"sandbox: {layer}")
        else:
            yield Finding(
                "FAIL" if serves and layer in jail.REQUIRED else "warn",
                f"sandbox: no {layer} ({problem})",
                _LAYER_FIXES.get(layer, _JAIL_FIX),
            )
    for weaker in memory.weaker_limits():
        yield Finding("warn", f"sandbox: {weaker}", "Limit the container's memory as well.")
    if not any(problems.get(layer) for layer in jail.REQUIRED):
        yield _try_sandbox("FAIL" if serves else "warn")


def _try_sandbox(level: Literal["warn", "FAIL"]) -> Finding:
    """Start the sandboxes as a server does, and give them a run and a job like an upload's."""
    from pyaici import testing
    from vllm_aici.sandbox.host.job import run_job

    try:
        forks = testing.run(_FORKING_PROGRAM, script="2 + 2 = 4", max_tokens=20).forks
        run_job("builtins:bytes", b"", Config(), timeout_s=_TIMEOUT_S, memory_mb=64)
        problem = next((fork.error for fork in forks if fork.error), "")
    except Exception as error:  # whatever would keep a server from starting
        problem = f"{type(error).__name__}: {error}"
    if not problem:
        return Finding("ok", "sandbox: a trial run")
    fix = "No controller can run with this Python. Try another build, and please report this."
    return Finding(level, f"sandbox: a trial run failed: {problem}", fix)


def _check_server(url: str | None) -> Iterator[Finding]:
    try:
        with Client(url, timeout=_TIMEOUT_S) as client:
            client.info()
            yield Finding("ok", "server: it has the plugin")
            yield _check_run(client)
    except ValueError as error:
        yield Finding("FAIL", f"server: {error}", "Check --url, AICI_API_BASE and AICI_API_KEY.")
    except AiciError as error:
        yield Finding("FAIL", f"server: {error}", _fix_for(error))


def _check_run(client: Client) -> Finding:
    try:
        text = client.run("pyctrl", _PROGRAM, max_tokens=20).forks[0].text
    except APIError as error:
        if error.status != 403:
            raise
        return Finding("warn", f"server: no trial run: {error}", "Set AICI_ADMIN_KEY to try one.")
    if not re.match(r" ?2 \+ 2 = \d", text):
        fix = "A constraint was broken. Please report this, with the model and the server's flags."
        return Finding("FAIL", f"server: a trial run gave {text!r}", fix)
    return Finding("ok", f"server: a trial run gave {text!r}")


def _fix_for(error: AiciError) -> str:
    match error:
        case TransportError():
            return "Start `vllm serve MODEL --plugin aici`, or set AICI_API_BASE to its /v1/ URL."
        case APIError(status=401):
            return "Set AICI_API_KEY to the server's --api-key."
        case APIError(status=404):
            return "Restart the server with --plugin aici, and check that the URL ends in /v1/."
        case APIError(status=429):
            return f"The server is full. Try later, or raise {flag('max_sequences')}."
        case ControllerFailed():
            return "Run `aici doctor` on the server's machine, and check its --aici-* limits."
    return "See the server's log."
