"""Beside each kind of drafter, on the GPU model runner's code, an idle controller changes nothing.

The random edits on these drafters are in `modes`.
"""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from aici_bench import differential
from aici_bench.live import Live
from tests.engine import tiny
from tests.engine.modes.run import MODES
from tests.engine.serving import TIMEOUT_S, serve


@pytest.mark.regression
@pytest.mark.parametrize("name", [name for name, mode in MODES.items() if mode.drafter])
def test_replies_are_stocks(name, tmp_path):
    mode, model = MODES[name], tmp_path / "model"
    tiny.build_model(mode.model, model, guessable=True)
    drafter = tiny.build_drafter(mode.drafter, model, tmp_path / "drafter")
    flags = *tiny.SERVER_FLAGS, "--max-num-seqs", "8", "--speculative-config", json.dumps(drafter)
    flags += "--dtype", mode.engine.get("dtype", "float32")
    # The tiny models have no chat template, and Triton's interpreter is slow.
    cases = [case for case in differential.cases() if case.route == "completions"][:12]
    # A random model would also write the ids that have no text, which no controller may.
    no_text = dict.fromkeys(map(str, range(tiny.NUM_TOKENS, tiny.SIZES["vocab_size"])), -100)
    short = {"max_tokens": 8, "logit_bias": no_text}
    cases = [replace(case, fields=case.fields | short) for case in cases]
    with (
        serve(tmp_path, *flags, model=model, env=mode.env) as server,
        closing(Live(f"{server.url}#key={server.api_key}", TIMEOUT_S)) as live,
    ):
        findings = differential.run(live, cases, max(mode.tolerance, 0.005))
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    others = [f"{f.verdict}: {f.case}: {f.detail}" for f in findings if f.verdict != "same"]
    print(*others, sep="\n")
    # Stock refuses the cases that name ids of a real vocabulary.
    assert len(others) <= 6 and not any(text.startswith("different") for text in others)
