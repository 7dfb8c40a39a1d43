// Calls the server that this page came from. The key lives only in this variable.

export const session = { key: "" };
export const base = new URL("v1", location.href).href;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  if (/[^\x20-\x7e]/.test(session.key)) throw new Refusal("An API key has only ASCII characters.", 401);
  const headers = { "Content-Type": "application/json", ...(session.key && { Authorization: `Bearer ${session.key}` }) };
  const response = await fetch(base + path, { ...options, headers }).catch(() => {
    throw new Refusal("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function model() {
  return (await (await call("/models")).json()).data[0];
}

export async function* chunks(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Refusal("The connection was lost before the answer ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
    }
  }
}
