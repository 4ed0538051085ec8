// Warns of a step that is thrown away unused, which would otherwise do nothing in silence.
//
// A step that is kept past the next turn, perhaps for another fork, is no mistake. QuickJS counts
// references, so one that a statement made and dropped is gone by then.

import { call, callersLine } from "./bridge.js";

const unused = new Set(); // of the steps made since the last turn
const records = new WeakMap();

export function made(step) {
  const record = { step: new WeakRef(step), name: step.constructor.name, where: new Error() };
  records.set(step, record);
  unused.add(record);
}

export const used = (step) => void unused.delete(records.get(step));

export function warnOfDropped() {
  for (const { step, name, where } of unused) {
    if (step.deref()) continue;
    call("warn", [`${callersLine(where)}: new ${name}(...) does nothing without \`.run()\``]);
  }
  unused.clear();
}
