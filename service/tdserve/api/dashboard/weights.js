// A prediction's weights, those that matter most first.

import { get, sessionPath } from "./api.js";
import { quote, tdserve } from "./commands.js";
import { formatCount, formatNumber, plural } from "./format.js";
import { byId, redraw, setText, showRows } from "./page.js";
import { Reader } from "./reader.js";

const FIRST_ROWS = 16;
const MOST_ROWS = 1024; // more would make each refresh slow
const GROWTH = 4;

const reader = new Reader(byId("weights"));
const order = byId("weight-order");
let shownSubject = null;
let top = FIRST_ROWS;

export function showWeights({ session, prediction, subject, version }) {
  if (subject !== shownSubject) [shownSubject, top] = [subject, FIRST_ROWS];
  const path = sessionPath(session.name, "/weights", { order: order.value, top, prediction });
  const weights = reader.read({ subject, version, options: path }, (signal) => get(path, signal));
  if (weights === undefined) return;

  showBars(weights);
  const { steps, nonzero, values } = weights;
  const count = `${formatCount(values.length)} of ${plural(nonzero, "non-zero weight")}, at ${plural(steps, "step")}`;
  setText(byId("weight-count"), nonzero > 0 ? count : "Every weight is zero.");
  byId("weight-table").hidden = nonzero === 0;
  byId("effect-note").hidden = nonzero === 0 || !weights.effects;
  byId("more-weights").hidden = values.length >= Math.min(nonzero, MOST_ROWS);
  byId("all-weights").hidden = values.length < MOST_ROWS || values.length === nonzero;
  const which = prediction === undefined ? "" : ` --prediction=${quote(prediction)}`;
  setText(byId("weights-command"), tdserve(`weights ${session.name}${which} --order ${order.value}`));
}

/** A bar's length is the figure that the rows are ranked by, and its side is the weight's sign. */
function showBars({ indices, values, names, effects }) {
  const sizes = effects ?? values.map(Math.abs);
  const largest = Math.max(...sizes.filter(Number.isFinite), Number.MIN_VALUE);
  const lengths = values.map((value, rank) => Math.sign(value) * Math.min((sizes[rank] ?? largest) / largest, 1));
  const low = Math.min(0, ...lengths);
  const span = Math.max(0, ...lengths) - low || 1;
  const items = indices.map((index, rank) => ({ name: String(index), rank }));
  showRows(byId("weight-rows"), "weight-row", items, (row, { name, rank }) => {
    setText(row.querySelector(".name"), names?.[rank] ?? `feature ${name}`);
    setText(row.querySelector(".value"), formatNumber(values[rank]));
    setText(row.querySelector(".effect"), effects ? formatNumber(effects[rank], 3) : "");
    const bar = row.querySelector(".bar");
    bar.classList.toggle("negative", values[rank] < 0);
    bar.style.setProperty("--start", (Math.min(lengths[rank], 0) - low) / span);
    bar.style.setProperty("--length", Math.abs(lengths[rank]) / span);
  });
  byId("weight-table").classList.toggle("by-size", !effects);
}

order.addEventListener("input", redraw);

byId("more-weights").addEventListener("click", () => {
  top = Math.min(GROWTH * top, MOST_ROWS);
  redraw();
});
