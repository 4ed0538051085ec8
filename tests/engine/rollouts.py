"""A program with forced text, a mask, a backtrack and a fork, and what its rollouts must hold."""

import pytest

import pyaici
import pyaici.server as aici

HEAT = 0.7


@pyaici.program(max_tokens=80, temperature=HEAT, seed=1)
async def tutor(topic: str) -> int:
    await aici.FixedTokens(f"About {topic}:")
    await aici.gen_tokens(max_tokens=2)
    start = aici.Label()
    await aici.gen_tokens(max_tokens=2)
    await aici.FixedTokens(" Rated ", following=start)
    await aici.fork(2)
    return int(await aici.gen_text(regex="[0-9]", max_tokens=1))


def check_rollouts(program, model):
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
    rollouts = program.rollouts(["cats", "tea"], n=2)
    assert [(r.input, r.sample, r.fork, r.error) for r in rollouts] == [
        (place, sample, fork, "") for place in (0, 1) for sample in (0, 1) for fork in (0, 1)
    ]
    assert len({tuple(r.token_ids) for r in rollouts}) > 2
    for rollout in rollouts:
        ids = rollout.token_ids
        with torch.no_grad():
            logits = network(torch.tensor([ids])).logits[0]
        *free, last = [place for place, is_sampled in enumerate(rollout.sampled) if is_sampled]
        assert len(free) == 2 and last == len(ids) - 1
        assert tokenizer.decode(ids[free[1] + 1 : last]) == " Rated "
        for place in *free, last:
            row = logits[place - 1]
            own = row.log_softmax(0)[ids[place]].item()
            assert rollout.model_logprobs[place] == pytest.approx(own, abs=2e-3)
            # Free text may not have special tokens but EOS, nor ids that the tokenizer lacks.
            special = set(tokenizer.added_tokens_decoder) - {tokenizer.eos_token_id}
            text = [token for token in range(len(tokenizer)) if token not in special]
            allowed = digits if place == last else text
            drawn = (row[allowed] / HEAT).log_softmax(0)[allowed.index(ids[place])].item()
            assert rollout.logprobs[place] == pytest.approx(drawn, abs=5e-3)
