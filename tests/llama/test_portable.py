"""The server where there is no jail. On Linux it is told that there is none."""

import re

from tests.engine.serving import main_of
from tests.llama.serving import aici, finish, serve

# Nor could anything that is specific to Linux be imported there.
NO_JAIL = """\
from vllm_aici.sandbox import launch
launch.has_jail = lambda: False
sys.modules["vllm_aici.sandbox.linux"] = None
"""


def test_it_does_not_start_without_the_flag(models, tmp_path):
    flags = "--port", 0, "--aici-store", tmp_path
    done = finish(aici("serve", models["llama"], *flags, prelude=NO_JAIL))
    assert done.returncode == 1
    assert "only on Linux" in done.stderr and "--aici-unsafe-no-sandbox" in done.stderr


def test_uploads_forks_and_chat(models, tmp_path):
    program = tmp_path / "digits.py"
    program.write_text(main_of("await aici.fork(2)\nawait aici.gen_text(regex='[0-9]{3}')"))
    with serve(tmp_path, models["llama"], "--aici-unsafe-no-sandbox", prelude=NO_JAIL) as server:
        assert server.http.get("/v1/controllers/info").json()["sandbox"] == []
        server.client.tag(server.client.upload(program).module_id, "digits")
        forks = server.client.run("digits", prompt="a").forks
        assert [bool(re.fullmatch("[0-9]{3}", fork.text)) for fork in forks] == [True, True]
        reply = server.openai.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": "Hi"}],
            max_tokens=3,
            temperature=0,
        )
        assert reply.usage.completion_tokens == 3
