// The table of a session's predictions, in which one is chosen and several are ticked for comparison.

import { addressOf, amendAddress, readAddress } from "./address.js";
import { MOST_COMPARED } from "./comparison.js";
import { formatCount, formatMeasured, plural } from "./format.js";
import { applies, MEASURES, whyUnscored } from "./measures.js";
import { byId, redraw, setStatus, setText, showRows } from "./page.js";

const FIRST_ROWS = 8;
const MORE_ROWS = 100;
const filter = byId("prediction-filter");
const order = byId("prediction-order");
let session = null;
let rowLimit = FIRST_ROWS;

export function showPredictions(all, steps) {
  const address = readAddress();
  if (address.session !== session) {
    session = address.session;
    filter.value = order.value = "";
    startOver();
  }
  const text = filter.value.trim().toLowerCase();
  const matches = ranked(all.filter(({ name }) => name.toLowerCase().includes(text)));
  const columns = ["return_rmse", "share", "projected_error"].filter(
    (measure) => measure === "return_rmse" || all.some((prediction) => figureOf(prediction, measure) !== null),
  );
  showRows(byId("prediction-rows"), "prediction-row", matches.slice(0, rowLimit), (row, prediction) =>
    fillRow(row, prediction, address),
  );
  for (const cell of byId("predictions").querySelectorAll("[data-measure]")) {
    cell.hidden = !columns.includes(cell.dataset.measure);
  }

  const diverged = all.filter(({ status }) => status === "diverged").length;
  const notes = [
    `${formatCount(Math.min(rowLimit, matches.length))} of ${formatCount(matches.length)}${text && " that match"}`,
    `at ${plural(steps, "step")}`,
    diverged && `${formatCount(diverged)} diverged`,
    all.length > 1 && `tick up to ${MOST_COMPARED} to compare them`,
  ];
  setText(byId("prediction-count"), notes.filter(Boolean).join(" · "));
  byId("more-predictions").hidden = matches.length <= rowLimit;
}

const figureOf = ({ status, diagnostics }, measure) =>
  applies(measure, status) ? MEASURES[measure].of(diagnostics) : null;

/** Those that have diverged are the worst, and those without a figure come last either way. */
function ranked(predictions) {
  if (!order.value) return predictions;
  const sign = order.value === "best" ? 1 : -1;
  const rank = (prediction) => {
    if (prediction.status === "diverged") return sign * Number.MAX_VALUE;
    const error = figureOf(prediction, "share") ?? figureOf(prediction, "projected_error");
    return error === null ? Number.MAX_VALUE : sign * error;
  };
  const ranks = new Map(predictions.map((prediction) => [prediction, rank(prediction)]));
  return predictions.sort((one, other) => ranks.get(one) - ranks.get(other));
}

function fillRow(row, prediction, address) {
  const { name, status, diagnostics } = prediction;
  const [box, link] = [row.querySelector("input"), row.querySelector("a")];
  box.ariaLabel = `Compare ${name}`;
  box.checked = address.compared.includes(name);
  box.disabled = !box.checked && address.compared.length >= MOST_COMPARED;
  link.href = addressOf({ ...address, prediction: name });
  link.ariaCurrent = String(name === address.prediction);
  setText(link, name);
  setStatus(row.querySelector(".status"), status);
  for (const cell of row.querySelectorAll("[data-measure]")) {
    const figure = figureOf(prediction, cell.dataset.measure);
    const reason = cell.dataset.measure === "return_rmse" ? whyUnscored(status, diagnostics) : "";
    setText(cell, figure === null ? reason : formatMeasured(figure));
    cell.classList.toggle("muted", figure === null);
  }
}

function startOver() {
  rowLimit = FIRST_ROWS;
  byId("prediction-table").scrollTop = 0;
}

for (const control of [filter, order]) {
  control.addEventListener("input", () => {
    startOver();
    redraw();
  });
}

byId("more-predictions").addEventListener("click", () => {
  rowLimit += MORE_ROWS;
  redraw();
});

byId("prediction-rows").addEventListener("input", ({ target }) => {
  const { name } = target.closest("tr").dataset;
  const others = readAddress().compared.filter((each) => each !== name);
  amendAddress({ compared: target.checked ? [...others, name] : others });
  redraw();
});
