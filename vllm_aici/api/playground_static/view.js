// Draws a run.

import { $, element, rows } from "./dom.js";
import { gauge, inspectable, quoted } from "./inspector.js";
import { decode, fromHex, newDecoder } from "./run.js";

const STEERED = 0.5; // a token is underlined when its mask dropped at least this much
const NOTICEABLE = 0.001;
const TOP_DROPPED = 5;
const INDENTED_LEVELS = 9; // deeper branches name the fork that they come from instead
const ENDS = { "aici-stop": "done", abort: "cancelled", length: "cut short", fail: "failed" };
const USAGE = { steps: "passes", drafted: "guessed ahead", accepted: "passes saved" };

export function draw(run) {
  const forks = [...run.forks.values()].sort((a, b) => a.index - b.index);
  $("tree").replaceChildren(drawBranch(run, run.root, 0, []));
  $("reply").textContent = run.reply;
  const counts = Object.entries(run.usage).filter(([, count]) => count);
  list("usage", counts.map(([name, count]) => [USAGE[name] ?? name.replace("_", " "), count]));
  list("repairs", run.repairs.map(({ tokens, reason }) => [JSON.stringify(textOf(tokens)), reason]));
  $("repairing").hidden = !run.repairs.length;
  list("variables", [...run.variables].map(([name, hex]) => [name, decode(fromHex(hex))]));
  list("logs", [
    ...run.warnings.map((warning) => ["warning", warning]),
    ...forks.filter((fork) => fork.logs).map((fork) => [`fork ${fork.index}`, fork.logs]),
  ]);
  list("dropped", mostDropped(run.root));
  const result = run.results.length > 1 ? run.results : run.result;
  $("result").textContent = result === null ? "" : JSON.stringify(result, null, 2);
}

/** `before` is the end of what stands above, where a character may have begun. */
function drawBranch(run, branch, depth, before) {
  const { fork, below } = branch;
  const line = element("div", { className: "tokens" }, drawTokens(run, branch.tokens, before));
  const node = element("div", { className: "branch" }, [line]);
  node.dataset.fork = fork.index;
  const origin = depth > INDENTED_LEVELS ? `, from fork ${branch.above.fork.index}` : "";
  if (depth) line.prepend(badge(`fork ${fork.index}${origin}`, "name"));
  if (below.length) {
    const end = [...before, ...branch.tokens.filter((token) => !token.removed)].slice(-3);
    const ways = below.map((way) => element("li", {}, [drawBranch(run, way, depth + 1, end)]));
    node.append(element("ul", { className: depth < INDENTED_LEVELS ? "" : "flat" }, ways));
  } else if (fork.finishReason) {
    line.append(badge(ENDS[fork.finishReason] ?? fork.finishReason, fork.error ? "finish bad" : "finish"));
    node.classList.toggle("cancelled", fork.finishReason === "abort");
  }
  return node;
}

/** A character that spans tokens is shown in the last of them. */
function drawTokens(run, tokens, before) {
  const [live, removed] = [newDecoder(), newDecoder()];
  if (!tokens[0]?.inherited) for (const token of before) live.decode(token.bytes, { stream: true });
  return tokens.map((token) => {
    const text = token.special ?? (token.removed ? removed : live).decode(token.bytes, { stream: true });
    const node = element(token.removed ? "del" : "span", { className: "token" }, [text]);
    node.classList.toggle(token.kind, !token.removed);
    node.classList.toggle("inherited", Boolean(token.inherited));
    node.classList.toggle("special", token.special !== undefined);
    node.classList.toggle("newline", text.startsWith("\n"));
    node.classList.toggle("steered", !token.removed && token.piece?.dropped_mass >= STEERED);
    node.classList.toggle("drafted", !token.removed && Boolean(token.piece?.drafted));
    if (token.piece?.logprob != null) node.style.setProperty("--probability", `${100 * Math.exp(token.piece.logprob)}%`);
    return inspectable(node, token, run);
  });
}

const textOf = (tokens) => decode(Uint8Array.from(tokens.flatMap((token) => [...token.bytes])));
const allTokens = (branch) => [...branch.tokens, ...branch.below.flatMap(allTokens)];

function mostDropped(root) {
  return allTokens(root)
    .filter((token) => !token.inherited && token.piece?.dropped_mass >= NOTICEABLE)
    .sort((a, b) => b.piece.dropped_mass - a.piece.dropped_mass)
    .slice(0, TOP_DROPPED)
    .map((token) => [quoted(token), gauge(token.piece.dropped_mass)]);
}

const list = (id, entries) => $(id).replaceChildren(...rows(entries));
const badge = (text, kind) => element("span", { className: `badge ${kind}` }, [text]);
