// The API of JavaScript controllers.

type Token = number;
type SeqId = number;
type Buffer = Uint8Array;

interface GenOptions {
  /** A whole match. A RegExp means what it does here, flags included; a string is Python's. */
  regex?: string | RegExp;
  yacc?: string;
  lark?: string;
  /** A grammar in llama.cpp's notation. */
  gbnf?: string;
  /** For `json`. */
  whitespace?: "flexible" | "spaced" | "compact";
  /** For `json`: allow undeclared keys wherever the standard does. */
  extraKeys?: boolean;
  /** For text that is written again after it failed a check. */
  retryTemperature?: number;
  /** A JSON Schema. */
  json?: object | boolean | string;
  /** One of these, in its own tokenization. */
  options?: (string | Buffer)[];
  /** One of these, in any tokenization. */
  oneOf?: (string | Buffer)[];
  /** A quote from this text, then `substringEnd`. */
  substring?: string;
  substringEnd?: string;
  substringSplit?: "word" | "char" | "sentence";
  constraint?: import("_aici").Constraint;
  /** Splice in what the constraint forces instead of sampling it. True by default. */
  fastForward?: boolean;
  storeVar?: string;
  stopAt?: string | Buffer | Token | (string | Buffer | Token)[];
  stopRegex?: string | RegExp;
  /** False cuts the text just before the stop. */
  keepStop?: boolean;
  /** End when the model picks this text. */
  followedBy?: string;
  /** 20 by default where there is no constraint and no stop. Null lifts the limit. */
  maxTokens?: number | null;
  /** Take back a character that `maxTokens` leaves unfinished. True by default in `gen`. */
  wholeCharacters?: boolean;
  /** Free text may have special tokens, and `options` may spell them. */
  special?: boolean;
  maxBytes?: number;
  maxWords?: number;
  temperature?: number;
  topP?: number;
  topK?: number;
}

declare const $: typeof import("aici").$;
declare const fixed: typeof import("aici").fixed;
declare const gen: typeof import("aici").gen;
declare const genTokens: typeof import("aici").genTokens;
declare const fork: typeof import("aici").fork;
declare const waitVars: typeof import("aici").waitVars;
declare const start: typeof import("aici").start;
declare const assert: typeof import("aici").assert;
declare const console: Record<
  "log" | "info" | "warn" | "error" | "debug" | "trace",
  (...values: unknown[]) => void
>;

interface String {
  /** As UTF-8. */
  toBuffer(): Buffer;
}

interface StringConstructor {
  fromBuffer(bytes: Buffer): string;
}

interface Uint8Array {
  /** From UTF-8, with replacement characters. */
  decode(): string;
}

declare module "_aici" {
  /** With `special: false`, the spelling of a special token stays plain text. */
  export function tokenize(text: string | Buffer, options?: { special?: boolean }): Token[];
  export function detokenize(tokens: Token[]): Buffer;
  export function eosToken(): Token;
  export function tokenRepr(token: Token): string;
  export function tokensRepr(tokens: Token[]): string;

  export function getVar(name: string): Buffer | null;
  export function setVar(name: string, value: string | Buffer): void;
  export function appendVar(name: string, value: string | Buffer): void;

  export function getConfig(name: string): number;
  export function selfSeqId(): SeqId;
  /** Fail this fork. */
  export function panic(error: unknown): never;

  export function stringToBuffer(text: string): Buffer;
  export function bufferToString(bytes: Buffer): string;
  export function bufferRepr(bytes: Buffer): string;

  /** Empty at first. */
  export class TokenSet {
    /** The size of the vocabulary. */
    readonly length: number;
    add(token: Token): void;
    delete(token: Token): void;
    has(token: Token): boolean;
    clear(): void;
    setAll(allowed: boolean): void;
    numSet(): number;
  }

  /** Any text, or EOS. Subclass it for a constraint of your own. */
  export class Constraint {
    eosAllowed(): boolean;
    eosForced(): boolean;
    tokenAllowed(token: Token): boolean;
    appendToken(token: Token): void;
    allowTokens(set: TokenSet): void;
  }

