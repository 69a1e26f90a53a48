// Numbers and settings as text.

/** The server stops counting errors and values at 1e120, so what comes near that is no measurement. */
export const LARGEST_MEASURED = 1e100;

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const formatCount = (count) => count.toLocaleString("en");
export const formatCompact = (count) => compact.format(count);
export const formatRate = (rate) => (rate ? `${formatCompact(rate)}/s` : rate === 0 ? "idle" : "");
export const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatNumber(value, digits = 4) {
  if (!Number.isFinite(value)) return "too large";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size >= 1e6 || (size > 0 && size < 1e-3) ? rounded.toExponential().replace("+", "") : String(rounded);
}

export function formatMeasured(value, digits) {
  if (Math.abs(value) < LARGEST_MEASURED) return formatNumber(value, digits);
  return `${value > 0 ? "over " : "under -"}${formatNumber(LARGEST_MEASURED)}`;
}

const NOT_SHOWN = ["name", "features", "index_base", "theta0", "predictions", "signals", "targets"];

/** As [name, text] pairs, less those that are long lists. */
export function formatSettings(config) {
  return Object.entries(config)
    .filter(([name]) => !NOT_SHOWN.includes(name))
    .map(([name, value]) => {
      if (name === "encoder") return [name, value.map((block) => block.type).join(" + ")];
      if (Array.isArray(value)) return [name, value.join(", ")];
      return [name, typeof value === "string" ? value : JSON.stringify(value)];
    });
}
