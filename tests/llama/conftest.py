import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.serving import MODEL
from tests.llama import tiny

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def smollm():
    """The real model, in the place where `ci/demo --llama` keeps it."""
    cache = Path(os.environ.get("VLLM_AICI_CACHE") or "~/.cache/vllm-aici").expanduser()
    path = cache / f"{MODEL.partition('/')[2]}.gguf"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, ROOT / "ci/make_gguf.py", MODEL, path], check=True)
    return path


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return {
        kind: tiny.build(folder / f"{kind}.gguf", kind) for kind in ("llama", "gemma2", "mamba")
    }
