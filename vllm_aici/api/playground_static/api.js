// The server's HTTP API. Paths are relative, so they follow the page under a root path.

/** GETs `path`, or POSTs `body` to it. Throws the server's own message when it refuses. */
export async function call(path, { key, body, signal } = {}) {
  if (/[^\x20-\x7e]/.test(key ?? "")) throw new Error("An API key is plain ASCII; this one is not.");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("401: the API key is missing or wrong.");
  throw new Error(`${response.status}: ${refusal(await response.text())}`);
}

function refusal(text) {
  try {
    return JSON.parse(text).message ?? text;
  } catch {
    return text;
  }
}

/** Yields a response's server-sent events. EventSource can neither POST nor send a key. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the run ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