  export function regexConstraint(pattern: string | RegExp): Constraint;
  export function cfgConstraint(yacc: string): Constraint;
  export function substrConstraint(
    text: string,
    stopAt?: string,
    split?: GenOptions["substringSplit"],
  ): Constraint;
}

declare module "aici" {
  import { Constraint, TokenSet } from "_aici";
  import * as native from "_aici";
  export * from "_aici";

  type Forced = string | Buffer | Token[];
  /** Pass `special: false` for untrusted text. */
  type ForceOptions = { special?: boolean };
  type Message = string | { role: string; content: unknown };

  export class AssertionError extends Error {}
  export class TimeoutError extends Error {}

  export class AiciAsync {
    static instance: AiciAsync | null;
    constructor(main: () => Promise<unknown>);
    readonly forkGroup: SeqId[];
  }

  export function start(main: () => Promise<unknown>): AiciAsync;
  /** Like `start`, and log `TEST OK` at the end. */
  export function test(main: () => Promise<unknown>): AiciAsync;
  export function assert(condition: unknown, message?: string): asserts condition;
  export function checkVar(name: string, value: string): void;
  export function checkVars(expected: Record<string, string>): void;
  export function inspect(value: unknown): string;
  export function log(...values: unknown[]): void;
  /** 0 stops the logging of what is forced and generated. */
  export function setLogLevel(level: number): void;

  /** Force the template's text. */
  export function $(strings: TemplateStringsArray, ...values: unknown[]): Promise<Token[]>;
  export function fixed(text: Forced, options?: ForceOptions): Promise<Token[]>;
  export function gen(options?: GenOptions): Promise<string>;
  export function genTokens(options?: GenOptions): Promise<Token[]>;
  /** The request's chat, in the form of chat completions. It is empty for a plain prompt. */
  export function conversation(): { messages: any[]; tools: any[]; toolChoice: any };
  /** Add to the server's metric `vllm:aici_events_total`. */
  export function count(name: string, n?: number): void;
  type Event = "line" | "thought" | "call" | "end";
  /** `arguments` is null where they are no JSON object, and `raw` is their text. */
  type Call = { name: string; arguments: Record<string, any> | null; raw: string };
  interface Reply {
    event: Event;
    thinking: string;
    text: string;
    calls: Call[];
    /** The one that has just ended. */
    call: Call | null;
    /** The text that can still be taken back. */
    unseen: string;
    justSeen: string;
    isThinking: boolean;
    isCalling: boolean;
    isCut: boolean;
    strandedCall: string | null;
  }
  /** Stream nothing more yet. */
  export class Hold {
    constructor(options?: { at?: number });
  }
  /** Go back, and have the model write that part another way. */
  export class Retry {
    constructor(options?: {
      at?: string | Call | number;
      insert?: string;
      constraint?: import("_aici").Constraint;
      temperature?: number;
      avoid?: boolean;
      reason?: string;
    });
  }
  /** Put `text` in place of `unseen`, or of the argument `at`. */
  export class Replace {
    constructor(text: unknown, options?: { at?: string; reason?: string });
  }
  /** Close the thinking, or else end the reply. */
  export class Finish {
    constructor(options?: { reason?: string });
  }
  type Verdict = Hold | Retry | Replace | Finish | null | void;
  /** Show `callback` each part of what `body` generates, before it is streamed. */
  export function watch<T>(
    callback: (reply: Reply) => Verdict | Promise<Verdict>,
    options: {
      on?: Event | Event[];
      maxRetries?: number;
      every?: number;
      hold?: boolean | Event[];
      onRepair?: (repairs: number) => void;
    },
    body: (scope: { readonly repairs: number; readonly retriesLeft: number }) => T,
  ): Promise<Awaited<T>>;
  /** Why a call does not fit the request's tools, or null if it does. */
  export function callFault(call: Call): string | null;
  /** One whole call, in the format of the server's tool parser, that fits one of `tools`. */
  export function callConstraint(tools: object[]): import("_aici").Constraint;
  /** Whether a ban in scope would object if the reply went on with `text`, and ended there. */
  export function isBanned(text: string | Buffer): boolean;
  /** Guess that `body` generates `text`, or with none that it copies. It only saves passes. */
  export function draft<T>(text: string | Buffer, body: () => T): Promise<Awaited<T>>;
  export function draft<T>(body: () => T): Promise<Awaited<T>>;
  /** Keep these out of all that `body` generates. */
  export function ban<T>(
    options: { phrases?: string[]; regexes?: (string | RegExp)[]; ignoreCase?: boolean },
    body: () => Promise<T>,
  ): Promise<T>;
  /** Put `text` in place of what stands between two labels, and keep what follows. */
  export function replace(
    start: Label,
    end: Label,
    text: string,
    options?: { special?: boolean },
  ): Promise<void>;
  /** Add chat messages, and open the assistant's turn. A string is a user's message. */
  export function turn(...messages: Message[]): Promise<void>;
  export function turn(
    ...messages: [...Message[], { tools?: object[]; special?: boolean }]
  ): Promise<void>;
  /** Each value of the last JSON by its JSON Pointer, or a Lark grammar's named captures. */
  export function lastFields(): Record<
    string,
    { text: string; logprob: number | null; probability: number | null }
  >;
  /** What ended the last generation. `reason` is "eos", "constraint", "stop_at", "max_tokens"... */
  export function lastStop(): {
    reason: string;
    complete: boolean;
    match: string | Token | null;
  } | null;
  /** Sample under one mask, up to and including EOS or a token of `until`. */
  export function sampleUntil(
    until?: TokenSet | null,
    options?: { mask?: TokenSet; maxTokens?: number },
  ): Promise<Token[]>;
  /** At least every token in which one of the texts, or a match of a regex, can end. */
  export function tokensCompleting(texts?: string[], regexes?: (string | RegExp)[]): TokenSet;
  /** Every token that holds one of the texts whole. */
  export function tokensContaining(texts: string[]): TokenSet;
  export function backtrack(count: number): Promise<void>;
  /** Let all but the last `keep` tokens be streamed, whatever labels there are. */
  export function commit(keep?: number): void;
  /** Remove the last token or two, and make the next generation start with their bytes. */
  export function heal(): Promise<void>;

