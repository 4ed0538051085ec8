// The state of one run, built from its events. No DOM here.
//
// The forks make a tree of branches. A branch holds the tokens that one fork added between two
// forking points, so every token is in one branch, and shared by the forks below it.

const newBranch = (fork, above) => ({ fork, above, tokens: [], below: [] });

export class Run {
  forks = new Map();
  variables = new Map(); // name to hex: an append may end inside a character
  usage = {};
  result = null;
  results = [];
  warnings = [];
  repairs = []; // the tokens that a check took back, and its reason
  #hex = {};
  #special = {};

  constructor() {
    const first = this.#addFork(0, [], []);
    this.root = first.branch = newBranch(first, null);
  }

  /** The fork whose text is the reply: the first that was not cancelled. */
  get chosen() {
    const candidates = [...this.forks.values()].filter((fork) => fork.finishReason !== "abort");
    return candidates.sort((a, b) => a.index - b.index)[0];
  }

  get reply() {
    return decode(Uint8Array.from(this.chosen?.text ?? []));
  }

  get failed() {
    return [...this.forks.values()].filter((fork) => fork.error);
  }

  apply(event) {
    if (event.object === "spellings") this.#applySpellings(event);
    if (event.object !== "run") return;
    // A parent has a lower index than its children, and makes them as it reaches their place.
    const deltas = event.forks.toSorted((a, b) => a.index - b.index);
    const children = Map.groupBy(deltas, (delta) => `${delta.parent}:${delta.parent_pieces}`);
    for (const delta of deltas) this.#applyFork(delta, children);
    const writes = deltas.flatMap((delta) => delta.storage.map((command) => command.WriteVar));
    for (const { name, op, value } of writes.sort((a, b) => a.version - b.version)) {
      this.variables.set(name, (op === "Append" ? (this.variables.get(name) ?? "") : "") + value);
    }
    this.usage = event.usage;
    this.result = event.result ?? this.result;
    this.results = event.results ?? this.results;
    this.warnings.push(...(event.warnings ?? []));
  }

  /** A token's bytes, or its name if it is special. */
  spell(id) {
    return { id, bytes: fromHex(this.#hex[id] ?? ""), special: this.#special[id] };
  }

  #applySpellings({ prompt, hex, special }) {
    Object.assign(this.#hex, hex);
    Object.assign(this.#special, special);
    if (!prompt) return;
    this.root.tokens = prompt.map((id) => ({ ...this.spell(id), kind: "prompt", branch: this.root }));
    this.root.fork.sequence = [...this.root.tokens];
  }

  #addFork(index, sequence, text) {
    const fork = { index, sequence, text, numPieces: 0, logs: "", error: "", finishReason: null };
    this.forks.set(index, fork);
    return fork;
  }

  #applyFork(delta, children) {
    const fork = this.forks.get(delta.index);
    const branchOff = () => this.#branchOff(fork, children.get(`${fork.index}:${fork.numPieces}`));
    branchOff();
    for (const piece of delta.pieces) {
      this.#applyPiece(fork, piece);
      branchOff();
    }
    fork.logs += delta.logs;
    fork.error ||= delta.error;
    fork.failedEntry ??= delta.failed_entry;
    fork.finishReason ??= delta.finish_reason;
  }

  #branchOff(parent, deltas) {
    if (!deltas) return;
    // A parent that forks twice with nothing in between has both sets of children on one level.
    if (parent.branch.tokens.length || parent.branch.above?.fork !== parent) {
      parent.branch = newBranch(parent, parent.branch);
      parent.branch.above.below.push(parent.branch);
    }
    const { above } = parent.branch;
    for (const { index } of deltas) {
      const child = this.#addFork(index, [...parent.sequence], [...parent.text]);
      child.branch = newBranch(child, above);
      above.below.push(child.branch);
    }
  }

  #applyPiece(fork, piece) {
    const { branch, sequence } = fork;
    const gone = sequence.splice(sequence.length - piece.backtrack);
    for (const token of gone) token.removed ||= token.branch === branch;
    if (piece.reason) this.repairs.push({ tokens: gone, reason: piece.reason });
    // Other forks still have the tokens from above, so this branch shows copies of them.
    const copies = gone.filter((token) => token.branch !== branch);
    branch.tokens = [...copies.map((token) => ({ ...token, removed: true, inherited: true })), ...branch.tokens];
    for (const id of piece.token_ids) {
      const token = { ...this.spell(id), kind: piece.kind, branch, piece };
      sequence.push(token);
      branch.tokens.push(token);
    }
    fork.text.length -= Math.min(piece.removed_bytes, fork.text.length);
    for (const byte of new TextEncoder().encode(piece.text)) fork.text.push(byte);
    fork.numPieces++;
  }
}

export const newDecoder = () => new TextDecoder("utf-8", { ignoreBOM: true });
export const decode = (bytes) => newDecoder().decode(bytes);
export const fromHex = (hex) => Uint8Array.from(hex.match(/../g) ?? [], (byte) => parseInt(byte, 16));
