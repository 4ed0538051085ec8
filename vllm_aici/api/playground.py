"""The playground at /aici: static files that call the HTTP API from the browser.

They are the same on every server, so they need no API key. The page sends one with its own calls.
"""

from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, Response

STATIC = Path(__file__).with_name("playground_static")
_ACE_FILES = "ace.js", "ext-searchbox.js", "mode-javascript.js", "mode-json.js", "mode-python.js"

_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".json": "application/json",
}

_HEADERS = {
    # Under Trusted Types the browser parses no string as markup. The editor adds its own styles.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types default"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    # A route per file, so that no part of a request ever names a path on disk.
    for file in STATIC.iterdir():
        if file.suffix in _MEDIA_TYPES:
            path = "/aici" if file.name == "index.html" else f"/aici/{file.name}"
            routes.add_api_route(path, _endpoint(file))
    for name in _ACE_FILES:
        routes.add_api_route(f"/aici/ace/{name}", _endpoint(_ace_folder() / name))
    routes.add_api_route("/aici/", _drop_slash)
    return routes


def _ace_folder() -> Path:
    """The editor's files. Importing the package that ships them would import Django."""
    spec = find_spec("django_ace")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the playground needs the package django-ace")
    return Path(spec.origin).parent / "static" / "django_ace" / "ace"


def _endpoint(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def send() -> Response:
        return Response(content, media_type=_MEDIA_TYPES[file.suffix], headers=_HEADERS)

    return send


async def _drop_slash() -> Response:
    # Starlette's own redirect is absolute, and loses the prefix that a proxy has stripped.
    return Response(status_code=307, headers={"Location": "../aici"})
