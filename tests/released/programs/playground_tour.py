import pyaici.server as aici


async def main():
    aici.track(dropped_mass=True)
    await aici.FixedTokens("The capital of France is")
    city = await aici.gen_text(options=[" Berlin", " Paris", " Madrid"])
    aici.set_var("city", city.strip())

    # Ask the model something, keep its answer, and take the question back.
    label = aici.Label()
    await aici.FixedTokens(". Its language is")
    language = await aici.gen_text(regex=r" [A-Z][a-z]+", max_tokens=1)
    aici.set_var("language", language.strip())
    await aici.FixedTokens(".", following=label)

    # The forks share the KV cache of everything so far.
    facts = [
        ("river", " It lies on the river", r" [A-Z][a-z]{2,8}\."),
        ("tower", " The Eiffel Tower was finished in", r" \d{4}\."),
        ("museum", " The Mona Lisa hangs in the", r" [A-Z][a-z]{2,8}\."),
    ]
    name, question, pattern = facts[await aici.fork(len(facts))]
    await aici.FixedTokens(question)
    aici.set_var(name, (await aici.gen_text(regex=pattern)).strip(" ."))

    answers = await aici.wait_vars("river", "tower", "museum")
    if aici.self_seq_id() == 0:
        aici.set_result([answer.decode() for answer in answers])


aici.start(main())
