"""Force, constrain, backtrack, fork and share a variable: aici run examples/tour.py"""

import pyaici.server as aici


async def main() -> None:
    await aici.FixedTokens("Fact sheet: France\nThe capital of France is")
    city = await aici.gen_text(regex=r" [A-Z][a-z]+", followed_by=".\n", max_tokens=4)

    # Ask a question, keep the answer, and take both out of the model's context again.
    question = aici.Label()
    await aici.FixedTokens(f"The river that flows through{city} is the")
    river = await aici.gen_text(options=[" Seine", " Thames", " Danube"])
    await aici.FixedTokens(f"River:{river}\n", following=question)

    # Two forks go on from the same KV cache. The first waits for what the second finds.
    if await aici.fork(2) == 1:
        await aici.FixedTokens("The Eiffel Tower was completed in the year ")
        await aici.gen_text(regex=r"\d{4}", store_var="year")
    else:
        (year,) = await aici.wait_vars("year")
        await aici.FixedTokens(f"Eiffel Tower: {year.decode()}\n")


aici.start(main())
