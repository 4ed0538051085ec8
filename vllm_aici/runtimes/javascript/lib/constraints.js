import { Callback, call, method } from "./bridge.js";
import { TokenSet } from "./tokenset.js";

const PYTHON = Symbol("python");

/** Any text, or EOS. Subclass it for a constraint of your own. */
export class Constraint {
  [PYTHON] = call("Constraint");

  eosAllowed() {
    return method(this[PYTHON], "eos_allowed");
  }

  eosForced() {
    return method(this[PYTHON], "eos_forced");
  }

  tokenAllowed(token) {
    return method(this[PYTHON], "token_allowed", token);
  }

  appendToken(token) {
    method(this[PYTHON], "append_token", token);
  }

  allowTokens(set) {
    set.bits.set(call("allow_tokens", [this[PYTHON], set]));
  }
}

export class ChooseConstraint extends Constraint {
  constructor(options, settings) {
    super();
    this[PYTHON] = call("ChooseConstraint", [options], settings);
  }

  get options() {
    return call("get", [this[PYTHON], "options"]);
  }

  get ptr() {
    return call("get", [this[PYTHON], "ptr"]);
  }
}

const wrap = (handle) => Object.assign(new Constraint(), { [PYTHON]: handle });

export const regexConstraint = (pattern) => wrap(call("RegexConstraint", [pattern]));
export const cfgConstraint = (yacc) => wrap(call("CfgConstraint", [yacc]));
export const larkConstraint = (grammar) => wrap(call("LarkConstraint", [grammar]));
export const callConstraint = (tools) => wrap(call("CallConstraint", [tools]));
export const sqlConstraint = (tables) => wrap(call("SqlConstraint", [tables]));
export const gbnfConstraint = (grammar) => wrap(call("GbnfConstraint", [grammar]));
export const jsonConstraint = (schema, options) => wrap(call("JsonConstraint", [schema], options));
export const oneOfConstraint = (options) => wrap(call("OneOfConstraint", [options]));
export const substrConstraint = (text, stopAt = "", split = "word") =>
  wrap(call("SubStrConstraint", [text, stopAt, split]));

export class DynamicLexer {
  #lexer;

  constructor(additionalIdChars = "") {
    this.#lexer = call("DynamicLexer", [additionalIdChars]);
  }

  add(identifier) {
    method(this.#lexer, "add", identifier);
  }

  constraint() {
    return wrap(method(this.#lexer, "constraint"));
  }
}

const METHODS = ["eosAllowed", "eosForced", "tokenAllowed", "appendToken", "allowTokens"];

/** A built-in constraint as it is, and any other object with the five methods as a callback. */
export function forPython(constraint) {
  if (METHODS.every((name) => constraint[name] === Constraint.prototype[name])) {
    return constraint[PYTHON];
  }
  return new Callback((name, argument) => {
    if (name !== "allowTokens") return constraint[name](argument);
    const set = TokenSet.fromBits(argument);
    constraint.allowTokens(set);
    return set;
  });
}
