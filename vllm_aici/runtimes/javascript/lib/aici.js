// The module `aici`.

import { AssertionError, call, lending, within } from "./bridge.js";
import { forPython } from "./constraints.js";
import { begin, callAsync, runToEnd } from "./loop.js";
import { cfgConstraint, panic, regexConstraint, substrConstraint } from "./native.js";
import { FixedTokens, StopToken } from "./steps.js";
import { inspect, log } from "./text.js";
import { TokenSet } from "./tokenset.js";

export * from "./agents.js";
export * from "./formulas.js";
export * from "./native.js";
export * from "./steps.js";
export { AssertionError, TimeoutError } from "./bridge.js";
export { ChooseConstraint, DynamicLexer } from "./constraints.js";
export { callConstraint, sqlConstraint } from "./constraints.js";
export { gbnfConstraint, jsonConstraint, larkConstraint, oneOfConstraint } from "./constraints.js";
export { inspect, log } from "./text.js";
export { allTokens } from "./tokenset.js";

export const helpers = {
  regex_constraint: regexConstraint,
  cfg_constraint: cfgConstraint,
  substr_constraint: substrConstraint,
  FixedTokens,
  StopToken,
  panic,
};

// Starting and checking.

export class AiciAsync {
  static instance = null;

  constructor(main) {
    if (typeof main !== "function") {
      throw new TypeError("start takes the async function itself: start(main), not start(main())");
    }
    if (AiciAsync.instance) throw new Error("a program calls start or test only once");
    AiciAsync.instance = this;
    begin(main);
  }

  get forkGroup() {
    return call("fork_group");
  }
}

export const start = (main) => new AiciAsync(main);

export const test = (main) =>
  start(async () => {
    await main();
    log("TEST OK");
  });

export function assert(condition, message = "assertion failed") {
  if (!condition) throw new AssertionError(message);
}

export const checkVar = (name, value) => void call("check_var", [name, value]);
export const checkVars = (expected) => void call("check_vars", [expected]);
export const setLogLevel = (level) => void call("set_log_level", [level]);

// Writing and removing text.

export const fixed = (text, options) => new FixedTokens(text, null, options).run();

// Only the template itself may spell a special token. An interpolated value stays text.
export const $ = (strings, ...values) =>
  fixed(call("tokenize_template", [strings, values.map(inspect)]));

const genOptions = (options) =>
  options?.constraint ? { ...options, constraint: forPython(options.constraint) } : options;

export const gen = (options) => callAsync("gen_text", [], genOptions(options));
export const genTokens = (options) => callAsync("gen_tokens", [], genOptions(options));
export const sampleUntil = (until, options) => callAsync("sample_until", [until], options);
export const tokensCompleting = (texts = [], regexes = []) =>
  TokenSet.fromBits(call("tokens_completing", [texts, regexes]));
export const ban = async (options, body) => within(call("ban", [], options), body);
export const isBanned = (text) => call("is_banned", [text]);
export const draft = async (text, body) =>
  body ? within(call("draft", [text]), body) : within(call("draft"), text);
export const tokensContaining = (texts) => TokenSet.fromBits(call("tokens_containing", [texts]));
export const lastStop = () => call("last_stop");
export const backtrack = (count) => callAsync("backtrack", [count]);
export const commit = (keep = 0) => void call("commit", [keep]);
export const replace = (start, end, text, options) =>
  callAsync("replace", [start, end, text], options);
export function turn(...messages) {
  const last = messages.at(-1);
  const hasOptions = typeof last === "object" && last !== null && !("role" in last);
  return callAsync("turn", messages, hasOptions ? messages.pop() : {});
}
export const lastFields = () => Object.fromEntries(call("last_fields"));
export const heal = () => callAsync("heal");
export const think = (options) => callAsync("think", [], options);
export const thinking = () => call("thinking");
export const reasoning = () => call("reasoning");

// Tokens.

export const getPrompt = () => callAsync("get_prompt");
export const getTokens = () => call("get_tokens");
export const getPromptLen = () => call("get_prompt_len");
export const isCanonical = (tokens) => call("is_canonical", [tokens]);
export const eosTokens = () => call("eos_tokens");
export const specialToken = (text) => call("special_token", [text]);
export const chat = (messages, options) => call("chat", [messages], options);

// Sampling and probabilities.

export function setSampling(options) {
  let { logitBias } = options;
  if (logitBias && !(logitBias instanceof Map)) {
    // An object's keys are strings.
    logitBias = new Map(Object.entries(logitBias).map(([token, bias]) => [Number(token), bias]));
  }
  call("set_sampling", [], { ...options, logitBias });
}

export const track = (options) => void call("track", [], options);
export const droppedMass = () => call("dropped_mass");
export const topLogprobs = (k) => callAsync("top_logprobs", [k]);
export const score = (texts, options) => callAsync("score", [texts], options);
export const beams = (width, options) => callAsync("beams", [width], options);

// Forks.

export const fork = (forks) => callAsync("fork", [forks]);
export const waitVars = (...names) => callAsync("wait_vars", names);
export const waitForks = (...ids) => callAsync("wait_forks", ids);
export const gather = (value) => callAsync("gather", [value]).then(JSON.parse);
export const resample = (logWeight, options) => callAsync("resample", [logWeight], options);
export async function every(count, callback, body) {
  if (typeof callback !== "function" || typeof body !== "function") {
    throw new TypeError("every takes a count and two functions: every(count, callback, body)");
  }
  const periodic = () => void runToEnd(callback);
  return lending(periodic, (lent) => within(call("every", [count, lent]), body));
}
export const runningSequences = () => call("running_sequences");
export const cancel = () => call("cancel");
export const cancelOthers = () => void call("cancel_others");
export const forkSupported = () => call("fork_supported");
export const backtrackSupported = () => call("backtrack_supported");

// The request and its client.

export const getArg = () => call("get_arg");
export const getRequest = () => call("get_request");
export const setResult = (value) => void call("set_result", [value]);
export const warn = (text) => void call("warn", [text]);
export const rest = (options) => callAsync("rest", [], options);
export const ask = (value) => callAsync("ask", [value]).then(JSON.parse);
