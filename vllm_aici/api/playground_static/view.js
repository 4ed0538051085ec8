// Draws a run. What the server sends only ever becomes a text node, never markup.

import { hexToText, spans } from "./run.js";

const STEERED = 0.5; // a token is underlined when its mask dropped at least this much
const TOP_DROPPED = 5;

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function draw(run) {
  const forks = [...run.forks.values()];
  $("tree").replaceChildren(...forks.filter((fork) => fork.isRoot).map((fork) => branch(fork, 0)));
  const prompt = element("span", { className: "prompt", title: "prompt" }, [run.prompt]);
  $("tree").querySelector(".name")?.after(prompt);
  list("usage", Object.entries(run.usage).map(([name, count]) => [name.replace("_", " "), count]));
  list("variables", [...run.variables].map(([name, hex]) => [name, hexToText(hex)]));
  list("logs", forks.filter((fork) => fork.logs).map((fork) => [`fork ${fork.index}`, fork.logs]));
  list("dropped", mostDropped(forks));
  $("result").textContent = run.result === null ? "" : JSON.stringify(run.result, null, 2);
}

/** A fork's pieces from `start` to where it next forks; below them, each way on from there. */
function branch(fork, start, children = fork.children) {
  const end = Math.min(fork.pieces.length, ...children.map((child) => child.at));
  const line = element("div", { className: "tokens" }, spans(fork.pieces.slice(start, end)).map(token));
  const node = element("div", { className: "branch" }, [line]);
  node.dataset.fork = fork.index;
  line.prepend(badge(`fork ${fork.index}`, "name"));
  if (children.length) {
    const ways = [
      branch(fork, end, children.filter((child) => child.at > end)),
      ...children.filter((child) => child.at === end).map((child) => branch(child.fork, 0)),
    ];
    node.append(element("ul", {}, ways.map((way) => element("li", {}, [way]))));
  } else {
    if (fork.finishReason) line.append(badge(fork.finishReason, "finish"));
    if (fork.error) node.append(element("pre", { className: "failure" }, [fork.error]));
  }
  return node;
}

function token({ kind, text, tokens, removed, droppedMass }) {
  if (kind === "rewind") return element("del", { className: "badge" }, [`↑ ${tokens} earlier tokens`]);
  const title = droppedMass == null ? kind : `${kind}; ${percent(droppedMass)} of the mass dropped`;
  if (removed) return element("del", { title: `backtracked; was ${title}` }, [text]);
  return element("span", { className: droppedMass >= STEERED ? `${kind} steered` : kind, title }, [text]);
}

function mostDropped(forks) {
  return forks
    .flatMap((fork) => fork.pieces.filter((piece) => piece.dropped_mass != null))
    .sort((a, b) => b.dropped_mass - a.dropped_mass)
    .slice(0, TOP_DROPPED)
    .map(({ text, dropped_mass: mass }) => [
      JSON.stringify(text),
      element("span", {}, [element("meter", { value: mass, optimum: 0, low: STEERED }), percent(mass)]),
    ]);
}

function list(id, entries) {
  const rows = entries.flatMap(([name, value]) => [element("dt", {}, [name]), element("dd", {}, [value])]);
  $(id).replaceChildren(...rows);
}

const badge = (text, kind) => element("span", { className: `badge ${kind}` }, [text]);
const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
