// The program editor: Ace, which the server takes from an installed package.

// Ace empties elements through innerHTML. Nothing else may become markup.
window.trustedTypes?.createPolicy("default", { createHTML: (text) => (text === "" ? text : null) });

// How a traceback names a line of an inline program. Python lists the innermost last, JavaScript first.
const FRAMES = {
  python: (error) => [...error.matchAll(/File "[^"\n]*controller\.py", line (\d+)/g)].reverse(),
  javascript: (error) => [...error.matchAll(/controller\.js:(\d+)/g)],
  json: (error) => [...error.matchAll(/\bline (\d+)/g)],
};

// By a program's text, the edits that led to it. So undo outlives a change of draft or of stack.
const histories = new Map();

export class Editor {
  #ace;
  #language;
  #markedRow = null;

  constructor(node, text, onEdit) {
    this.#ace = ace.edit(node, {
      value: text,
      useWorker: false,
      newLineMode: "unix",
      showPrintMargin: false,
      showFoldWidgets: false,
      enableMobileMenu: false,
      wrap: true,
      fontSize: 13,
      // Tab indents, so Escape is the way out, and Enter the way in.
      enableKeyboardAccessibility: true,
      textInputAriaLabel: "Program",
    });
    if (histories.has(text)) this.#ace.session.setUndoManager(histories.get(text));
    histories.delete(text);
    this.#ace.on("change", () => {
      this.unmark();
      onEdit();
    });
  }

  get text() {
    return this.#ace.getValue();
  }

  set language(language) {
    this.#language = language;
    this.#ace.setOptions({ mode: `ace/mode/${language}`, tabSize: language === "python" ? 4 : 2 });
    this.#ace.resize();
  }

  /** Marks the innermost line of this program that `error` names. */
  mark(error) {
    const { session } = this.#ace;
    const row = FRAMES[this.#language](error)
      .map((frame) => frame[1] - 1)
      .find((row) => row < session.getLength());
    if (row === undefined) return;
    this.unmark();
    this.#markedRow = session.highlightLines(row, row, "failing-line");
    session.setAnnotations([{ row, column: 0, type: "error", text: error }]);
    this.#ace.scrollToLine(row, true, false);
  }

  unmark() {
    if (!this.#markedRow) return;
    this.#ace.session.removeMarker(this.#markedRow.id);
    this.#ace.session.clearAnnotations();
    this.#markedRow = null;
  }

  destroy() {
    const history = this.#ace.session.getUndoManager();
    if (history.canUndo()) histories.set(this.text, history);
    this.#ace.destroy();
  }
}
