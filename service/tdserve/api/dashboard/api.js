// Reading from the server.

const TIMEOUT_MS = 30_000;
const POLL_MS = 1000;
const REST_PER_WORK = 5;

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
};

/** The reply's body. A refusal throws an error with its HTTP `status`. */
export async function get(path) {
  const response = await fetch(path, {
    headers: token.get() ? { Authorization: `Bearer ${token.get()}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.detail), { status: response.status });
  return body;
}

export async function getAllSessions() {
  const sessions = [];
  let after = null;
  do {
    const page = await get(after ? `v1/sessions?${new URLSearchParams({ after })}` : "v1/sessions");
    sessions.push(...page.sessions);
    after = page.next;
  } while (after);
  return sessions;
}

/**
 * Pass what `load` gives to `show`, or its error to `fail`, again and again while the tab is visible.
 * Slow replies are asked for less often, to leave the server its time. Returns a function that stops it.
 */
export function poll(load, show, fail) {
  let stopped = false;
  async function round() {
    if (stopped) return;
    const started = performance.now();
    let rest = 0;
    try {
      const result = await load();
      rest = REST_PER_WORK * (performance.now() - started);
      if (!stopped) show(result);
    } catch (error) {
      if (!stopped) fail(error);
    }
    // A hidden tab gets no animation frames.
    setTimeout(() => requestAnimationFrame(round), Math.min(Math.max(POLL_MS, rest), TIMEOUT_MS));
  }
  round();
  return () => (stopped = true);
}