  /** The current end of the sequence. */
  export class Label {
    ptr: number;
    tokensSince(): Token[];
    textSince(): string;
    /** Needs `track({logprobs: true})`. */
    logprobSince(): number;
    /** One for each token sampled since. Needs `track`. */
    stepsSince(): Step[];
    /** Replace all that follows the label. */
    fixedAfter(text: Forced, options?: ForceOptions): Promise<Token[]>;
  }

  export function getPrompt(): Promise<Token[]>;
  /** A copy of the sequence, prompt included. */
  export function getTokens(): Token[];
  export function getPromptLen(): number;
  export function allTokens(): TokenSet;
  export function isCanonical(tokens: Token[]): boolean;
  export function eosTokens(): Token[];
  export function specialToken(text: string): Token;
  export function chat(messages: object[], options?: { tools?: object[]; append?: boolean; chatTemplateKwargs?: object; special?: boolean }): Token[];

  /** Lets a reasoning model finish thinking, and returns the thought. */
  export function think(options?: { always?: boolean }): Promise<string>;
  export function thinking(): "no" | "due" | "open" | "closed";
  /** The markers of the server's reasoning parser. */
  export function reasoning(): { open: string; close: string } | null;

  /** From the next token on. Null restores the request's value. */
  export function setSampling(options: {
    temperature?: number | null;
    topP?: number | null;
    topK?: number | null;
    minP?: number | null;
    logitBias?: Map<Token, number> | Record<Token, number> | null;
  }): void;
  export function track(options?: {
    logprobs?: boolean;
    droppedMass?: boolean;
    entropy?: boolean;
    topK?: number;
  }): void;
  export interface Step {
    token: Token;
    logprob: number;
    droppedMass: number;
    logKeptMass: number;
    entropy: number | null;
    top: [Token, number][];
    observed: Record<string, number>;
  }
  export function droppedMass(): number;
  export function topLogprobs(k: number): Promise<[Token, number][]>;
  export function score(texts: Forced[], options?: { end?: string | Token }): Promise<number[]>;

