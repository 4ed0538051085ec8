// Connects the form to the server.

import { call, events, get, useKey } from "./api.js";
import { closeAsks, showAsk } from "./asks.js";
import { $, say } from "./dom.js";
import { Form } from "./form.js";
import { isPlain, request, withoutController } from "./inputs.js";
import { Menu } from "./menu.js";
import { Run } from "./run.js";
import { FORMATS } from "./snippets.js";
import { draw } from "./view.js";

const RIVALS = 5;

const menu = new Menu();
const form = new Form(() => {
  menu.saveEdit();
  outdate();
});
let running = null; // the AbortController of the run in progress
let model = "";

/** The form no longer holds the inputs of the run that is shown, so that run's error goes. */
function outdate() {
  if (running || $("status").textContent === "ready") return;
  say($("error"), "");
  setStatus($("status"), "inputs changed");
}

async function open(inputs, signal) {
  const body = { ...request(inputs), spell_tokens: true };
  if (!inputs.probabilities) return call("v1/run", { body, signal });
  return call("v1/run", { body: { ...body, logprobs: RIVALS }, signal }).catch((error) => {
    if (error.status !== 400 || !/logprobs.*preset|preset.*logprobs/.test(error.message)) throw error;
    say($("notice"), "Under a preset, the server shows neither probabilities nor what was taken back.");
    return call("v1/run", { body, signal });
  });
}

/**
 * Runs `inputs`, and calls `show` with the run as it goes. Returns a status, an error's text, and
 * the place in the stack of the controller that failed.
 */
async function follow(inputs, signal, show) {
  const run = new Run();
  let frame = 0;
  show(run);
  try {
    for await (const event of events(await open(inputs, signal))) {
      if (event.object === "ask") showAsk(event);
      run.apply(event);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => show(run));
    }
  } catch (error) {
    return signal.aborted ? ["stopped", ""] : ["failed", error.message];
  } finally {
    cancelAnimationFrame(frame);
    show(run);
  }
  if (run.failed.length) return ["failed", failures(run), run.failed[0].failedEntry ?? undefined];
  return [!run.chosen ? "cancelled" : run.chosen.finishReason === "length" ? "cut short" : "done", ""];
}

function failures({ forks, failed }) {
  const byError = Map.groupBy(failed, (fork) => fork.error);
  const heading = (some) => (forks.size > 1 ? `Fork ${some.map((fork) => fork.index).join(", ")}:\n` : "");
  return [...byError].map(([error, some]) => heading(some) + error).join("\n\n");
}

function setStatus(node, status) {
  node.textContent = node.dataset.status = status;
}

async function runControlled(inputs, signal) {
  setStatus($("status"), "running");
  say($("error"), "");
  say($("notice"), "");
  form.mark("", inputs);
  const [status, error, place] = await follow(inputs, signal, (run) => {
    draw(run);
    closeAsks((index) => run.forks.get(index)?.finishReason);
  });
  closeAsks(() => true);
  setStatus($("status"), status);
  say($("error"), error);
  form.mark(error, inputs, place);
  if (error) $("error").scrollIntoView({ block: "nearest" });
  $("error").scrollTop = $("error").scrollHeight; // a traceback ends with its cause
}

async function runPlain(inputs, signal) {
  setStatus($("plain-status"), "running");
  const [status, error] = await follow(withoutController(inputs), signal, (run) => ($("plain").textContent = run.reply));
  setStatus($("plain-status"), status);
  if (error) $("plain").textContent = error;
}

async function start() {
  const { inputs } = form;
  const compare = inputs.compare && (!isPlain(inputs) || Boolean(inputs.model));
  setRunning(new AbortController());
  $("comparison").hidden = !compare;
  const runs = [runControlled(inputs, running.signal), compare && runPlain(inputs, running.signal)];
  // The output scrolls by itself beside the form, and with the page below it.
  $("output").scrollTop = 0;
  $("output").scrollIntoView({ block: "start" });
  await Promise.all(runs).finally(() => setRunning(null));
}

function setRunning(abort) {
  const [off, on] = abort ? [$("run"), $("stop")] : [$("stop"), $("run")];
  running = abort;
  on.disabled = false;
  if (document.activeElement === off) on.focus({ preventScroll: true });
  off.disabled = true;
}

/** Asks the server what it serves. Until the key is right, that only says so. */
async function connect() {
  const key = $("key").value;
  useKey(key);
  try {
    const [models, { tags }] = await Promise.all([get("v1/models"), get("v1/controllers/tags")]);
    const names = tags.map(({ tag }) => tag).filter((tag) => !tag.endsWith("-latest"));
    $("controllers").replaceChildren(...[...names, "none"].map((name) => new Option(name)));
    $("model").textContent = model = models.data[0].id;
    form.models = models.data.map(({ id }) => id);
  } catch (error) {
    if (key === $("key").value) $("model").textContent = error.message;
  }
}

function showSnippet() {
  const page = location.origin + location.pathname;
  try {
    $("snippet").value = FORMATS[$("format").value](form.inputs, { page, base: new URL("v1/", page).href, model });
    $("copied").textContent = "The API key is not included.";
  } catch (error) {
    $("snippet").value = "";
    $("copied").textContent = error.message;
  }
}

async function copySnippet() {
  $("snippet").select();
  try {
    await navigator.clipboard.writeText($("snippet").value);
    $("copied").textContent = "Copied.";
  } catch {
    // Only HTTPS and localhost have the clipboard's API.
    $("copied").textContent = document.execCommand("copy") ? "Copied." : "Selected: press Ctrl+C.";
  }
}

$("inputs").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) start();
});
// In the capturing phase, ahead of the editor's own keys.
addEventListener(
  "keydown",
  (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    event.stopPropagation();
    $("inputs").requestSubmit();
  },
  true,
);
// Closing the stream is how a client cancels a run.
$("stop").addEventListener("click", () => running?.abort());
$("key").addEventListener("input", () => useKey($("key").value));
$("key").addEventListener("change", () => {
  connect();
  form.describe();
});
$("format").append(...Object.keys(FORMATS).map((name) => new Option(name)));
$("format").addEventListener("change", showSnippet);
$("copy").addEventListener("click", copySnippet);
$("share").addEventListener("click", () => {
  showSnippet();
  $("sharing").showModal();
});

connect();
menu.open(form, outdate).catch((error) => say($("error"), error.message));
