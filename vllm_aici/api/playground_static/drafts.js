// The user's edits, in the browser's storage. Each draft has a key of its own, so that tabs do not
// write over one another.

import { complete } from "./inputs.js";

const PREFIX = "aici:draft:";
const refused = new Map(); // what the browser would not store lasts until the page closes

/** Reads "localStorage" or "sessionStorage", either of which a browser may deny. */
export function recall(area, key) {
  try {
    return window[area].getItem(key);
  } catch {
    return null;
  }
}

/** Returns whether the browser took it. */
export function remember(area, key, text) {
  try {
    window[area].setItem(key, text);
    return true;
  } catch {
    return false;
  }
}

const stored = (id) => refused.get(id) ?? recall("localStorage", id);

function storedIds() {
  try {
    return Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  } catch {
    return [];
  }
}

function read(id) {
  try {
    const text = stored(id);
    const { title, savedAt, inputs } = JSON.parse(text);
    return [{ id, text, title, savedAt, inputs: complete(inputs) }];
  } catch {
    return []; // it stays in storage, for the version of this page that wrote it
  }
}

/** Newest first. */
export const drafts = () =>
  [...new Set([...storedIds(), ...refused.keys()])].flatMap(read).sort((a, b) => b.savedAt - a.savedAt);

export const isDraft = (item) => item.id.startsWith(PREFIX);

export const allSaved = () => refused.size === 0;

/**
 * Saves an edit of `item`, and returns the draft that holds it. That is a new one if `item` is an
 * example, or if another tab has changed it since this one read it.
 */
export function save(item, inputs) {
  const savedAt = Date.now();
  const isOurs = isDraft(item) && stored(item.id) === item.text;
  const id = isOurs ? item.id : `${PREFIX}${savedAt}-${Math.random().toString(36).slice(2)}`;
  const text = JSON.stringify({ title: item.title, savedAt, inputs });
  if (remember("localStorage", id, text)) refused.delete(id);
  else refused.set(id, text);
  return { id, text, title: item.title, savedAt, inputs };
}

export function remove({ id }) {
  refused.delete(id);
  if (recall("localStorage", id) !== null) localStorage.removeItem(id);
}
