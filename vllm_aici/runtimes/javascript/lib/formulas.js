// Logit programs. A formula lives in Python, and its methods have torch's names in camelCase.

import { WIRE, call, callersLine, camelCase, method, within } from "./bridge.js";

export class Expr {
  constructor(handle) {
    this.handle = handle;
  }

  get [WIRE]() {
    return this.handle[WIRE];
  }

  [Symbol.toPrimitive]() {
    throw new TypeError("operators cannot take a formula: use its methods, such as x.add(1)");
  }

  at(index) {
    return new Expr(method(this, "__getitem__", index));
  }

  slice(start = null, end = null) {
    return new Expr(call("slice", [this, start, end]));
  }

  topk(k) {
    return ranked(method(this, "topk", k));
  }

  sort({ descending = false } = {}) {
    return ranked(method(this, "sort", -1, descending));
  }

  argsort({ descending = false } = {}) {
    return new Expr(method(this, "argsort", -1, descending));
  }
}

const ranked = ([values, indices]) => ({ values: new Expr(values), indices: new Expr(indices) });

const METHODS = `add sub mul div pow remainder neg abs exp log sqrt tanh minimum maximum clamp
  lt le gt ge eq ne logical_and logical_or logical_xor logical_not masked_fill float long
  max min sum mean std logsumexp entropy argmax any all softmax log_softmax cumsum cumprod flip
  scatter_reduce repeat_lengths`;

for (const name of METHODS.split(/\s+/)) {
  Expr.prototype[camelCase(name)] = function (...args) {
    return new Expr(method(this, name, ...args));
  };
}

export class State extends Expr {
  constructor(initial) {
    super(call("State", [initial]));
  }

  update(value) {
    method(this, "update", value);
  }
}

const input = (name) => (...args) => new Expr(call(name, args));

export const logits = (options) => new Expr(call("logits", [], options));
export const tokenIds = input("token_ids");
export const context = input("context");
export const position = input("position");
export const sampled = input("sampled");
export const uniform = input("uniform");
export const tokenHash = input("token_hash");
export const tensor = input("tensor");
export const exp = input("exp");
export const clamp = input("clamp");
export const where = input("where");

export function follower(prompt) {
  const row = new Expr(method(call("follower", [prompt]), "logits"));
  return { logits: () => row };
}

export const setLogits = (formula) => void call("set_logits_at", [callersLine(), formula]);

export const observe = (scalars = {}) =>
  void call("observe_at", [callersLine(), new Map(Object.entries(scalars))]);

export const withLogits = async (formula, body) =>
  within(call("set_logits_at", [callersLine(), formula]), body);
