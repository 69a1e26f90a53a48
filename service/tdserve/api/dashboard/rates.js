// Transitions a second, from the step counts of successive listings.

const WINDOW_MS = 5000;
const samples = [];

/** Each session's rate over the last few seconds, by name. It has none until it has been seen twice. */
export function measureRates(sessions) {
  const now = performance.now();
  while (samples.length > 1 && now - samples[1].time >= WINDOW_MS) samples.shift();
  const rates = new Map();
  for (const { name, steps } of sessions) {
    // An earlier count that is higher belongs to the time before a reset.
    const since = samples.find((sample) => sample.time < now && sample.steps.get(name) <= steps);
    if (since) rates.set(name, (1000 * (steps - since.steps.get(name))) / (now - since.time));
  }
  samples.push({ time: now, steps: new Map(sessions.map(({ name, steps }) => [name, steps])) });
  return rates;
}
