"""The versions and hardware of the machine that runs the benchmark."""

import importlib.metadata
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from vllm_aici import __version__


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
