"""`no-loops` on the loops that the real model falls into when it is greedy."""

from pyaici.guards.loops import find_loop

PROMPTS = [
    "I am a cat. I am",
    "The meaning of life is",
    "She walked into the room and",
    "My favourite things are",
    "Dear diary, today",
    "The old man said",
    "It was a dark and stormy night.",
    "Why is the sky blue? I think",
    "Once upon a time, there was a",
    "Things to remember:\n1.",
    "He did not know what to do.",
    "The best thing about summer is",
]


def test_real_loops_are_broken_off(server):
    def replies(**xargs):
        completion = server.openai.completions.create(
            model=server.model,
            prompt=PROMPTS,
            temperature=0,
            seed=0,  # a break may draw a line at a temperature
            max_tokens=200,
            extra_body={"vllm_xargs": xargs} if xargs else None,
        )
        return sorted(completion.choices, key=lambda choice: choice.index)

    def loops(text):
        """Whether it goes on in one for longer than the guard takes to act."""
        return find_loop(text) and find_loop(text[:-300])

    pairs = list(zip(replies(), replies(controller="no-loops"), strict=True))
    looping = [(stock, ours) for stock, ours in pairs if loops(stock.text)]
    still = sum(bool(loops(ours.text)) for _, ours in looping)
    print(f"{len(looping)} of {len(pairs)} replies loop, and {still} of those under no-loops")
    assert looping and still <= len(looping) / 3, [ours.text for _, ours in looping]
    assert all(ours.aici["result"]["repairs"] for _, ours in looping)
