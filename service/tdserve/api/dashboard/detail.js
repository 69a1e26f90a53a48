// One session: its settings, learning curve, largest weights and diagnostics.

import { get, poll } from "./api.js";
import { Chart } from "./chart.js";
import { byId, formatCount, formatNumber, setStatus, setText, showRows } from "./page.js";

const WEIGHTS_SHOWN = 16;
const SETTINGS_NOT_SHOWN = ["features", "index_base", "theta0"];

const curve = new Chart(byId("curve"), {
  return_rmse: "Return error",
  baseline_rmse: "Baseline error",
  td_rmse: "TD error",
});
const startValues = new Chart(byId("start-values"), { start_value: "Start value" });

/** Keep showing a session. Returns a function that stops. */
export function watchSession(name) {
  const path = `v1/sessions/${encodeURIComponent(name)}`;
  let shown = null;

  // Weights can cost a solve, so they are read only when the session has changed.
  async function load() {
    const session = await get(path);
    if (JSON.stringify(session) === shown) return null;
    const [history, weights] = await Promise.all([get(`${path}/history`), get(`${path}/weights?top=${WEIGHTS_SHOWN}`)]);
    return { session, history, weights };
  }

  function show(news) {
    if (news === null) return;
    shown = JSON.stringify(news.session);
    byId("problem").hidden = true;
    byId("detail").hidden = false;
    showSummary(news.session, news.weights);
    showWeights(news.weights);
    showDiagnostics(news.session.diagnostics);
    showHistory(news.history.points, news.session.episodes);
  }

  function fail(error) {
    const serverIsAway = error.status === undefined || error.status === 503;
    if (serverIsAway && shown !== null) return;
    shown = null;
    const reason = error.status === 404 ? "it does not exist, or was deleted" : error.message;
    setText(byId("problem"), `Cannot show ${name}: ${reason}`);
    byId("problem").hidden = false;
    byId("detail").hidden = true;
  }

  return poll(load, show, fail);
}

function showSummary({ name, status, config, steps, episodes }, { features, nonzero }) {
  setText(byId("name"), name);
  setStatus(byId("status"), status);
  byId("diverged").hidden = status !== "diverged";
  const settings = Object.entries(config).filter(([setting]) => !SETTINGS_NOT_SHOWN.includes(setting));
  showFacts("settings", settings.map(([setting, value]) => [setting, formatSetting(setting, value)]));
  showFacts("counts", [
    ["Steps", formatCount(steps)],
    ["Episodes", formatCount(episodes)],
    ["Features", formatCount(features)],
    ["Non-zero weights", formatCount(nonzero)],
  ]);
}

function formatSetting(setting, value) {
  if (setting === "encoder") return [value].flat().map((block) => block.type).join(" + ");
  return typeof value === "string" ? value : JSON.stringify(value);
}

function showWeights({ indices, values, names }) {
  const low = Math.min(0, ...values);
  const span = Math.max(0, ...values) - low;
  byId("no-weights").hidden = values.length > 0;
  showRows(byId("weights"), "weight-row", [...values.entries()], (row, [rank, value]) => {
    const [label, track, number] = row.children;
    label.title = names?.[rank] ?? `feature ${indices[rank]}`;
    setText(label, label.title);
    setText(number, formatNumber(value));
    track.classList.toggle("negative", value < 0);
    track.style.setProperty("--start", (Math.min(value, 0) - low) / span);
    track.style.setProperty("--length", Math.abs(value) / span);
  });
}

function showDiagnostics({ return_rmse, baseline_rmse, td_rmse, start_value, rho_mean, rho_max, truncated, clipped }) {
  showFacts("diagnostics", [
    ["Return error", formatNumber(return_rmse), "RMS of recent predictions minus the returns that then came"],
    ["Baseline error", formatNumber(baseline_rmse), "The same for always predicting the mean return"],
    ["TD error", formatNumber(td_rmse), "RMS of recent TD errors; noisy rewards keep it above zero"],
    ["Start value", formatNumber(start_value), "The mean prediction where episodes start"],
    ["Mean rho", formatNumber(rho_mean), "Near 1 when the importance ratios are right"],
    ["Largest rho", formatNumber(rho_max), "Large ratios make learning noisy"],
    ["Truncated episodes", formatCount(truncated), "Episodes that were cut short"],
    ["Clipped observations", formatCount(clipped), "Observations outside the encoder's bounds"],
  ]);
}

function showHistory(points, episodes) {
  curve.draw(points);
  byId("start-values").hidden = episodes === 0;
  startValues.draw(points);
}

function showFacts(id, facts) {
  showRows(byId(id), "fact", facts, (row, [label, value, explanation = ""]) => {
    setText(row.firstElementChild, label);
    setText(row.lastElementChild, value);
    row.title = explanation;
  });
}
