// Calls the admin API, with the key that this tab was given, or else with the cookie of a sign-in.

const STORED = "roundhouse-admin-key";
const TIMEOUT_MS = 15_000;

let key = remembered((storage) => storage.getItem(STORED));
let clockSkew = 0;

/** A browser may forbid storage. The key then lasts until the page is reloaded. */
export function remembered(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export const hasKey = () => Boolean(key);

export function setKey(given) {
  key = given;
  remembered((storage) => (key ? storage.setItem(STORED, key) : storage.removeItem(STORED)));
}

/** By the gateway's clock, which decides when a day ends and a key expires. */
export const now = () => new Date(Date.now() + clockSkew);

/** Resolves to a successful response. An error has the gateway's message, and its `status` if it answered. */
export async function call(method, path, body, signal = AbortSignal.timeout(TIMEOUT_MS)) {
  const headers = {
    "x-requested-with": "dashboard",
    ...(key && { authorization: `Bearer ${key}` }),
    ...(body && { "content-type": "application/json" }),
  };
  const response = await fetch(`/admin/${path}`, { method, headers, body: JSON.stringify(body), signal }).catch(() => {
    throw new Error("The gateway does not answer.");
  });
  clockSkew = Date.parse(response.headers.get("date")) - Date.now() || 0;
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  const message = refusal?.error?.message ?? `The gateway answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Adds the parameters that have a value. */
export function withQuery(path, parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value || value === 0));
  return query.size ? `${path}?${query}` : path;
}

export const get = async (path) => (await call("GET", path)).json();

export const list = async (path) => (await get(path)).data;

/** Yields the chunks of one backend's chat reply. */
export async function* chat(backend, request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("POST", `backends/${encodeURIComponent(backend)}/chat`, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The reply broke off.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
