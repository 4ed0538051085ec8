// A run's inputs as a link, or as code that repeats it. The code reads the key from AICI_API_KEY.

import { controllerFields, conversation, isPlain, languageOf, request, sampling, toFragment } from "./inputs.js";

const DEFAULT_MAX_TOKENS = 256;

/** Each takes the inputs, and `{ page, base, model }`: two addresses and the served model's name. */
export const FORMATS = {
  Link: (inputs, { page }) => page + toFragment(inputs),
  curl,
  "OpenAI client": openai,
  pyaici,
};

// Only a stream carries a question.
const mayAsk = ({ stack }) =>
  stack.some(({ name, program, arg }) => (languageOf(name) ? /\bask\(/.test(program) : /"tools"/.test(arg)));

function curl(inputs, { base }) {
  const body = JSON.stringify({ ...request(inputs), stream: mayAsk(inputs) }, null, 2);
  const url = `'${base.replaceAll("'", "%27")}run`;
  const headers = '-H "Authorization: Bearer ${AICI_API_KEY:-none}" -H "Content-Type: application/json"';
  const answering = [
    '# The run waits at each event with "object":"ask". Answer it from another terminal, with its two ids:',
    `#   curl -sS ${url}/RUN_ID/answers' ${headers} -d '{"ask_id": ASK_ID, "value": "your answer"}'`,
  ];
  return [
    ...(mayAsk(inputs) ? answering : []),
    `curl -sSN ${url}' \\`,
    `  ${headers} \\`,
    "  --data-binary @- <<'JSON'",
    body,
    "JSON\n",
  ].join("\n");
}

function openai(inputs, { base, model }) {
  const { chat, prompt } = inputs;
  const { controllers, ...xargs } = controllerFields(inputs);
  if (controllers) xargs.controllers = new Code(`json.dumps(${python(controllers, 3)})`);
  const options = {
    model: inputs.model || model,
    // This endpoint refuses an empty prompt, and stops after 16 tokens unless told otherwise.
    ...(chat ? conversation(inputs) : { prompt: prompt || " ", max_tokens: DEFAULT_MAX_TOKENS }),
    ...sampling(inputs),
    ...(!isPlain(inputs) && { extra_body: { vllm_xargs: xargs } }),
  };
  return [
    ...(mayAsk(inputs) ? ["# The OpenAI endpoints cannot carry an ask(). For that, use pyaici."] : []),
    ...(controllers ? ["import json"] : []),
    "import os\n\nimport openai\n",
    `client = openai.OpenAI(base_url=${python(base)}, api_key=os.environ.get("AICI_API_KEY", "none"))`,
    `reply = ${pythonCall(`client.${chat ? "chat." : ""}completions.create`, [], options)}`,
    `print(reply.choices[0].${chat ? "message.content" : "text"})\n`,
  ].join("\n");
}

function pyaici(inputs, { base }) {
  const { controller, controller_arg: arg, controller_input: input, controllers, ...rest } = request(inputs);
  const options = { ...(input && { input }), ...rest };
  if (mayAsk(inputs)) options.on_ask = new Code('lambda question: input(f"{question} ")');
  return [
    "import pyaici\n",
    `client = pyaici.Client(${python(base)})  # the key comes from AICI_API_KEY`,
    `run = ${pythonCall("client.run", controllers ? [controllers] : [controller, arg], options)}`,
    'print(next((fork.text for fork in run.forks if fork.finish_reason != "abort"), ""))',
    "print(run.result)\n",
  ].join("\n");
}

class Code {
  constructor(text) {
    this.text = text;
  }
}

function pythonCall(name, values, keywords) {
  const named = Object.entries(keywords).map(([key, value]) => `${key}=${python(value, 1)}`);
  return name + block("()", [...values.map((value) => python(value, 1)), ...named], 0);
}

function python(value, depth = 0) {
  if (value instanceof Code) return value.text;
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value === "string") return pythonString(value);
  if (typeof value === "number" || JSON.isRawJSON?.(value)) return JSON.stringify(value);
  if (Array.isArray(value)) return block("[]", value.map((item) => python(item, depth + 1)), depth);
  return block("{}", Object.entries(value).map(([key, item]) => `${JSON.stringify(key)}: ${python(item, depth + 1)}`), depth);
}

function block([open, close], items, depth) {
  const indent = "    ".repeat(depth);
  return `${open}\n${items.map((item) => `${indent}    ${item},\n`).join("")}${indent}${close}`;
}

/** A raw string keeps a program readable, where one can hold it. JSON's escapes are Python's too. */
function pythonString(text) {
  const fitsRaw = !/'''|['\\]$|[\x00-\x09\x0b-\x1f]/.test(text) && text.isWellFormed();
  return fitsRaw && /[\n"]/.test(text) ? `r'''${text}'''` : JSON.stringify(text);
}
