// The learning curves of several predictions, on one chart.

import { amendAddress } from "./address.js";
import { get, sessionPath } from "./api.js";
import { Chart } from "./chart.js";
import { applies, MEASURES, whyUnscored } from "./measures.js";
import { byId, redraw } from "./page.js";
import { Reader } from "./reader.js";

const COLORS = ["blue", "orange", "green", "purple", "red", "muted"];
export const MOST_COMPARED = COLORS.length;

const histories = new Reader(byId("comparison"));
const chart = new Chart(byId("compared"));
const choice = byId("measure");
choice.append(...Object.entries(MEASURES).map(([measure, { label }]) => new Option(label, measure)));
let preferred = null;

export function showComparison(session, version, predictions) {
  const subject = JSON.stringify([session, ...predictions.map(({ name }) => name)]);
  const curves = histories.read({ subject, version }, (signal) =>
    Promise.all(predictions.map(({ name }) => getPoints(session, name, signal))),
  );
  const measure = chooseMeasure(predictions);
  if (curves === undefined) return;

  const figureAt = (steps, place) =>
    applies(measure, predictions[place].status) ? MEASURES[measure].of(curves[place].get(steps)) : null;
  const commonSteps = [...curves[0].keys()].filter((steps) => curves.every((curve) => curve.has(steps)));
  chart.show({
    subject: subject + measure,
    series: predictions.map(({ name, status, diagnostics }, place) => ({
      label: name,
      color: COLORS[place],
      absent: measure === "projected_error" && status !== "diverged" ? "none" : whyUnscored(status, diagnostics),
    })),
    points: commonSteps.map((steps) => ({ x: steps, values: predictions.map((_, place) => figureAt(steps, place)) })),
  });
}

async function getPoints(session, prediction, signal) {
  const { points } = await get(sessionPath(session, "/history", { prediction }), signal);
  return new Map(points.map((point) => [point.steps, point]));
}

/** The reader's choice, if any of them has it; or else the first that they all have. */
function chooseMeasure(predictions) {
  const has = (measure) => (each) => applies(measure, each.status) && MEASURES[measure].of(each.diagnostics) !== null;
  const offered = Object.keys(MEASURES).filter((measure) => predictions.some(has(measure)));
  const common = offered.find((measure) => predictions.every(has(measure))) ?? "td_rmse";
  for (const option of choice.options) option.disabled = !offered.includes(option.value);
  const measure = offered.includes(preferred) ? preferred : common;
  if (choice.value !== measure) choice.value = measure;
  return measure;
}

choice.addEventListener("input", () => {
  preferred = choice.value;
  redraw();
});

byId("clear-comparison").addEventListener("click", () => {
  amendAddress({ compared: [] });
  redraw();
  byId("prediction-filter").focus();
});
