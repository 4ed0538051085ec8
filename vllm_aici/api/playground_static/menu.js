// The menu of examples and drafts, and which of them the form shows.
//
// An example never changes: the first edit of one makes a draft, and every edit is saved at once.

import { get } from "./api.js";
import { $, element, say } from "./dom.js";
import { allSaved, drafts, isDraft, recall, remember, remove, save } from "./drafts.js";
import { EXAMPLES, fromSample } from "./examples.js";
import { complete, fromFragment } from "./inputs.js";

const SHOWN = "aici:shown";
const TIME = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "numeric" });

export class Menu {
  #form;
  #onSwitch;
  #examples = [];
  #shown;

  /** `onSwitch` is called whenever the form shows another example or draft. */
  async open(form, onSwitch) {
    this.#form = form;
    this.#onSwitch = onSwitch;
    const samples = Object.entries(await get("aici/library.json"));
    this.#addExamples("Programs", EXAMPLES);
    this.#addExamples("Library", samples.map(([name, sample]) => fromSample(name, sample)));
    // A reload comes back to this tab's own place, and a new tab to the latest of any.
    this.#show(this.#find(recall("sessionStorage", SHOWN) ?? recall("localStorage", SHOWN)));
    this.#openLink();
    $("example").addEventListener("change", () => this.#show(this.#find($("example").value)));
    $("title").addEventListener("input", () => this.saveEdit($("title").value));
    $("delete").addEventListener("click", () => this.#delete());
    addEventListener("hashchange", () => this.#openLink());
    addEventListener("storage", () => this.#listDrafts());
    addEventListener("beforeunload", (event) => allSaved() || event.preventDefault());
  }

  saveEdit(title = this.#shown.title) {
    const before = this.#shown;
    this.#shown = save({ ...before, title }, this.#form.inputs);
    if (this.#shown.id !== before.id || title !== before.title) this.#select();
    say($("notice"), allSaved() ? "" : "This browser refuses to store your draft. Copy its link to keep it.");
  }

  #addExamples(label, examples) {
    const items = examples.map(({ title, ...inputs }) => ({ id: `example:${title}`, title, inputs: complete(inputs) }));
    this.#examples.push(...items);
    $("example").append(element("optgroup", { label }, items.map(({ id, title }) => new Option(title, id))));
  }

  #find(id) {
    return [...this.#examples, ...drafts()].find((item) => item.id === id) ?? this.#examples[0];
  }

  #show(item) {
    this.#shown = item;
    this.#form.inputs = item.inputs;
    this.#select();
    say($("notice"), "");
    this.#onSwitch();
  }

  #select() {
    for (const area of ["sessionStorage", "localStorage"]) remember(area, SHOWN, this.#shown.id);
    $("delete").hidden = $("naming").hidden = !isDraft(this.#shown);
    $("title").value = this.#shown.title;
    this.#listDrafts();
  }

  #listDrafts() {
    const options = drafts().map(({ id, title, savedAt }) => new Option(`${title} (${TIME.format(savedAt)})`, id));
    $("drafts").replaceChildren(...options);
    $("drafts").hidden = !options.length;
    $("example").value = this.#shown.id;
  }

  #delete() {
    if (!confirm("Delete this draft?")) return;
    remove(this.#shown);
    this.#show(drafts()[0] ?? this.#examples[0]);
    $("example").focus();
  }

  /** A link only fills in the form. It leaves the address bar, or a reload would hide later edits. */
  #openLink() {
    try {
      const inputs = fromFragment(location.hash);
      if (!inputs) return;
      const same = drafts().find((draft) => JSON.stringify(draft.inputs) === JSON.stringify(inputs));
      this.#show(same ?? save({ id: "link", title: "From a link" }, inputs));
      say($("notice"), "These inputs came from a link. Nothing has run: read them, then press Run.");
    } catch (error) {
      say($("notice"), `The link is damaged, or was cut short: ${error.message}`);
    }
    history.replaceState(null, "", location.pathname + location.search);
  }
}
