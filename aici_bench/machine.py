"""The machine that runs the benchmark: its versions, its hardware and its environment."""

import importlib.metadata
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from vllm_aici import __version__

# vLLM reads these as it is imported. Its log would otherwise land in the report.
_ENVIRONMENT = {
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


def quiet_vllm() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def describe() -> dict[str, str]:
    versions = [f"vllm-aici {__version__}", f"Python {platform.python_version()}"]
    for package in "vllm", "llguidance", "xgrammar":
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    facts = {"versions": ", ".join(versions), "machine": _hardware()}
    if hasattr(os, "getloadavg"):
        facts["load_at_start"] = f"{os.getloadavg()[0]:.1f}"
    return facts


def _hardware() -> str:
    if platform.system() != "Linux":
        return f"{platform.processor()}, {os.cpu_count()} cores, {platform.system()}"
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores = len(os.sched_getaffinity(0))
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return f"{named[1] if named else platform.machine()}, {cores} cores, {gib:.0f} GiB, Linux"
