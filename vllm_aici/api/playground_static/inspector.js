// What is known of one token, shown when the pointer, a tap or the arrow keys reach it.

import { $, element, rows } from "./dom.js";

const drawn = new WeakMap(); // from a token's element to the token and its run
const GAP_PX = 8;
let current = null;

export function inspectable(node, token, run) {
  drawn.set(node, { token, run });
  // Each event of a run draws the tokens anew, and the selection stays with its token.
  if (current && drawn.get(current).token === token) (current = node).classList.add("inspected");
  return node;
}

const percent = (fraction) => (fraction > 0 && fraction < 0.0005 ? "<0.1%" : `${(100 * fraction).toFixed(1)}%`);

export const gauge = (value) => element("span", {}, [element("meter", { value }), percent(value)]);

/** A token's name, its text in quotes, or its bytes if they are not whole characters. */
export function quoted({ special, bytes }) {
  try {
    return special ?? JSON.stringify(new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes));
  } catch {
    return Array.from(bytes, (byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

function facts({ id, kind, removed, piece }) {
  const known = [[removed ? `${kind}, then backtracked` : kind, `id ${id}`]];
  if (piece?.logprob != null) known.push(["probability", percent(Math.exp(piece.logprob))]);
  if (piece?.drafted) known.push(["guessed ahead", "so it took no pass of its own"]);
  if (piece?.entropy != null) known.push(["entropy", `${piece.entropy.toFixed(2)} nats`]);
  if (piece?.dropped_mass != null) known.push(["masked away", percent(piece.dropped_mass)]);
  return known;
}

const rivals = ({ piece }, run) =>
  (piece?.top_logprobs ?? []).map(([id, logprob]) => [quoted(run.spell(id)), gauge(Math.exp(logprob))]);

function inspect(node) {
  current?.classList.remove("inspected");
  current = drawn.has(node) ? node : null;
  const box = $("inspector");
  box.hidden = !current;
  if (!current) return;
  node.classList.add("inspected");
  const { token, run } = drawn.get(node);
  box.replaceChildren(
    element("strong", {}, [quoted(token)]),
    element("dl", { className: "facts" }, rows(facts(token))),
    element("dl", { className: "rivals" }, rows(rivals(token, run))),
  );
  const { left, top, bottom } = node.getBoundingClientRect();
  const fitsBelow = bottom + GAP_PX + box.offsetHeight < innerHeight;
  box.style.left = `${Math.max(GAP_PX, Math.min(left, innerWidth - box.offsetWidth - GAP_PX))}px`;
  box.style.top = `${fitsBelow ? bottom + GAP_PX : Math.max(0, top - GAP_PX - box.offsetHeight)}px`;
}

function onKey(event) {
  if (event.key === "Escape") return inspect(null);
  const tokens = [...$("tree").querySelectorAll(".token")];
  const at = tokens.indexOf(current);
  const first = tokens.findIndex((node) => !node.classList.contains("prompt"));
  const moves = { ArrowRight: at < 0 ? first : at + 1, ArrowLeft: at - 1, Home: 0, End: tokens.length - 1 };
  const next = tokens[moves[event.key]];
  if (!next) return;
  event.preventDefault();
  next.scrollIntoView({ block: "nearest" });
  inspect(next);
}

// Not `mouseover`, which also comes when tokens are drawn anew under a pointer that is at rest.
$("tree").addEventListener("mousemove", ({ target }) => target === current || inspect(target));
$("tree").addEventListener("keydown", onKey);
for (const type of ["mouseleave", "blur"]) $("tree").addEventListener(type, () => inspect(null));
