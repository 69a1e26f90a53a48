// Transitions a second, from the step counts of successive listings.

const WINDOW_MS = 5000;
const samples = [];

/** The sessions, each with its `rate` over the last few seconds: null until it has been seen twice. */
export function withRates(sessions) {
  const now = performance.now();
  while (samples.length > 1 && now - samples[1].time >= WINDOW_MS) samples.shift();
  const rated = sessions.map((session) => {
    // An earlier count that is higher belongs to the time before a reset.
    const since = samples.find(({ steps }) => steps.get(session.name) <= session.steps);
    const rate = since ? (1000 * (session.steps - since.steps.get(session.name))) / (now - since.time) : null;
    return { ...session, rate };
  });
  samples.push({ time: now, steps: new Map(sessions.map(({ name, steps }) => [name, steps])) });
  return rated;
}