  /** The best continuations of a beam search, best first. Appends nothing. */
  export function beams(
    width: number,
    options?: { maxTokens?: number; lengthPenalty?: number },
  ): Promise<{ tokens: Token[]; logprob: number; score: number }[]>;

  export type Operand = Expr | number | number[] | TokenSet;
  /** A number, or a row of them, that will be known when a token is sampled. */
  export class Expr {
    add(other: Operand): Expr;
    sub(other: Operand): Expr;
    mul(other: Operand): Expr;
    div(other: Operand): Expr;
    pow(other: Operand): Expr;
    remainder(other: Operand): Expr;
    minimum(other: Operand): Expr;
    maximum(other: Operand): Expr;
    lt(other: Operand): Expr;
    le(other: Operand): Expr;
    gt(other: Operand): Expr;
    ge(other: Operand): Expr;
    eq(other: Operand): Expr;
    ne(other: Operand): Expr;
    logicalAnd(other: Operand): Expr;
    logicalOr(other: Operand): Expr;
    logicalXor(other: Operand): Expr;
    neg(): Expr;
    abs(): Expr;
    exp(): Expr;
    log(): Expr;
    sqrt(): Expr;
    tanh(): Expr;
    logicalNot(): Expr;
    float(): Expr;
    long(): Expr;
    max(): Expr;
    min(): Expr;
    sum(): Expr;
    mean(): Expr;
    std(): Expr;
    logsumexp(): Expr;
    entropy(): Expr;
    argmax(): Expr;
    any(): Expr;
    all(): Expr;
    softmax(): Expr;
    logSoftmax(): Expr;
    cumsum(): Expr;
    cumprod(): Expr;
    flip(): Expr;
    clamp(min: Operand | null, max?: Operand | null): Expr;
    maskedFill(mask: Operand, value: Operand): Expr;
    at(index: Operand): Expr;
    slice(start?: number, end?: number): Expr;
    topk(k: number): { values: Expr; indices: Expr };
    sort(options?: { descending?: boolean }): { values: Expr; indices: Expr };
    argsort(options?: { descending?: boolean }): Expr;
    scatterReduce(index: Operand, src: Operand, reduce: "sum" | "prod" | "amin" | "amax"): Expr;
    /** Of `context()`: the length of the repeat that each of its tokens would extend. */
    repeatLengths(limit: number): Expr;
  }
  /** A number that changes with each sampled token, and follows backtracks and forks. */
  export class State extends Expr {
    constructor(initial: number);
    update(value: Operand): void;
  }
  export function logits(options?: { raw?: boolean }): Expr;
  export function tokenIds(): Expr;
  export function context(): Expr;
  export function position(): Expr;
  export function sampled(): Expr;
  export function uniform(): Expr;
  export function tokenHash(key: string, ...tokens: Operand[]): Expr;
  export function tensor(value: Operand): Expr;
  export function exp(value: Operand): Expr;
  export function clamp(value: Operand, min?: Operand | null, max?: Operand | null): Expr;
  export function where(condition: Operand, a: Operand, b: Operand): Expr;
  export function follower(prompt: string | Token[] | object[]): { logits(): Expr };
  /** Sample from the formula from the next token on; `null` ends that. */
  export function setLogits(formula: Expr | null): void;
  /** The same while `body` runs. Programs that it sets come after this one. */
  export function withLogits<T>(formula: Expr, body: () => Promise<T>): Promise<T>;
  export function observe(scalars?: Record<string, Operand>): void;

