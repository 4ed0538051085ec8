// The server's HTTP API. Paths are relative, so they follow the page under a root path.

let key = "";

export function useKey(text) {
  key = text.trim();
}

/** GETs `path`, or POSTs `body` to it. Throws the server's own message, with a `status`. */
export async function call(path, { body, signal } = {}) {
  if (/[^\x20-\x7e]/.test(key)) throw new Error("An API key is plain ASCII; this one is not.");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  }).catch(unreachable);
  if (response.ok) return response;
  const { status } = response;
  const cause = status === 401 ? "the API key is missing or wrong." : refusal(await response.text());
  throw Object.assign(new Error(`${status}: ${cause}`), { status });
}

/** A browser says no more of a refused or broken connection than that it failed. */
function unreachable(error) {
  if (!(error instanceof TypeError)) throw error;
  const cause = navigator.onLine ? "It may have stopped, or may still be loading its model." : "This computer is offline.";
  throw new Error(`The server at ${location.host} does not answer. ${cause}`);
}

export const get = async (path) => parse(await (await call(path)).text());

function refusal(text) {
  try {
    const body = JSON.parse(text);
    return body.message ?? body.error?.message ?? text;
  } catch {
    return text;
  }
}

/** JSON.parse, but a number beyond 2^53 keeps its digits for JSON.stringify. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && context
      ? JSON.rawJSON(context.source)
      : value,
  );

/** Yields a response's server-sent events. EventSource can neither POST nor send a key. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Error("The connection closed before the run ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield parse(data);
    }
  }
}
