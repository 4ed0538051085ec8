// Calls into Python. bridge.py is the other half, and describes the format.

const TAG = "\0";
const { __call, __release } = globalThis;

/** A class whose instances cross the bridge gives their `[kind, payload]` under this key. */
export const WIRE = Symbol("wire");

export class AssertionError extends Error {
  name = "AssertionError";
}

export class TimeoutError extends Error {
  name = "TimeoutError";
}

// Anything else becomes a TypeError, which is what AICI throws for a bad pattern.
const ERRORS = { AssertionError, TimeoutError, ValueError: RangeError, IndexError: RangeError };

const handles = new FinalizationRegistry(__release);

class Handle {
  constructor(id) {
    this[WIRE] = ["handle", id];
    handles.register(this, id);
  }
}

/** A function that Python may call, for as long as the call that passes it lasts. */
export class Callback {
  constructor(f) {
    this.f = f;
  }

  get [WIRE]() {
    return ["function", callbacks.push(this.f) - 1];
  }
}

const callbacks = [];
let thrown;

/** Give `body` a form of `f` that Python may call until `body` has finished. */
export async function lending(f, body) {
  const number = -++numLent;
  lent.set(number, f);
  try {
    return await body({ [WIRE]: ["function", number] });
  } finally {
    lent.delete(number);
  }
}

const lent = new Map(); // by negative numbers
let numLent = 0;

const snakeCase = (name) => name.replace(/[A-Z]/g, (letter) => "_" + letter.toLowerCase());
export const camelCase = (name) => name.replace(/_([a-z])/g, (_, letter) => letter.toUpperCase());

function wire(value) {
  if (typeof value === "number") return Number.isFinite(value) ? null : ["number", `${value}`];
  if (value instanceof Uint8Array) return ["bytes", value.toHex()];
  if (value instanceof Map) return ["map", [...value]];
  return value?.[WIRE];
}

function replace(key, value) {
  // The prefix has Python read the pattern as ECMAScript does, with its flags.
  if (value instanceof RegExp) return `(*JS:${value.flags})${value.source}`;
  const tagged = wire(value);
  return tagged ? { [TAG]: tagged } : value;
}

function revive(key, value) {
  if (!value?.[TAG]) return value;
  const [kind, payload] = value[TAG];
  if (kind === "bytes") return Uint8Array.fromHex(payload);
  if (kind === "number") return Number(payload);
  if (kind === "handle") return new Handle(payload);
  return Object.fromEntries(payload.map(([name, item]) => [camelCase(name), item]));
}

// Most replies are long lists of ids with nothing to revive.
const decode = (text) => JSON.parse(text, text.includes("\\u0000") ? revive : undefined);

/** Call a function of `pyaici.server` or adapters.py. `options` become its keyword arguments. */
export function call(name, args = [], options = {}) {
  if (typeof options !== "object" || options === null || Array.isArray(options)) {
    throw new TypeError(`options must be an object, such as {maxTokens: 5}, not ${typeof options}`);
  }
  const keys = Object.keys(options);
  const keywords = Object.fromEntries(keys.map((key) => [snakeCase(key), options[key]]));
  const outer = callbacks.length;
  const [value, error] = decode(__call(JSON.stringify([name, args, keywords], replace)));
  callbacks.length = outer;
  if (!error) return value;
  const [type, message] = error;
  if (type === "_Thrown") throw thrown;
  const spelled = keys.reduce((text, key) => text.replaceAll(snakeCase(key), key), message);
  throw new (ERRORS[type] ?? TypeError)(spelled);
}

export const method = (target, name, ...args) => call("method", [target, name, ...args]);

/** Run `body` inside a context manager of Python's. */
export async function within(scope, body) {
  method(scope, "__enter__");
  try {
    return await body();
  } finally {
    method(scope, "__exit__", null, null, null);
  }
}

/** The program's innermost file and line in an error's stack. */
export function callersLine(error = new Error()) {
  const frame = error.stack.split("\n").find((line) => line && !line.includes("<aici>/"));
  return frame?.match(/([^\s(/]+:\d+):\d+/)?.[1] ?? "an unknown line";
}

globalThis.__callBack = (number, args) => {
  try {
    const f = callbacks[number] ?? lent.get(number);
    return JSON.stringify([f(...decode(args)), false], replace);
  } catch (error) {
    thrown = error;
    return "[null, true]";
  }
};
