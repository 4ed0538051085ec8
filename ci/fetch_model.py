"""Put a model into the Hugging Face cache: python ci/fetch_model.py NAME

It asks for each file by name, since some mirrors of the Hub cannot list a commit's files.
"""

import sys
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
)


def fetch(name: str) -> Path:
    """Return the folder. vLLM resolves the same commit, and then finds the files there."""
    commit = HfApi().resolve_revision(name)
    paths = [hf_hub_download(name, file, revision=commit) for file in FILES]
    return Path(paths[0]).parent


if __name__ == "__main__":
    fetch(sys.argv[1])
