// When to ask the server again. Slow replies are asked for less often, to leave it its time for learning.

const POLL_MS = 1000;
const REST_PER_WORK = 5;
const LONGEST_REST_MS = 30_000;

/** Makes a function that gives the rest due after a reply. One slow reply alone is a hiccup, and earns none. */
export function pace() {
  let previousWork = 0;
  return (started) => {
    const work = performance.now() - started;
    const rest = REST_PER_WORK * Math.min(work, previousWork);
    previousWork = work;
    return Math.min(rest, LONGEST_REST_MS);
  };
}

/** Pass what `load` gives to `show`, or its error to `fail`, while the tab is visible. Returns its stop function. */
export function poll(load, show, fail) {
  const restSince = pace();
  let stopped = false;
  async function round() {
    if (stopped) return;
    const started = performance.now();
    const [{ value, reason }] = await Promise.allSettled([load()]);
    if (stopped) return;
    // A hidden tab gets no animation frames.
    setTimeout(() => requestAnimationFrame(round), Math.max(POLL_MS, reason ? 0 : restSince(started)));
    if (reason) fail(reason);
    else show(value);
  }
  round();
  return () => (stopped = true);
}
