import pyaici.server as aici


async def main():
    country = await aici.ask("Which country?")
    await aici.FixedTokens(f"The capital of {country} is", special=False)
    aici.set_result(await aici.gen_text(regex=r" [A-Z][a-z]{2,12}\."))


aici.start(main())
