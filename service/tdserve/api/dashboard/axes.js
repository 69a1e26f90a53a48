// Axes with round ticks. Each has `ticks`, and `place`, which puts a value between the pixels `from` and `to`.

const LOG_SCALE_RATIO = 100;
const SMALLEST_GAP = 1e-300;

/** Logarithmic where no value is negative and they lie far apart, with 0 at its foot. Otherwise linear, through 0. */
export function valueAxis(values, from, to, mostGaps) {
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const least = Math.min(...values.filter((value) => value > 0));
  if (low < 0 || high <= LOG_SCALE_RATIO * least) return linearAxis(low, high, from, to, mostGaps);
  const powers = linearAxis(Math.log10(least), Math.log10(high), from, to, mostGaps, 1);
  const place = (value) => (value > 0 ? powers.place(Math.log10(value)) : from);
  return { place, ticks: powers.ticks.map((power) => 10 ** power), logarithmic: true };
}

export function linearAxis(low, high, from, to, mostGaps, smallestGap = SMALLEST_GAP) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  if (high - low <= 1e-9 * size) high = low + (size / 10 || 1);
  const gap = roundGap(Math.max((high - low) / mostGaps, smallestGap));
  const first = Math.floor(low / gap);
  const gaps = Math.max(Math.ceil(high / gap) - first, 1);
  return {
    ticks: Array.from({ length: gaps + 1 }, (_, index) => (first + index) * gap),
    place: (value) => from + ((to - from) * (value / gap - first)) / gaps,
  };
}

function roundGap(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10, 20].find((factor) => factor * power >= least);
}
