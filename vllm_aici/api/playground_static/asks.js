// A form for each `ask` that waits for an answer.

import { call, parse } from "./api.js";
import { $, element, say } from "./dom.js";

const TYPING_MS = 2000;
let typedAt = -Infinity;

addEventListener("input", () => (typedAt = performance.now()), true);
// Whoever starts a run has finished typing.
$("inputs").addEventListener("submit", () => (typedAt = -Infinity));

function isTyping() {
  const field = document.activeElement;
  return field.matches("#asks input") || (field.matches("input, textarea") && performance.now() - typedAt < TYPING_MS);
}

export function showAsk({ run_id: runId, ask_id: askId, fork, value }) {
  const input = element("input", { className: "grow", placeholder: "JSON, or else plain text", ariaLabel: "Answer" });
  const fault = element("p", { className: "hint", role: "alert", hidden: true });
  const form = element("form", { className: "panel" }, [
    element("h2", {}, [`Fork ${fork} asks`]),
    element("pre", {}, [typeof value === "string" ? value : JSON.stringify(value, null, 2)]),
    element("div", { className: "row" }, [input, element("button", { className: "primary" }, ["Answer"])]),
    fault,
  ]);
  form.dataset.fork = fork;
  // The next question takes this one's place, and so gets the second click or a held key's repeats.
  form.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  form.addEventListener("keydown", (event) => event.key === "Enter" && event.repeat && event.preventDefault());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (input.readOnly) return; // the answer is on its way
    input.readOnly = true;
    try {
      const body = { ask_id: askId, value: jsonOrText(input.value) };
      await call(`v1/run/${encodeURIComponent(runId)}/answers`, { body });
      close(form);
    } catch (error) {
      input.readOnly = false;
      say(fault, error.status === 404 ? "Too late: the controller no longer waits for this answer." : error.message);
    }
  });
  $("asks").append(form);
  // A question never takes the focus from someone who is typing.
  if (!isTyping()) input.focus();
  else if (form === $("asks").firstChild) form.scrollIntoView({ block: "nearest" });
}

/** Removes the questions of the forks for which `hasEnded` holds. */
export function closeAsks(hasEnded) {
  for (const form of [...$("asks").children]) if (hasEnded(Number(form.dataset.fork))) close(form);
}

function close(form) {
  const hadFocus = form.contains(document.activeElement);
  form.remove();
  if (hadFocus) $("asks").querySelector("input")?.focus();
}

function jsonOrText(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}
