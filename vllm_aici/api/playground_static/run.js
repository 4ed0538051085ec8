// The state of one run, built from its events. No DOM here.

export class Run {
  forks = new Map();
  variables = new Map(); // name to hex: an append may end inside a character
  usage = {};
  result = null;

  constructor(prompt) {
    this.prompt = prompt;
  }

  apply(event) {
    // A child's place is found among its parent's pieces, so the parent goes first.
    for (const delta of event.forks.toSorted((a, b) => a.index - b.index)) this.#applyFork(delta);
    this.usage = event.usage;
    this.result = event.result ?? this.result;
  }

  #applyFork(delta) {
    const fork = this.forks.get(delta.index) ?? this.#addFork(delta);
    for (const piece of delta.pieces ?? []) {
      fork.pieces.push(piece);
      fork.lengths.push(fork.lengths.at(-1) + growth(piece));
    }
    fork.logs += delta.logs ?? "";
    fork.error ||= delta.error;
    fork.finishReason ??= delta.finish_reason;
    for (const { WriteVar: write } of delta.storage ?? []) {
      if (!write) continue;
      const before = write.op === "Append" ? (this.variables.get(write.name) ?? "") : "";
      this.variables.set(write.name, before + write.value);
    }
  }

  #addFork(delta) {
    const own = (delta.pieces ?? []).reduce((sum, piece) => sum + growth(piece), 0);
    const inherited = (delta.token_ids?.length ?? 0) - own;
    // lengths[i] is the sequence's length before piece i.
    const fork = { index: delta.index, pieces: [], lengths: [inherited], children: [], logs: "" };
    this.forks.set(fork.index, fork);
    const parent = this.forks.get(delta.parent);
    if (parent) {
      // The parent may have gone on within the same event: look for where it had this length.
      const found = parent.lengths.lastIndexOf(inherited);
      parent.children.push({ at: found < 0 ? parent.pieces.length : found, fork });
    } else {
      fork.isRoot = true;
    }
    return fork;
  }
}

const growth = (piece) => piece.token_ids.length - piece.backtrack;

/**
 * Turns pieces into spans to show, with `removed` set on what a later piece backtracked over.
 * A backtrack that reaches before the first piece becomes a span of kind "rewind".
 */
export function spans(pieces) {
  const shown = [];
  for (const piece of pieces) {
    let tokens = piece.backtrack;
    let bytes = piece.removed_bytes;
    for (let i = shown.length - 1; i >= 0 && tokens > 0; i--) {
      const span = shown[i];
      if (span.removed) continue;
      const encoded = new TextEncoder().encode(span.text);
      if (span.tokens <= tokens) {
        span.removed = true;
      } else {
        const kept = decode(encoded.subarray(0, Math.max(0, encoded.length - bytes)));
        const whole = kept.replace(/\ufffd$/, "");
        const head = { ...span, text: whole, tokens: span.tokens - tokens };
        shown.splice(i, 1, head, { ...span, text: span.text.slice(whole.length), removed: true });
      }
      tokens -= span.tokens;
      bytes -= encoded.length;
    }
    if (tokens > 0) shown.push({ kind: "rewind", tokens, removed: true });
    if (piece.token_ids.length) {
      const { kind, text, dropped_mass: droppedMass } = piece;
      shown.push({ kind, text, droppedMass, tokens: piece.token_ids.length });
    }
  }
  return shown;
}

const decode = (bytes) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);

export const hexToText = (hex) =>
  decode(Uint8Array.from(hex.match(/../g) ?? [], (byte) => parseInt(byte, 16)));
