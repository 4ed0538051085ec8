"""One HTTP connection to the server under test.

The benchmark's clients often share cores with the server. A request through httpx takes them 2 ms
of CPU time, about as much as it takes the server, so this uses the standard library's client.
"""

import time
from base64 import b64encode
from http.client import HTTPConnection, HTTPException, HTTPSConnection, InvalidURL
from typing import Any
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

import msgspec

from aici_bench.backend import BenchError, Refused
from pyaici.endpoint import error_message

# vLLM closes an idle connection after five seconds, and a request could cross that.
_MAX_IDLE_S = 2


class Connection:
    def __init__(self, base_url: str, key: str, timeout_s: float) -> None:
        url = urlsplit(base_url)
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        login, _, host = url.netloc.rpartition("@")
        try:
            self._http = kind(host, timeout=timeout_s)
        except InvalidURL as error:
            raise ValueError(f"bad server URL: {error}") from None
        self._base = url.path
        self._headers = {"content-type": "application/json"}
        if login:
            self._headers["authorization"] = f"Basic {b64encode(unquote_to_bytes(login)).decode()}"
        elif key:
            self._headers["authorization"] = f"Bearer {key}"
        self._used_at = 0.0

    def call(self, path: str, body: dict[str, Any] | None, kind: type) -> Any:
        try:
            return msgspec.json.decode(self.fetch(path, body), type=kind)
        except msgspec.DecodeError as error:
            raise BenchError(f"{path}: unexpected reply: {error}") from None

    def fetch(self, path: str, body: dict[str, Any] | None) -> bytes:
        if time.monotonic() > self._used_at + _MAX_IDLE_S:
            self.close()
        method, data = ("POST", msgspec.json.encode(body)) if body else ("GET", None)
        self._used_at = 0.0  # until it has worked
        try:
            self._http.request(method, urljoin(self._base, path), data, self._headers)
            response = self._http.getresponse()
            content = response.read()
        except TimeoutError:
            limit = f"{self._http.timeout:g} s (--timeout)"
            raise BenchError(f"{path}: no reply within {limit}") from None
        except (OSError, HTTPException) as error:
            raise BenchError(f"cannot reach the server: {error}") from None
        self._used_at = time.monotonic()
        if not 200 <= response.status < 300:
            cause = error_message(content.decode(errors="replace"))
            raise Refused(f"{path}: {cause} (HTTP {response.status})")
        return content

    def close(self) -> None:
        """The next request opens it again."""
        self._http.close()
