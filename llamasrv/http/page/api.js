// Requests to the server. Paths are relative, so they follow the page under any prefix.

const KEY_ITEM = `api key for ${location.pathname}`;

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;

/** A header holds bytes, and the server reads them as UTF-8. */
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, String.fromCharCode(...new TextEncoder().encode(key)));

function rethrowAs(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : new ServerError(message);
  };
}

async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
  const response = await fetch(path, { headers, ...options }).catch(rethrowAs("The server cannot be reached"));
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's refusal is not JSON
  throw new ServerError(body?.error?.message ?? `HTTP ${response.status} ${response.statusText}`, response.status);
}

export const get = async (path) => (await request(path)).json();

/** Yields the events of a streamed answer. */
export async function* stream(path, fields, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify({ ...fields, stream: true }), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { done, value } = await reader.read().catch(rethrowAs("The connection to the server was lost"));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error.message, event.error.code);
      yield event;
    }
  }
}
