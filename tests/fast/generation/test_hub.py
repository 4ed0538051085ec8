"""A tokenizer's optional files, when the Hub does not serve them."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from vllm_aici.vocabulary import loaders


@pytest.mark.parametrize("status", [404, 403])
def test_a_file_is_missing_only_if_the_hub_says_so(status, monkeypatch, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            if status == 404:
                assert not loaders._download("a/model", "config.json").exists()
            else:
                with pytest.raises(ValueError, match=r"(?s)cannot fetch config\.json.*403"):
                    loaders._download("a/model", "config.json")
        finally:
            hub.shutdown()
