"""Where the server is, and how it words a refusal. Both clients and `pyaici.rest` use this."""

import json
import os
from urllib.parse import unquote

DEFAULT_URL = "http://127.0.0.1:8000/v1/"


def default_url() -> str:
    return os.environ.get("AICI_API_BASE") or DEFAULT_URL


def split_url(url: str) -> tuple[str, str]:
    """The base of every route, and the key from a `#key=SECRET` fragment."""
    base, _, fragment = url.strip().partition("#")
    scheme, _, rest = base.rstrip("/").partition("://")
    if scheme.lower() not in ("http", "https") or not rest:
        raise ValueError(f"the server's URL must look like {DEFAULT_URL}, not {base!r}")
    # Not `parse_qs`, which would turn the plus signs of a base64 key into spaces.
    keys = [part[4:] for part in fragment.split("&") if part.startswith("key=")]
    return f"{scheme}://{rest}{'/' if '/' in rest else '/v1/'}", unquote(keys[0]) if keys else ""


def error_message(body: str) -> str:
    """The cause in an error reply of this plugin, of vLLM, or of a proxy in between."""
    try:
        document = json.loads(body)
    except ValueError:
        document = None
    while isinstance(document, dict):
        document = document.get("message") or document.get("error") or document.get("detail")
    return document if isinstance(document, str) else body.strip()[:2000]
