// The selected session: its summary, and the cards of one of its predictions.

import { amendAddress, readAddress } from "./address.js";
import { showAdvice } from "./advice.js";
import { get, sessionPath } from "./api.js";
import { MOST_COMPARED, showComparison } from "./comparison.js";
import { showCurves } from "./curves.js";
import { showDiagnostics } from "./diagnostics.js";
import { formatCount, formatSettings } from "./format.js";
import { byId, setStatus, setText, showFacts } from "./page.js";
import { showPredictions } from "./predictions.js";
import { Reader } from "./reader.js";
import { showWeights } from "./weights.js";

const RECHECK_MS = 30_000; // a listing does not show a change to one prediction's settings
const descriptions = new Reader(byId("predictions"));

/** `brief` is the session as listed, or undefined if it is not. */
export function showDetail(name, brief) {
  byId("problem").hidden = brief !== undefined;
  byId("detail").hidden = brief === undefined;
  if (brief === undefined) {
    setText(byId("problem"), `Cannot show ${name}: it does not exist, or was deleted.`);
    return;
  }
  showSummary(brief);

  const version = JSON.stringify(brief);
  const listsPredictions = Boolean(brief.config.predictions ?? brief.config.signals);
  byId("predictions").hidden = byId("chosen").hidden = !listsPredictions;
  const shown = listsPredictions ? choosePrediction(name, version) : { ...brief, settings: brief.config };
  byId("cards").hidden = shown === undefined;
  byId("comparison").hidden = !shown?.compared?.length;
  if (shown === undefined) return;
  if (shown.compared?.length) showComparison(name, version, shown.compared);

  const { prediction, status, settings, diagnostics } = shown;
  const subject = JSON.stringify([name, prediction]);
  const view = { session: brief, prediction, status, settings, diagnostics, subject, version };
  showAdvice(view);
  showCurves(view);
  showWeights(view);
  showDiagnostics(view);
}

function showSummary({ name, status, config, steps, episodes }) {
  setText(byId("name"), name);
  setStatus(byId("status"), status);
  showFacts(byId("settings"), config.predictions ? [] : formatSettings(config));
  const counts = [
    ["Episodes", episodes],
    ["Features", config.features],
    ["Signals", config.signals],
    ["Predictions", config.predictions ?? config.targets * config.horizons?.length],
  ];
  const shown = [["Steps", steps], ...counts.filter(([, count]) => count > 0)];
  showFacts(
    byId("counts"),
    shown.map(([label, count]) => [label, formatCount(count)]),
  );
}

/** Show the session's predictions, and give the chosen one: that of the address, or else the first in trouble. */
function choosePrediction(name, version) {
  const wanted = { subject: name, version: version + Math.floor(Date.now() / RECHECK_MS) };
  const { steps, predictions } = descriptions.read(wanted, (signal) => getPredictions(name, signal)) ?? {};
  if (!predictions?.size) return undefined;

  const all = [...predictions.values()];
  const address = readAddress();
  const chosen = predictions.get(address.prediction) ?? all.find(({ status }) => status === "diverged") ?? all[0];
  const compared = [...new Set(address.compared)].filter((each) => predictions.has(each)).slice(0, MOST_COMPARED);
  amendAddress({ prediction: chosen.name, compared });
  showPredictions(all, steps);
  setText(byId("chosen-name"), chosen.name);
  setStatus(byId("chosen-status"), chosen.status);
  showFacts(byId("chosen-settings"), formatSettings(chosen.settings));
  return { ...chosen, prediction: chosen.name, compared: compared.map((each) => predictions.get(each)) };
}

/** The predictions by name, each with its settings. */
async function getPredictions(name, signal) {
  const { steps, config, predictions = [] } = await get(sessionPath(name), signal);
  const settingsAt = (place) =>
    config.predictions?.[place] ?? { horizon: config.horizons[place % config.horizons.length] };
  const named = predictions.map((each, place) => [each.name, { ...each, settings: settingsAt(place) }]);
  return { steps, predictions: new Map(named) };
}
