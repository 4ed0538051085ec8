"""A shipped program as a module on a server. It is uploaded once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pyaici.client import Client
from pyaici.errors import APIError, ShippingError
from pyaici.typed.shipping import Shipment

FILENAME = "program.py"
_ids: dict[tuple[str, str], str] = {}  # by server and source


class Module:
    def __init__(self, client: Client, shipment: Shipment) -> None:
        self._client = client
        self._shipment = shipment
        self._key = client.base_url, shipment.source
        self._was_lost = False

    def upload(self, anew: bool = False) -> str:
        """Return the module's id."""
        if anew or (module_id := _ids.get(self._key)) is None:
            if self._shipment.needs:
                remedy = "have the server started with --aici-allow-import "
                check_needs(self._shipment, self._client.info()["modules"], remedy)
            upload = self._client.upload(self._shipment.source.encode(), FILENAME)
            module_id = _ids[self._key] = upload.module_id
        return module_id

    @contextmanager
    def unless_lost(self) -> Iterator[None]:
        """A store lets untagged modules go. Swallow that error once, so that the caller retries."""
        try:
            yield
        except APIError as error:
            if self._was_lost or not error.message.startswith("unknown module id"):
                raise
            self._was_lost = True
            _ids.pop(self._key, None)


def check_needs(shipment: Shipment, offered: Iterable[str], remedy: str) -> None:
    if missing := shipment.needs.keys() - {name.strip() for name in offered}:
        package = min(missing)
        raise ShippingError(
            f"{shipment.needs[package]} needs the package {package}, which the sandbox lacks: use "
            f"it outside the program, or {remedy}{package}"
        )
