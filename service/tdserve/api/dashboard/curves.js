// What a prediction's history shows: its errors, its start value and, for a signal, the latest readings.

import { get, sessionPath } from "./api.js";
import { Chart } from "./chart.js";
import { plural } from "./format.js";
import { applies, baselineOf, isOffPolicy, MEASURES, whyUnscored } from "./measures.js";
import { byId, setText } from "./page.js";
import { Reader } from "./reader.js";

const ERRORS = {
  return_rmse: { ...MEASURES.return_rmse, color: "blue" },
  baseline_rmse: { label: "Baseline error", of: baselineOf, color: "muted", dashed: true },
  projected_error: { ...MEASURES.projected_error, color: "purple" },
  td_rmse: { ...MEASURES.td_rmse, color: "orange", faint: true },
};

const RETURN_ERROR = "Return error is how far predictions were from what then came.";
const TD_ERROR = "TD error is that of one step, and is mostly noise.";
const NOTES = {
  scored: `${RETURN_ERROR} The baseline always predicts the mean return. ${TD_ERROR}`,
  signal: `${RETURN_ERROR} The baseline predicts that the reading stays as it is.`,
  "not yet": `No return is scored yet: that waits until its episode ends or its discount has faded. ${TD_ERROR}`,
  breaks:
    "There is no return error while over a tenth of recent transitions are breaks, which do not go on from the one" +
    ` before. Give each simulator its own stream, and flag the end of each episode. ${TD_ERROR}`,
  "off-policy":
    "Off-policy there is no return error, since the returns that come are not the target policy's. Judge by the" +
    ` projected error, from 512 steps on: the part of the TD error that the features could still remove. ${TD_ERROR}`,
  diverged: "Only the TD error is drawn, since the other errors mean nothing once predictions have diverged.",
};

const histories = new Reader(byId("learning"));
const curve = new Chart(byId("curve"));
const startValues = new Chart(byId("start-values"));
const readings = new Chart(byId("readings"));

export function showCurves(view) {
  const { session, prediction, status, subject } = view;
  const history = histories.read(view, (signal) => get(sessionPath(session.name, "/history", { prediction }), signal));
  byId("recent").hidden = !history?.recent;
  const hasStarts = history?.points.some((point) => Number.isFinite(point.start_value));
  byId("start-values").hidden = !hasStarts || status === "diverged";
  if (history === undefined) return;

  showErrors(view, history.points);
  startValues.show({
    subject,
    series: [{ label: "Start value", color: "green" }],
    points: history.points.map((point) => ({ x: point.steps, values: [point.start_value ?? null] })),
  });
  if (history.recent) showReadings(subject, history.recent);
}

function showErrors({ session, status, diagnostics, subject }, points) {
  const isSignal = Boolean(session.config.signals);
  const isScored = diagnostics.return_rmse !== null && status !== "diverged";
  const reason = whyUnscored(status, diagnostics);
  const fields = Object.keys(ERRORS).filter((field) => {
    if (!applies(field, status)) return false;
    if (field === "td_rmse") return !isSignal;
    if (field === "projected_error") return isOffPolicy(diagnostics);
    return !isOffPolicy(diagnostics) && points.some((point) => point[field] !== null);
  });
  curve.show({
    subject,
    series: fields.map((field) => ({ ...ERRORS[field], absent: reason === "breaks" ? "none" : "not yet" })),
    points: points.map((point) => ({ x: point.steps, values: fields.map((field) => ERRORS[field].of(point)) })),
    marks: (diagnostics.changes ?? []).map((steps) => ({ x: steps, label: "followed a change" })),
  });
  setText(byId("curve-note"), points.length === 0 ? "" : NOTES[isSignal ? "signal" : isScored ? "scored" : reason]);
}

function showReadings(subject, { reading, prediction, came }) {
  readings.show({
    subject,
    series: [
      { label: "Reading", color: "muted", faint: true, absent: "none" },
      { label: "Prediction", color: "blue", absent: "none" },
      { label: "What then came", color: "green", absent: "not known" },
    ],
    points: reading.map((value, at) => ({ x: at + 1 - reading.length, values: [value, prediction[at], came[at]] })),
    fitted: true,
    describeX: (x) => (x === 0 ? "the latest reading" : `${plural(-x, "reading")} ago`),
    scrolls: true,
    digits: digitsFor(reading.filter(Number.isFinite)),
  });
}

/** Enough to show how readings differ, also on a large offset. */
function digitsFor(readings) {
  const spread = Math.max(...readings) - Math.min(...readings);
  const hidden = spread > 0 ? Math.ceil(Math.log10(Math.abs(readings[0]) / spread)) : 2;
  return 4 + Math.min(Math.max(hidden, 0), 8);
}
