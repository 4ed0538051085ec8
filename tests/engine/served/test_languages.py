import re

import pytest

from pyaici import ast_ as ast
from tests.languages import CONFORMANCE, CONTROLLERS, Case, build_wasm_example


@pytest.mark.parametrize("name", CONFORMANCE)
def test_all_languages_give_the_same_tokens(server, name):
    case = CONFORMANCE[name]
    tokens = {}
    for language, controller in CONTROLLERS.items():
        forks = server.run(case.source(language), controller=controller, prompt="Notes\n")["forks"]
        for fork, pattern in zip(forks, case.patterns, strict=True):
            assert (fork["error"], fork["finish_reason"]) == ("", "aici-stop"), language
            assert re.fullmatch(pattern, fork["text"]), language
        tokens[language] = [fork["token_ids"] for fork in forks]
    assert tokens["javascript"] == tokens["python"]
    assert tokens["declctrl"] == tokens["python"]


def test_every_language_goes_round_an_outer_ban_in_the_same_way(server):
    case = Case(
        "await gen_text(max_tokens=6)",
        "await gen({maxTokens: 6});",
        [ast.gen(max_tokens=6)],
        [],
    )
    prompt, texts = "The capital of France is", set()
    plain = server.client.run("none", prompt=prompt, max_tokens=6).forks[0].text
    assert "Paris" in plain
    for language, controller in CONTROLLERS.items():
        stack = [
            {"name": "ban-phrases", "arg": {"phrases": ["Paris"]}},
            {"name": controller, "arg": case.source(language)},
        ]
        result = server.client.run(stack, prompt=prompt)
        assert result.results[0]["rewinds"] and "Paris" not in result.forks[0].text, language
        texts.add(result.forks[0].text)
    assert len(texts) == 1


def test_the_wasm_example_masks_splices_and_forks(server, tmp_path):
    upload = server.client.upload(build_wasm_example(tmp_path))
    result = server.client.run(upload.module_id, prompt="Notes\n")
    digits, letters = result.forks
    assert re.fullmatch(r"Pick:\d{3,}\.", digits.text)
    assert re.fullmatch(r"Pick:[a-z]{3,}\.", letters.text)
    assert result.variables["done"] in ("0-9a-z", "a-z0-9")

    taken = [fork.text[len("Pick:")] for fork in result.forks]
    ban = {"name": "ban-phrases", "arg": {"phrases": [f"Pick:{first}" for first in taken]}}
    banned = server.client.run([ban, {"name": upload.module_id}], prompt="Notes\n")
    for fork, first in zip(banned.forks, taken, strict=True):
        assert re.fullmatch(rf"Pick:(?!{first})\w{{3,}}\.", fork.text)
