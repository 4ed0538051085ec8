// The request's chat, and watching the reply.

import { call, camelCase, lending, method } from "./bridge.js";
import { forPython } from "./constraints.js";
import { runToEnd } from "./loop.js";

/** An object whose `names` are read from Python when they are first used. */
function lazily(target, names) {
  const view = {};
  for (const name of names) {
    let value;
    const get = () => (value ??= JSON.parse(call("get_json", [target, name])));
    Object.defineProperty(view, camelCase(name), { get, enumerable: true });
  }
  return view;
}

let chat;
export const conversation = () =>
  (chat ??= lazily(call("conversation"), ["messages", "tools", "tool_choice"]));

export const count = (name, n = 1) => void call("count", [name, n]);

export const callFault = (made) => call("call_fault", [JSON.stringify(made)]);

class Verdict {
  constructor(kind, fields = {}) {
    Object.assign(this, { kind, fields });
  }
}

export class Hold extends Verdict {
  constructor(options = {}) {
    super("Hold", options);
  }
}

export class Retry extends Verdict {
  constructor(options = {}) {
    super("Retry", options);
  }
}

export class Replace extends Verdict {
  constructor(text, options = {}) {
    super("Replace", { ...options, text });
  }
}

export class Finish extends Verdict {
  constructor(options = {}) {
    super("Finish", options);
  }
}

const REPLY = [
  ...["event", "thinking", "text", "calls", "call", "unseen", "just_seen", "stranded_call"],
  ...["is_thinking", "is_calling", "is_cut"],
];

function forBridge(verdict, reply) {
  if (verdict === undefined || verdict === null) return null;
  if (!(verdict instanceof Verdict)) {
    throw new TypeError("a watch's callback returns nothing, or a Hold, Retry, Replace or Finish");
  }
  const fields = { ...verdict.fields };
  if (fields.constraint) fields.constraint = forPython(fields.constraint);
  // Python counts characters, and JavaScript their halves.
  if (typeof fields.at === "number") fields.at = [...reply.unseen.slice(0, fields.at)].length;
  return [verdict.kind, fields];
}

/** `body` gets the scope, which has `repairs` and `retriesLeft`. */
export async function watch(callback, options, body) {
  if (typeof callback !== "function" || typeof body !== "function") {
    throw new TypeError("watch takes a function, options and a function: watch(f, {on}, body)");
  }
  const judge = (handle) => {
    const reply = lazily(handle, REPLY);
    return forBridge(runToEnd(() => callback(reply)), reply);
  };
  // One function is lent to Python for both: it is given a reply, or a count of repairs.
  const { onRepair, ...settings } = options ?? {};
  const either = (given) => (typeof given === "number" ? void onRepair?.(given) : judge(given));
  return lending(either, async (lent) => {
    const scope = call("watch", [lent], { ...settings, onRepair: lent });
    const view = {
      get repairs() {
        return call("get", [scope, "repairs"]);
      },
      get retriesLeft() {
        return call("get", [scope, "retries_left"]);
      },
    };
    method(scope, "__enter__");
    let failure = "an error";
    try {
      const value = await body(view);
      failure = null;
      return value;
    } finally {
      method(scope, "__exit__", failure);
    }
  });
}
