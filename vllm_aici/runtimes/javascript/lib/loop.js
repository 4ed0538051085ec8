// The state that controller.py's event loop asks about.

import { call } from "./bridge.js";
import { warnOfDropped } from "./dropped.js";
import { inspect } from "./text.js";

const STUCK = "the program awaits a promise that nothing will resolve";
const turns = [];
const unhandled = new Map();
let failure = null;
let running = 0;
let used = false;

/** Call Python in a turn of its own. */
export async function callAsync(name, args, options) {
  // QuickJS has no asynchronous stacks: after the wait, the caller's frames are gone.
  const caller = new Error();
  used = true;
  await new Promise((resolve) => turns.push(resolve));
  try {
    return call(name, args, options);
  } catch (error) {
    if (Error.isError(error)) error.stack += caller.stack;
    throw error;
  }
}

/** Inside a call from Python, which cannot wait: give turns to `f` alone, until it has finished. */
export function runToEnd(f) {
  const outer = turns.splice(0);
  let outcome;
  (async () => f())().then(
    (value) => (outcome = { value }),
    (reason) => (outcome = { reason }),
  );
  for (__runJobs(); !outcome && turns.length; __runJobs()) turns.shift()();
  turns.unshift(...outer);
  if (!outcome) throw new Error(STUCK);
  if ("reason" in outcome) throw outcome.reason;
  return outcome.value;
}

/** The fork ends when all such promises are fulfilled, and fails when one is rejected. */
export function watch(promise) {
  running++;
  promise.then(() => running--, fail);
}

export function begin(main) {
  used = true;
  watch((async () => main())());
}

export function fail(reason) {
  failure ??= { reason };
}

function describe(reason) {
  if (!Error.isError(reason)) return `Uncaught ${inspect(reason)}`;
  const frames = `${reason.stack ?? ""}`.split("\n");
  const own = frames.filter((frame) => frame && !/<aici>\/|\(native\)|<input>/.test(frame));
  const cause = Error.isError(reason.cause) ? [`Caused by ${reason.cause}`] : [];
  return [`${reason}`, ...own, ...cause].join("\n");
}

globalThis.__rejected = (promise, reason) => void unhandled.set(promise, reason);
globalThis.__handled = (promise) => void unhandled.delete(promise);

globalThis.__failure = () => {
  if (unhandled.size) fail(unhandled.values().next().value);
  return failure && JSON.stringify(describe(failure.reason));
};

globalThis.__nextTurn = () => {
  warnOfDropped();
  if (turns.length) {
    turns.shift()();
    return true;
  }
  if (running) fail(new Error(STUCK));
  if (!used) fail(new Error("the program never called start(main)"));
  return false;
};
