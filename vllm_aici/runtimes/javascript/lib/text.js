// Strings, bytes, and how values are shown.

import { call } from "./bridge.js";

const ESCAPES = { 9: "\\t", 10: "\\n", 13: "\\r", 34: '\\"', 92: "\\\\" };

export const stringToBuffer = (text) => call("encode", [`${text}`.toWellFormed()]);
export const bufferToString = (bytes) => call("decode", [bytes]);

export function bufferRepr(bytes) {
  const shown = Array.from(bytes, (byte) => {
    if (byte in ESCAPES) return ESCAPES[byte];
    if (byte >= 32 && byte < 127) return String.fromCharCode(byte);
    return "\\x" + byte.toString(16).padStart(2, "0");
  });
  return `b"${shown.join("")}"`;
}

function show(value, parents) {
  if (typeof value !== "object" || value === null) return String(value);
  if (value instanceof Uint8Array) return bufferRepr(value);
  if (parents.includes(value)) return "[Circular]";
  const inner = (item) => show(item, [...parents, value]);
  if (Array.isArray(value) || value instanceof Set) return `[${[...value].map(inner).join(", ")}]`;
  if (value.toString && value.toString !== Object.prototype.toString) return String(value);
  const entries = value instanceof Map ? [...value] : Object.entries(value);
  return `{${entries.map(([key, item]) => `${inner(key)}: ${inner(item)}`).join(", ")}}`;
}

export const inspect = (value) => show(value, []);

export function log(...values) {
  call("write", [values.map(inspect).join(" ") + "\n"]);
}
