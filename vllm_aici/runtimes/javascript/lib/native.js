// The module `_aici`.

import { call } from "./bridge.js";
import { fail } from "./loop.js";

export { Constraint, cfgConstraint, regexConstraint, substrConstraint } from "./constraints.js";
export { bufferRepr, bufferToString, stringToBuffer } from "./text.js";
export { TokenSet } from "./tokenset.js";

export const tokenize = (text, options) => call("tokenize", [text], options);
export const detokenize = (tokens) => call("detokenize", [tokens]);
export const eosToken = () => call("eos_token");
export const tokenRepr = (token) => call("token_repr", [token]);
export const tokensRepr = (tokens) => call("tokens_repr", [tokens]);

export const getVar = (name) => call("get_var", [name]);
export const setVar = (name, value) => void call("set_var", [name, value]);
export const appendVar = (name, value) => void call("append_var", [name, value]);

export const getConfig = (name) => call("get_config", [name]);
export const selfSeqId = () => call("self_seq_id");

/** Fail the fork, even if the program catches what this throws. */
export function panic(error) {
  fail(error);
  throw error;
}
