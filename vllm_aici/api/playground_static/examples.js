// The examples in the menu. Each is a title and some of a run's inputs.

const python = ({ raw: [body] }) => `import pyaici.server as aici\n\n${body}\n\naici.start(main())\n`;

/** A library controller's example, from its entry in library.json. */
export const fromSample = (name, sample) => ({
  title: name,
  stack: [{ name, arg: JSON.stringify(sample.argument, null, 2) }],
  prompt: sample.prompt,
  temperature: String(sample.temperature ?? ""),
  maxTokens: String(sample.max_tokens),
  compare: true,
});

export const EXAMPLES = [
  {
    title: "Force, constrain, backtrack and fork",
    prompt: "The capital of France is",
    compare: true,
    maxTokens: "32",
    stack: [
      {
        name: "pyctrl",
        program: python`
async def main():
    await aici.gen_text(options=[" Berlin", " Paris", " Rome"], store_var="city")

    # Ask the model something, keep its answer, and take the question back.
    label = aici.Label()
    await aici.FixedTokens(". Its language is")
    await aici.gen_text(regex=r" [A-Z][a-z]{5}", store_var="language")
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
    aici.set_result([answer.decode() for answer in answers])
`,
      },
    ],
  },
  {
    title: "Fill in a JSON Schema",
    chat: true,
    messages: [
      { role: "user", content: "Alan Turing was born in 1912." },
      { role: "assistant", content: '{"name": "Alan Turing", "born": 1912}' },
      { role: "user", content: "Ada Lovelace was born in 1815." },
    ],
    compare: true,
    stack: [
      {
        name: "pyctrl",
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
    await aici.gen_text(json=SCHEMA, store_var="person")
`,
      },
    ],
  },
  {
    title: "Ask the client",
    prompt: "The capital of France is Paris. The capital of",
    stack: [
      {
        name: "pyctrl",
        program: python`
async def main():
    country = await aici.ask("Which country?")
    await aici.FixedTokens(f" {country} is", special=False)
    aici.set_result(await aici.gen_text(regex=r" [A-Z][a-z]{2,12}\."))
`,
      },
    ],
  },
  {
    title: "A stack: a ban around a program",
    prompt: "A large city in France is",
    compare: true,
    maxTokens: "12",
    stack: [
      { name: "ban-phrases", arg: '{"phrases": ["Paris"]}' },
      {
        name: "pyctrl",
        program: python`
async def main():
    await aici.gen_text(one_of=[" Paris.", " Lyon.", " Marseille."])
`,
      },
    ],
  },
  {
    title: "A prediction: the same reply in fewer passes",
    prompt: "The months of the year are January,",
    compare: true,
    maxTokens: "24",
    stack: [
      {
        name: "pyctrl",
        program: python`
async def main():
    # The guess leaves out June. The model writes it all the same, and the guess finds its place again.
    guess = " February, March, April, May, July, August, September, October, November, and December."
    with aici.draft(guess):
        await aici.rest()
`,
      },
    ],
  },
  {
    title: "A repaired tool call",
    chat: true,
    // The first turn shows the form of a call, which the demo's model was not trained on.
    messages: [
      { role: "user", content: "Read the setup guide." },
      {
        role: "assistant",
        content: '<tool_call>\n{"name": "read_file", "arguments": {"path": "docs/setup.md"}}\n</tool_call>',
      },
      { role: "user", content: "Read the license." },
    ],
    tools: `[{"type": "function", "function": {"name": "read_file", "parameters": {
  "type": "object",
  "properties": {"path": {"enum": ["docs/setup.md", "docs/license.md", "src/main.py"]}},
  "required": ["path"]
}}}]`,
    compare: true,
    maxTokens: "48",
    stack: [{ name: "valid-calls" }],
  },
  {
    title: "JavaScript",
    prompt: "The capital of France is Paris. The capital of",
    stack: [
      {
        name: "jsctrl",
        program: String.raw`import { setVar } from "aici";

async function main() {
  const countries = ["Italy", "Japan", "Spain"];
  const country = countries[await fork(countries.length)];
  await fixed(" " + country + " is");
  setVar(country, await gen({ regex: / [A-Z][a-z]{2,9}\./ }));
}

start(main);
`,
      },
    ],
  },
];