  /** Once every live fork has called it, draws the forks again by weight. */
  export function resample(logWeight: number, options?: { population?: number }): Promise<number>;
  /** Calls `callback` after every `count` tokens that `body` samples. It may not change the tokens. */
  export function every<T>(count: number, callback: () => unknown, body: () => Promise<T>): Promise<T>;
  /** Gives this fork's position among the new ones, from 0. */
  export function fork(forks: number | Branch[]): Promise<number>;
  export function waitVars(...names: string[]): Promise<Buffer[]>;
  export function waitForks(...ids: SeqId[]): Promise<void>;
  export function gather<Value>(value: Value): Promise<Record<SeqId, Value>>;
  export function runningSequences(): SeqId[];
  export function cancel(): never;
  export function cancelOthers(): void;
  export function forkSupported(): boolean;
  export function backtrackSupported(): boolean;

  export function getArg(): string;
  export function getRequest(): {
    maxTokens: number;
    tokensLeft: number;
    inner: string[];
    temperature: number;
    topP: number;
    topK: number;
    minP: number;
    seed: number | null;
  };
  export function setResult(value: unknown): void;
  /** Tell the client of something that did not fail the run. */
  export function warn(text: string): void;
  /** Run the remainder of the stack, or else generate the reply. Returns the text added. */
  export function rest(options?: { fastForward?: boolean }): Promise<string>;
  /** Send JSON to the client, and wait for its answer. */
  export function ask(value: unknown): Promise<any>;

  export class Splice {
    constructor(fields?: Partial<Splice>);
    whenSampled: Token[];
    backtrack: number;
    ffTokens: Token[];
  }

  export class Branch {
    constructor(fields?: { splices?: Splice[]; sampleMask?: TokenSet | null });
    splices: Splice[];
    sampleMask: TokenSet | null;
    isSplice(): boolean;
    static noop(): Branch;
  }

  export class MidProcessResult {
    constructor(branches: Branch[]);
    branches: Branch[];
    skipMe: boolean;
    isSplice(): boolean;
    static bias(allowed: TokenSet): MidProcessResult;
    static splice(backtrack: number, ffTokens: Token[]): MidProcessResult;
    static stop(): MidProcessResult;
    static noop(): MidProcessResult;
    static skipMe(): MidProcessResult;
  }

  /** One step for each `await token.run()`. Override `midProcess` to say what may come. */
  export class NextToken {
    finished: boolean;
    currTokens: Token[] | null;
    run(): Promise<Token[]>;
    midProcess(): MidProcessResult;
    postProcess(backtrack: number, tokens: Token[]): void;
    isFixed(): boolean;
  }

  export class FixedTokens extends NextToken {
    constructor(text: Forced, following?: Label | null, options?: ForceOptions);
    readonly fixedTokens: Token[];
  }

  export class StopToken extends NextToken {}
  export class Noop extends NextToken {}

  export class ConstrainedToken extends NextToken {
    constructor(mkConstraint: () => Constraint);
  }

  export class ChooseConstraint extends Constraint {
    constructor(options: (string | Buffer)[], settings?: { special?: boolean });
    readonly options: Token[][];
    readonly ptr: number;
  }

  export class DynamicLexer {
    constructor(additionalIdChars?: string);
    add(identifier: string): void;
    constraint(): Constraint;
  }

  export function larkConstraint(grammar: string): Constraint;
  export function sqlConstraint(tables: Record<string, string[]>): Constraint;
  export function gbnfConstraint(grammar: string): Constraint;
  export function jsonConstraint(
    schema: object | boolean | string,
    options?: Pick<GenOptions, "whitespace" | "extraKeys"> & {
      patterns?: Record<string, string | RegExp>;
      maxRetries?: number;
    },
  ): Constraint;
  export function oneOfConstraint(options: (string | Buffer)[]): Constraint;

  export const helpers: {
    regex_constraint: typeof native.regexConstraint;
    cfg_constraint: typeof native.cfgConstraint;
    substr_constraint: typeof native.substrConstraint;
    panic: typeof native.panic;
    FixedTokens: typeof FixedTokens;
    StopToken: typeof StopToken;
  };
}
