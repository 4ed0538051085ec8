// Sets up the globals, then loads the program.

import { $, assert, fixed, fork, gen, genTokens, start, waitVars } from "./aici.js";
import { call } from "./bridge.js";
import { watch } from "./loop.js";
import { bufferRepr, bufferToString, log, stringToBuffer } from "./text.js";

function define(target, name, value) {
  Object.defineProperty(target, name, { value, writable: true, configurable: true });
}

export function load(main) {
  Error.stackTraceLimit = 30;
  Object.assign(globalThis, { $, assert, fixed, fork, gen, genTokens, start, waitVars });
  globalThis.console = { log, info: log, warn: log, error: log, debug: log, trace: log };
  // QuickJS's own generator would give every fork the same numbers, whatever the seed.
  define(Math, "random", () => call("random"));
  define(String, "fromBuffer", bufferToString);
  define(String.prototype, "toBuffer", function () {
    return stringToBuffer(this);
  });
  define(Uint8Array.prototype, "decode", function () {
    return bufferToString(this);
  });
  define(Uint8Array.prototype, "toString", function () {
    return bufferRepr(this);
  });
  watch(import(main));
}
