// A run's inputs as plain data: what the form shows, and what a draft or a link holds. No DOM here.

import { parse } from "./api.js";

const LANGUAGES = { py: "python", js: "javascript", decl: "json" };
const INTERPRETER = /^(?:gh:microsoft\/aici\/)?(py|js|decl)(?:ctrl|vm)(?:-latest|\/latest|\/v[\d.]+)?$/;

/** The language of the program that travels with a request for this controller, if one does. */
export const languageOf = (name) => LANGUAGES[INTERPRETER.exec(name.trim())?.[1]];

const BLANK_ENTRY = { name: "", program: "", arg: "" };
const BLANK_MESSAGE = { role: "user", content: "", calls: "" };
const BLANK = {
  stack: [],
  chat: false,
  prompt: "",
  messages: [],
  tools: "",
  model: "",
  temperature: "",
  maxTokens: "",
  seed: "",
  compare: false,
  probabilities: true,
};
const MAX_ENTRIES = 32; // each may get an editor

/** Fills in what `given` lacks. Throws if a value has the wrong type, since a link may hold anything. */
export function complete(given) {
  const inputs = shaped(given, BLANK);
  if (inputs.stack.length > MAX_ENTRIES) throw new Error(`it has more than ${MAX_ENTRIES} controllers`);
  inputs.stack = (inputs.stack.length ? inputs.stack : [{}]).map((entry) => shaped(entry, BLANK_ENTRY));
  inputs.messages = inputs.messages.map((message) => shaped(message, BLANK_MESSAGE));
  return inputs;
}

function shaped(given, blank) {
  const pairs = Object.entries(blank).map(([name, fallback]) => {
    const value = given[name] ?? fallback;
    if (value.constructor !== fallback.constructor) throw new Error(`"${name}" has the wrong type`);
    return [name, value];
  });
  return Object.fromEntries(pairs);
}

export const isPlain = (inputs) => inputs.stack.length === 1 && inputs.stack[0].name.trim() === "none";

/** The same prompt and sampling with no controller. A small model may never stop by itself. */
export const withoutController = (inputs) =>
  complete({ ...inputs, stack: [{ name: "none" }], model: "", maxTokens: inputs.maxTokens || "64", probabilities: false });

/** The stack as a request has it. An inline program is the `arg`, and its own argument the `input`. */
export const controllers = (inputs) =>
  inputs.stack.map(({ name, program, arg }) =>
    languageOf(name) ? { name: name.trim(), arg: program, ...(arg && { input: arg }) } : { name: name.trim(), arg },
  );

/** The fields that name the controllers, on `/v1/run` and in `vllm_xargs` alike. */
export function controllerFields(inputs) {
  const stack = controllers(inputs);
  if (stack.length > 1) return { controllers: stack };
  const [{ name, arg, input }] = stack;
  return { controller: name, controller_arg: arg, ...(input && { controller_input: input }) };
}

export const sampling = ({ temperature, maxTokens, seed }) => ({
  temperature: Number(temperature),
  ...(maxTokens && { max_tokens: Number(maxTokens) }),
  ...(/^-?\d+$/.test(seed) && { seed: parse(String(BigInt(seed))) }),
});

function list(what, text) {
  try {
    const value = parse(text.trim() || "[]");
    if (Array.isArray(value)) return value;
  } catch (error) {
    throw new Error(`${what} must be JSON: ${error.message}`);
  }
  throw new Error(`${what} must be a JSON array.`);
}

/** A chat request's `messages` and `tools`. Each tool message answers the earliest call that is open. */
export function conversation(inputs) {
  const open = [];
  const messages = inputs.messages.map(({ role, content, calls }, index) => {
    if (role === "tool") return { role, content, tool_call_id: open.shift() ?? "none" };
    const made = list(`The calls of message ${index + 1}`, calls).map((call, n) => ({
      id: `call${`${index}${n}`.padStart(5, "0")}`,
      type: "function",
      function: { name: call?.name ?? "", arguments: JSON.stringify(call?.arguments ?? {}) },
    }));
    open.push(...made.map(({ id }) => id));
    return { role, content, ...(made.length && { tool_calls: made }) };
  });
  const tools = list("Tools", inputs.tools);
  return { messages, ...(tools.length && { tools }) };
}

/** The body of `POST /v1/run`. */
export function request(inputs) {
  const { chat: isChat, model } = inputs;
  const context = { ...(isChat ? conversation(inputs) : { prompt: inputs.prompt }), ...(model && { model }) };
  if (!isPlain(inputs)) return { ...controllerFields(inputs), ...context, ...sampling(inputs) };
  // `none` reads its prompt from `controller_arg`.
  const { prompt = "", ...chat } = context;
  return { controller: "none", controller_arg: prompt, ...chat, ignore_eos: false, ...sampling(inputs) };
}

const LINK = "#inputs=";

/** The fragment of a link. A browser sends no fragment to any server. */
export function toFragment(inputs) {
  const bytes = new TextEncoder().encode(JSON.stringify(inputs));
  const base64 = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  return LINK + base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

/** The inputs in a link's fragment, or null if it has none. Throws if it is damaged. */
export function fromFragment(fragment) {
  if (!fragment.startsWith(LINK)) return null;
  const binary = atob(fragment.slice(LINK.length).replaceAll("-", "+").replaceAll("_", "/"));
  return complete(JSON.parse(new TextDecoder().decode(Uint8Array.from(binary, (char) => char.charCodeAt(0)))));
}
