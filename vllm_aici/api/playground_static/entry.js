// One controller in the form: its name, its program if it has one, its argument and its help.

import { get } from "./api.js";
import { element } from "./dom.js";
import { Editor } from "./editor.js";
import { languageOf } from "./inputs.js";

export class Entry {
  #name = element("input", { className: "name", required: true, spellcheck: false, autocapitalize: "off" });
  #code = element("div", { className: "program" });
  #arg = element("textarea", { className: "argument", spellcheck: false });
  #argField = element("label", {}, ["Argument", this.#arg]);
  #help = element("div", { className: "help" });

  constructor({ name, program, arg }, buttons, onEdit) {
    const nameField = element("label", { className: "inline grow" }, ["Controller", this.#name]);
    this.node = element("section", { className: "entry" }, [
      element("div", { className: "row middle" }, [nameField, ...buttons]),
      this.#code,
      this.#argField,
      this.#help,
    ]);
    this.editor = new Editor(this.#code, program, onEdit);
    this.#name.setAttribute("list", "controllers");
    this.#name.value = name;
    this.#arg.value = arg;
    this.node.addEventListener("input", (event) => [this.#name, this.#arg].includes(event.target) && this.#fit());
    this.#name.addEventListener("change", () => this.describe());
    this.#fit();
    this.describe();
  }

  get value() {
    return { name: this.#name.value, program: this.editor.text, arg: this.#arg.value };
  }

  focus() {
    this.#name.focus();
  }

  /** Shows only the fields that this controller reads. */
  #fit() {
    const language = languageOf(this.#name.value);
    this.node.classList.toggle("inline-program", Boolean(language));
    this.#code.hidden = !language;
    if (language) this.editor.language = language;
    this.#argField.hidden = this.#name.value.trim() === "none";
    this.#arg.rows = Math.min(this.#arg.value.split("\n").length, 12);
  }

  async describe() {
    const name = this.#name.value.trim();
    this.#help.replaceChildren();
    if (!name || languageOf(name)) return;
    const shown = await get(`v1/controllers/describe/${encodeURIComponent(name)}`).then(help, (error) => [
      element("p", { className: "hint" }, [error.message]),
    ]);
    if (name === this.#name.value.trim()) this.#help.replaceChildren(...shown);
  }
}

function help(description) {
  const [summary, ...more] = description.help.split("\n\n");
  const text = more.length
    ? element("details", {}, [element("summary", {}, code(summary)), ...more.map(paragraph)])
    : element("p", {}, code(summary));
  return [text, element("dl", { className: "fields" }, description.fields.flatMap(field))];
}

const paragraph = (text) => (text.startsWith("    ") ? element("pre", {}, [text]) : element("p", {}, code(text)));

function field({ name, type, required, default: fallback, help }) {
  const terms = `${type}; ${required ? "required" : fallback === null ? "optional" : `default ${fallback}`}`;
  return [
    element("dt", {}, [name]),
    element("dd", {}, [element("div", {}, code(help)), element("div", { className: "hint" }, [terms])]),
  ];
}

/** Sets what stands between backquotes as code. */
const code = (text) => text.split("`").map((part, i) => (i % 2 ? element("code", {}, [part]) : part));
