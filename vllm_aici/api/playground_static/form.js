// The form. It shows inputs, and reads them back.

import { $, button, element } from "./dom.js";
import { Entry } from "./entry.js";
import { complete, languageOf } from "./inputs.js";

const TEXTS = { prompt: "prompt", temperature: "temperature", maxTokens: "max-tokens", seed: "seed", tools: "tools", model: "preset" };
const SWITCHES = { chat: "as-chat", compare: "compare", probabilities: "probabilities" };
const ROLES = ["system", "user", "assistant", "tool"];

export class Form {
  #entries = [];
  #onEdit;

  constructor(onEdit) {
    this.#onEdit = onEdit;
    $("inputs").addEventListener("input", ({ target }) => {
      // The menu is no input of the run, and an editor reports its own changes.
      if (target === $("example") || target === $("title") || target.closest(".program")) return;
      if (target.name === "mode") this.#showMode();
      onEdit();
    });
    $("add-controller").addEventListener("click", () => {
      this.#change(({ stack }) => stack.push({}));
      this.#entries.at(-1).focus();
    });
    $("add-message").addEventListener("click", () => {
      this.#addMessage({ role: this.#messages().at(-1)?.role === "user" ? "assistant" : "user", content: "" });
      $("messages").lastChild.querySelector("textarea").focus();
      onEdit();
    });
  }

  get inputs() {
    const inputs = { stack: this.#entries.map((entry) => entry.value), messages: this.#messages() };
    for (const [name, id] of Object.entries(TEXTS)) inputs[name] = $(id).value;
    for (const [name, id] of Object.entries(SWITCHES)) inputs[name] = $(id).checked;
    return complete(inputs);
  }

  set inputs(inputs) {
    for (const [name, id] of Object.entries(TEXTS)) $(id).value = inputs[name];
    for (const [name, id] of Object.entries(SWITCHES)) $(id).checked = inputs[name];
    this.#choose(inputs.model);
    $("as-prompt").checked = !inputs.chat;
    for (const entry of this.#entries) entry.editor.destroy();
    this.#entries = inputs.stack.map(
      (entry, index) => new Entry(entry, this.#buttons(index, inputs.stack.length), this.#onEdit),
    );
    $("stack").replaceChildren(...this.#entries.map((entry) => entry.node));
    $("messages").replaceChildren();
    for (const message of inputs.messages) this.#addMessage(message);
    this.#showMode();
  }

  describe() {
    for (const entry of this.#entries) entry.describe();
  }

  /** Marks the line at which the entry at `place` failed, if its program is still the one that ran. */
  mark(error, ran, place = ran.stack.length === 1 ? 0 : null) {
    this.#entries.forEach(({ editor }, index) => {
      editor.unmark();
      const { name, program } = ran.stack[index] ?? {};
      if (index === place && languageOf(name) && editor.text === program) editor.mark(error);
    });
  }

  /** The names that the server has: its model first, and then its adapters and presets. */
  set models(names) {
    const chosen = $("preset").value;
    $("preset").replaceChildren(...names.map((name, index) => new Option(name, index ? name : "")));
    this.#choose(chosen);
  }

  /** A draft or a link may name a preset that this server lacks. The server then says so. */
  #choose(name) {
    if (![...$("preset").options].some((option) => option.value === name)) $("preset").append(new Option(name, name));
    $("preset").value = name;
    $("serving").hidden = $("preset").options.length < 2;
  }

  #buttons(index, count) {
    const moveOut = () => {
      this.#change(({ stack }) => stack.splice(index - 1, 0, ...stack.splice(index, 1)));
      this.#entries[index - 1].focus();
    };
    const remove = () => {
      const { program, arg } = this.#entries[index].value;
      if ((program || arg) && !confirm("Remove this controller, with what you entered for it?")) return;
      this.#change(({ stack }) => stack.splice(index, 1));
      $("add-controller").focus();
    };
    return [
      ...(index ? [button("↑", "Move outward", moveOut)] : []),
      ...(count > 1 ? [button("✕", "Remove this controller", remove)] : []),
    ];
  }

  #change(edit) {
    const { inputs } = this;
    edit(inputs);
    this.inputs = complete(inputs);
    this.#onEdit();
  }

  #showMode() {
    const chat = $("as-chat").checked;
    $("prompt").hidden = chat;
    $("chat").hidden = !chat;
    if (chat && !$("messages").firstChild) this.#addMessage({ role: "user", content: $("prompt").value });
  }

  #messages() {
    return [...$("messages").children].map((row) => ({
      role: row.querySelector("select").value,
      content: row.querySelector("textarea").value,
      calls: row.querySelector(".calls").hidden ? "" : row.querySelector(".calls").value,
    }));
  }

  #addMessage({ role, content, calls = "" }) {
    const roles = [...new Set([...ROLES, role])].map((name) => new Option(name, name, false, name === role));
    const placeholder = 'Its calls, if any: [{"name": "…", "arguments": {}}]';
    const called = element("textarea", { className: "calls", ariaLabel: "Calls", rows: 1, value: calls, placeholder });
    const fit = (role) => (called.hidden = role !== "assistant");
    fit(role);
    const row = element("div", { className: "row message" }, [
      element("select", { ariaLabel: "Role", oninput: ({ target }) => fit(target.value) }, roles),
      element("div", { className: "grow" }, [element("textarea", { ariaLabel: "Message", rows: 1, value: content }), called]),
      button("✕", "Remove this message", () => {
        row.remove();
        $("add-message").focus();
        this.#onEdit();
      }),
    ]);
    $("messages").append(row);
  }
}
