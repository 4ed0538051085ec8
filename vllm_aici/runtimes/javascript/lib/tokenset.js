import { WIRE, call } from "./bridge.js";

let size;

const ONES = Uint8Array.from({ length: 256 }, (_, byte) => byte.toString(2).split("1").length - 1);

/** Kept on this side, so that a loop over the vocabulary makes no calls into Python. */
export class TokenSet {
  constructor() {
    this.length = size ??= call("vocab_size");
    this.bits = new Uint8Array(Math.ceil(size / 32) * 4);
  }

  static fromBits(bits) {
    const set = new TokenSet();
    set.bits.set(bits);
    return set;
  }

  add(token) {
    this.bits[this.#byte(token)] |= 1 << (token & 7);
  }

  delete(token) {
    this.bits[this.#byte(token)] &= ~(1 << (token & 7));
  }

  has(token) {
    return Boolean((this.bits[this.#byte(token)] >> (token & 7)) & 1);
  }

  clear() {
    this.bits.fill(0);
  }

  setAll(allowed) {
    this.clear();
    if (!allowed) return;
    this.bits.fill(255, 0, size >> 3);
    if (size & 7) this.bits[size >> 3] = (1 << (size & 7)) - 1;
  }

  numSet() {
    return this.bits.reduce((count, byte) => count + ONES[byte], 0);
  }

  toString() {
    return `TokenSet(${this.numSet()} of ${size})`;
  }

  get [WIRE]() {
    return ["tokens", this.bits.toHex()];
  }

  #byte(token) {
    if (!(Number.isInteger(token) && token >= 0 && token < size)) {
      throw new RangeError(`token ${token} is outside the vocabulary of ${size}`);
    }
    return token >> 3;
  }
}

export function allTokens() {
  const set = new TokenSet();
  set.setAll(true);
  return set;
}
