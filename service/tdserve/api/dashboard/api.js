// Reading from the server. Every address is relative, so that the page works behind a proxy's path prefix.

const STALL_MS = 2500;
const TIMEOUT_MS = 30_000;

export const NOT_ANSWERING = "The server is not answering.";

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
};

export function sessionPath(name, route = "", query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== undefined)).toString();
  return `v1/sessions/${encodeURIComponent(name)}${route}${given && "?"}${given}`;
}

/** The reply's body. A failure throws an error whose message is fit to show, with the HTTP `status` if one came. */
export async function get(path, signal) {
  let response, body;
  try {
    response = await fetch(path, { headers: authorization(), cache: "no-store", signal });
    body = await response.json();
  } catch {
    throw new Error(response && !response.ok ? `${NOT_ANSWERING} A proxy says ${response.status}.` : NOT_ANSWERING);
  }
  if (response.ok) return body;
  throw Object.assign(new Error(`The server says: ${body?.detail ?? response.status}.`), { status: response.status });
}

/** A header holds bytes, one to a character, and the server expects the token's in UTF-8. */
function authorization() {
  if (!token.get()) return {};
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token.get()))}` };
}

/** Every session, in brief. `onStall` is called as soon as a reply is overdue, long before it is given up. */
export async function getAllSessions(onStall) {
  const sessions = [];
  let after = "";
  do {
    const stall = setTimeout(onStall, STALL_MS);
    const path = `v1/sessions?${new URLSearchParams({ brief: true, after })}`;
    const page = await get(path, AbortSignal.timeout(TIMEOUT_MS)).finally(() => clearTimeout(stall));
    sessions.push(...page.sessions);
    after = page.next;
  } while (after);
  return sessions;
}
