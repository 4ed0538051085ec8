// Objects that take one step each, and the values that answer a step.

import { Callback, WIRE, call, method } from "./bridge.js";
import { forPython } from "./constraints.js";
import { made, used } from "./dropped.js";
import { callAsync } from "./loop.js";
import { TokenSet, allTokens } from "./tokenset.js";

export class Splice {
  constructor({ whenSampled = [], backtrack = 0, ffTokens = [] } = {}) {
    Object.assign(this, { whenSampled, backtrack, ffTokens });
  }
}

export class Branch {
  constructor({ splices = [], sampleMask = null } = {}) {
    Object.assign(this, { splices, sampleMask });
  }

  isSplice() {
    return !this.sampleMask && this.splices.length === 1 && !this.splices[0].whenSampled.length;
  }

  static noop() {
    return new Branch({ splices: [new Splice()] });
  }
}

export class MidProcessResult {
  skipMe = false;

  constructor(branches) {
    this.branches = branches;
  }

  isSplice() {
    return this.branches.length === 1 && this.branches[0].isSplice();
  }

  static bias(sampleMask) {
    return new MidProcessResult([new Branch({ sampleMask })]);
  }

  static splice(backtrack, ffTokens) {
    return new MidProcessResult([new Branch({ splices: [new Splice({ backtrack, ffTokens })] })]);
  }

  static stop() {
    return new MidProcessResult([]);
  }

  static noop() {
    return new MidProcessResult([Branch.noop()]);
  }

  static skipMe() {
    return Object.assign(new MidProcessResult([]), { skipMe: true });
  }
}

export class NextToken {
  finished = false;
  currTokens = null;

  constructor() {
    made(this);
  }

  midProcess() {
    return MidProcessResult.bias(allTokens());
  }

  postProcess(backtrack, tokens) {}

  isFixed() {
    return false;
  }

  run() {
    used(this);
    const answer = () => {
      const result = this.midProcess();
      if (!(result instanceof MidProcessResult)) {
        throw new TypeError("midProcess must return a MidProcessResult");
      }
      return [result.branches, result.skipMe];
    };
    const deliver = (backtrack, tokens, finished) => {
      this.currTokens = tokens;
      this.finished = finished;
      this.postProcess(backtrack, tokens);
    };
    return callAsync("step", [new Callback(answer), new Callback(deliver), this.isFixed()]);
  }
}

export class FixedTokens extends NextToken {
  #fixed;

  constructor(text, following = null, options = {}) {
    super();
    this.#fixed = call("FixedTokens", [text, following], options);
  }

  get fixedTokens() {
    used(this);
    return call("get", [this.#fixed, "fixed_tokens"]);
  }

  isFixed() {
    return true;
  }

  midProcess() {
    used(this);
    return MidProcessResult.splice(...call("fixed_splice", [this.#fixed]));
  }
}

export class StopToken extends NextToken {
  midProcess() {
    return MidProcessResult.stop();
  }
}

export class Noop extends NextToken {
  midProcess() {
    return MidProcessResult.noop();
  }
}

export class ConstrainedToken extends NextToken {
  #constraint;

  constructor(mkConstraint) {
    super();
    this.mkConstraint = mkConstraint;
  }

  midProcess() {
    this.#constraint ??= this.mkConstraint();
    const bits = call("allowed_by", [forPython(this.#constraint)]);
    return MidProcessResult.bias(TokenSet.fromBits(bits));
  }

  postProcess(backtrack, tokens) {
    for (const token of tokens) this.#constraint.appendToken(token);
    this.finished ||= this.#constraint.eosForced();
  }
}

export class Label {
  #label = call("Label");

  get [WIRE]() {
    return this.#label[WIRE];
  }

  get ptr() {
    return call("get", [this.#label, "ptr"]);
  }

  set ptr(position) {
    call("set", [this.#label, "ptr", position]);
  }

  tokensSince() {
    return method(this.#label, "tokens_since");
  }

  textSince() {
    return method(this.#label, "text_since");
  }

  stepsSince() {
    return call("steps_since", [this.#label]).map(([step, droppedMass, observed]) => ({
      ...step,
      droppedMass,
      observed: Object.fromEntries(observed),
    }));
  }

  logprobSince() {
    return method(this.#label, "logprob_since");
  }

  fixedAfter(text, options) {
    return new FixedTokens(text, this, options).run();
  }
}
