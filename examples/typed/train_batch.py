"""A batch for policy-gradient training, from rollouts in which a tool's output is masked out.

python examples/typed/train_batch.py
"""

from typing import Any

import numpy as np

import pyaici
import pyaici.server as aici

SUMS = [(17, 25), (8, 61)]
GROUP = 4


def add(numbers: list[int]) -> int:
    return sum(numbers)


@pyaici.program(max_tokens=60, on_ask=add, seed=0)
async def solve(first: int, second: int) -> int:
    await aici.FixedTokens(f"What is {first} + {second}?\n[call] add(")
    call = await aici.gen_text(regex=r"[1-9]\d?, [1-9]\d?\)")
    total = await aici.ask([int(part) for part in call.rstrip(")").split(", ")])
    await aici.FixedTokens(f"\n[tool] {total}\nThe answer is ")
    return int((await aici.gen_text(regex=r"\d{1,3}\.")).rstrip("."))


def padded(rows: list[list[Any]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [0] * (width - len(row)) for row in rows])


def main() -> None:
    rollouts = solve.rollouts(*zip(*SUMS, strict=True), n=GROUP)
    if errors := [rollout.error for rollout in rollouts if rollout.error]:
        raise SystemExit(errors[0])
    rewards = np.array([r.result == sum(SUMS[r.input]) for r in rollouts], float).reshape(-1, GROUP)
    batch = {
        "input_ids": padded([r.token_ids for r in rollouts]),
        "attention_mask": padded([[1] * len(r.token_ids) for r in rollouts]),
        # The prompt and the tool's output were forced, so they carry no loss.
        "loss_mask": padded([r.sampled for r in rollouts]),
        "old_logprobs": padded([r.logprobs for r in rollouts]),
        "advantages": (rewards - rewards.mean(axis=1, keepdims=True)).ravel(),
    }
    for name, array in batch.items():
        print(name, array.shape)
    print(f"{batch['loss_mask'].sum()} of {batch['attention_mask'].sum()} tokens carry a loss")
    print(repr(rollouts[0].text))


if __name__ == "__main__":
    main()
