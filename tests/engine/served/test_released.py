"""What a client of the last release finds on a real server."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.serving import eventually, main_of
from tests.released import surface

CASES = json.loads((surface.HERE / "cases.json").read_text())


def test_no_route_is_gone():
    mounted = surface.routes(surface.application("--plugin", "aici"))
    assert set(surface.recorded("routes")) - mounted == set()


def test_no_metric_is_gone(server):
    server.run(main_of("pass"))
    eventually(lambda: server.metric("vllm:aici_runs_total"))
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    assert set(surface.recorded("metrics")) - {f.name for f in families if f.samples} == set()


def test_no_field_of_an_untyped_reply_is_gone(server):
    """The replies of `/v1/run` are the types in `vllm_aici.wire`, which the record covers."""
    info = server.http.get("/v1/controllers/info").json()
    assert {"versions", "model", "limits", "sandbox", "modules"} <= set(info)
    assert {"vllm_aici", "vllm"} <= set(info["versions"])
    options = {
        f.removeprefix("--aici-").replace("-", "_") for f in surface.recorded("server_flags")
    }
    sizes = {f"max_{what}_bytes" for what in ("program", "upload", "variable", "log")}
    public = options - {"store", "controllers", "admin_key"}
    assert {"max_model_len", *sizes, *public} <= set(info["limits"])

    module = server.http.post("/v1/controllers?filename=a.py", content=main_of("pass")).json()
    assert {"module_id", "wasm_size", "compiled_size", "time"} <= set(module)
    body = {"module_id": module["module_id"], "tags": ["released"]}
    fields = {"tag", "module_id", "updated_at", "updated_by", "wasm_size", "compiled_size"}
    tags = "/v1/controllers/tags"
    for reply in server.http.post(tags, json=body), server.http.get(tags):
        assert fields <= set(reply.json()["tags"][0])


@pytest.mark.parametrize("case", CASES, ids=[case["program"] for case in CASES])
def test_a_released_program_runs_inline(server, case):
    path, options = surface.HERE / "programs" / case["program"], case["options"]
    result = server.client.run(
        {".py": "pyctrl", ".js": "jsctrl"}[path.suffix],
        path.read_text(),
        input=options.get("arg"),
        prompt=options.get("prompt"),
        max_tokens=200 if "tour" in path.name else 24,  # forks there wait for each other
        on_ask=lambda _: "Peru",
    )
    assert not any(fork.error for fork in result.forks)
    assert any(fork.text for fork in result.forks)
