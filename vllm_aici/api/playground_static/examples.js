// The programs in the menu. Each has a title and the form's fields.

const python = (strings) => "import pyaici.server as aici\n\n" + strings.raw[0] + "\naici.start(main())\n";

export const EXAMPLES = [
  {
    title: "Force, constrain, backtrack and fork",
    controller: "pyctrl",
    program: python`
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

`,
  },
  {
    title: "Fill in a JSON Schema",
    controller: "pyctrl",
    argument: "Ada Lovelace was born in 1815.",
    program: python`SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "born": {"type": "integer", "minimum": 1000, "maximum": 2100},
    },
    "required": ["name", "born"],
    "additionalProperties": False,
}


async def main():
    await aici.FixedTokens(aici.get_arg(), special=False)
    await aici.FixedTokens("\nAs JSON: ")
    await aici.gen_text(json=SCHEMA, store_var="person")

`,
  },
  {
    title: "Ask the client",
    controller: "pyctrl",
    program: python`
async def main():
    country = await aici.ask("Which country?")
    await aici.FixedTokens(f"The capital of {country} is", special=False)
    aici.set_result(await aici.gen_text(regex=r" [A-Z][a-z]{2,12}\."))

`,
  },
  {
    title: "JavaScript",
    controller: "jsctrl",
    program: String.raw`import { setVar } from "aici";

async function main() {
  const sums = ["2 + 2", "3 + 4"];
  const sum = sums[await fork(sums.length)];
  await fixed(sum + " =");
  setVar(sum, await gen({ regex: / \d{1,2}/ }));
}

start(main);
`,
  },
];
