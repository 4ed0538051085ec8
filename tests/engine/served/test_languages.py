import re

import pytest

from tests.languages import CONFORMANCE, CONTROLLERS, build_wasm_example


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


def test_the_wasm_example_masks_splices_and_forks(server, tmp_path):
    upload = server.client.upload(build_wasm_example(tmp_path))
    result = server.client.run(upload.module_id, prompt="Notes\n")
    digits, letters = result.forks
    assert re.fullmatch(r"Pick:\d{3,}\.", digits.text)
    assert re.fullmatch(r"Pick:[a-z]{3,}\.", letters.text)
    assert result.variables["done"] in ("0-9a-z", "a-z0-9")
