// The form. It shows inputs, and reads them back.

import { $, button, element } from "./dom.js";
import { Entry } from "./entry.js";
import { complete, languageOf } from "./inputs.js";

const TEXTS = { prompt: "prompt", temperature: "temperature", maxTokens: "max-tokens", seed: "seed" };
const SWITCHES = { chat: "as-chat", compare: "compare", probabilities: "probabilities" };
const ROLES = ["system", "user", "assistant"];

export class Form {
  #entries = [];
  #onEdit;

  constructor(onEdit) {
    this.#onEdit = onEdit;
    $("inputs").addEventListener("input", ({ target }) => {
      // The menu is no input of the run, and an editor reports its own changes.
      if (target === $("example") || target.closest(".program")) return;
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

  /** Marks the failing line in each program that is still the one that ran. */
  mark(error, ran) {
    const languages = ran.stack.map((entry) => languageOf(entry.name));
    this.#entries.forEach(({ editor }, index) => {
      editor.unmark();
      if (!languages[index] || editor.text !== ran.stack[index].program) return;
      editor.mark(error, languages.filter((language) => language === languages[index]).length > 1);
    });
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
    }));
  }

  #addMessage({ role, content }) {
    const roles = [...new Set([...ROLES, role])].map((name) => new Option(name, name, false, name === role));
    const row = element("div", { className: "row message" }, [
      element("select", { ariaLabel: "Role" }, roles),
      element("textarea", { className: "grow", ariaLabel: "Message", rows: 1, value: content }),
      button("✕", "Remove this message", () => {
        row.remove();
        $("add-message").focus();
        this.#onEdit();
      }),
    ]);
    $("messages").append(row);
  }
}
