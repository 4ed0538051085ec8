// Connects the form to the server.

import { call, events } from "./api.js";
import { EXAMPLES } from "./examples.js";
import { Run } from "./run.js";
import { $, draw, element } from "./view.js";

// For these the program travels with the request; any other name is a stored controller.
const RUNTIME = /^(gh:microsoft\/aici\/)?(pyctrl|jsctrl|declctrl|pyvm|jsvm)(-latest)?$/;

const examples = [];
let running = null; // the AbortController of the run in progress

const key = () => $("key").value.trim();
const controller = () => $("controller").value.trim();

function showError(error) {
  $("error").hidden = !error;
  $("error").textContent = error?.message ?? "";
}

function addExamples(label, added) {
  const options = added.map((example) => new Option(example.title, examples.push(example) - 1));
  $("example").append(element("optgroup", { label }, options));
}

function pickExample() {
  const example = examples[$("example").value];
  for (const id of ["controller", "program", "prompt", "argument"]) $(id).value = example[id] ?? "";
  $("max-tokens").value = example.max_tokens ?? "";
  showProgramField();
}

function showProgramField() {
  $("program-field").hidden = !RUNTIME.test(controller());
}

function requestBody() {
  const argument = $("argument").value;
  return {
    controller: controller(),
    ...(RUNTIME.test(controller())
      ? { controller_arg: $("program").value, controller_input: argument }
      : { controller_arg: argument }),
    prompt: $("prompt").value,
    temperature: $("temperature").valueAsNumber,
    ...($("max-tokens").value && { max_tokens: $("max-tokens").valueAsNumber }),
  };
}

function setRunning(abort, status) {
  running = abort;
  $("run").disabled = Boolean(abort);
  $("stop").disabled = !abort;
  $("status").textContent = status;
}

async function start() {
  const run = new Run($("prompt").value);
  let frame = 0;
  let status = "done";
  setRunning(new AbortController(), "running");
  showError(null);
  draw(run);
  try {
    const response = await call("v1/run", { key: key(), body: requestBody(), signal: running.signal });
    for await (const event of events(response)) {
      if (event.object === "ask") showAsk(event);
      if (event.object !== "run") continue;
      run.apply(event);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => draw(run));
    }
    if ([...run.forks.values()].some((fork) => fork.error)) status = "failed";
  } catch (error) {
    status = running.signal.aborted ? "stopped" : "failed";
    if (status === "failed") showError(error);
  }
  cancelAnimationFrame(frame);
  draw(run);
  $("asks").replaceChildren();
  setRunning(null, status);
}

function showAsk({ run_id: runId, ask_id: askId, fork, value }) {
  const input = element("input", { className: "grow", placeholder: "JSON, or else plain text", ariaLabel: "Answer" });
  const form = element("form", { className: "panel" }, [
    element("h2", {}, [`Fork ${fork} asks`]),
    element("pre", {}, [typeof value === "string" ? value : JSON.stringify(value, null, 2)]),
    element("div", { className: "row" }, [input, element("button", { className: "primary" }, ["Answer"])]),
  ]);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const body = { ask_id: askId, value: jsonOrText(input.value) };
    call(`v1/run/${encodeURIComponent(runId)}/answers`, { key: key(), body }).then(() => form.remove(), showError);
  });
  $("asks").append(form);
  input.focus();
}

function jsonOrText(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

async function showModel() {
  const asked = key();
  const text = await call("v1/models", { key: asked })
    .then(async (response) => (await response.json()).data[0].id)
    .catch((error) => error.message);
  if (asked === key()) $("model").textContent = text;
}

async function loadLibrary() {
  const samples = await (await call("aici/library.json")).json();
  const library = Object.entries(samples).map(([name, sample]) => ({
    ...sample,
    title: name,
    controller: name,
    argument: JSON.stringify(sample.argument, null, 2),
  }));
  addExamples("Library", library);
}

$("editor").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) start();
});
$("editor").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  $("editor").requestSubmit();
});
// Closing the stream is how a client cancels a run.
$("stop").addEventListener("click", () => running?.abort());
$("example").addEventListener("change", pickExample);
$("controller").addEventListener("input", showProgramField);
$("key").addEventListener("change", showModel);

addExamples("Programs", EXAMPLES);
pickExample();
showModel();
loadLibrary().catch(showError);
