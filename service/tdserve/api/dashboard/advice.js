// What to do about a prediction that has diverged, with the command that does it.

import { get, sessionPath } from "./api.js";
import { curl } from "./commands.js";
import { formatNumber } from "./format.js";
import { isDefault, isOffPolicy } from "./measures.js";
import { byId, setText } from "./page.js";
import { Reader } from "./reader.js";

const LONGEST_NAME = 128;
const SUFFIX = "-auto";

const descriptions = new Reader(byId("diverged"));

export function showAdvice(view) {
  const { session, status, settings, subject } = view;
  byId("diverged").hidden = status !== "diverged";
  if (status !== "diverged") return;
  // The whole settings may be long, so they are not read again at each step.
  const version = JSON.stringify([session.config, settings]);
  const whole = descriptions.read({ subject, version }, (signal) => get(sessionPath(session.name), signal));
  if (whole === undefined) return;
  const [advice, ...commands] = advise(view, whole);
  setText(byId("advice"), advice);
  setText(byId("advice-command"), commands.join("\n"));
}

function advise({ prediction, settings, diagnostics }, whole) {
  const { algorithm, alpha, safeguard } = settings;
  const reset = curl("POST", sessionPath(whole.name, "/reset"));
  const resetting = prediction === undefined ? "reset it" : "reset the session, with all its predictions";
  if (isDefault(settings)) {
    const mean = formatNumber(diagnostics.rho_mean);
    const ratios = `each rho is the target policy's chance over the behaviour's (their mean is ${mean})`;
    const check = isOffPolicy(diagnostics)
      ? ratios
      : "each next row is the one that followed, and episodes' ends are flagged";
    return [
      `The default algorithm has no steps to tune, so look at the data. Check that ${check}. Then ${resetting}:`,
      reset,
    ];
  }
  if (isOffPolicy(diagnostics)) {
    return withDefault(
      whole,
      `The data is off-policy, where ${algorithm} with smaller steps may only diverge more slowly.`,
    );
  }
  if (alpha === undefined || alpha === "auto") {
    return withDefault(whole, `No step size was given, so ${algorithm} does not suit this data.`);
  }
  const tooLarge = "The data is on-policy, so the given steps are too large.";
  const hasAutomaticSteps = algorithm !== "true-online-td" && safeguard !== false;
  const isOneOfSeveral = whole.predictions?.filter(({ status }) => status === "diverged").length > 1;
  if (!hasAutomaticSteps || isOneOfSeveral) return withDefault(whole, tooLarge);
  const makeAutomatic = curl("PATCH", sessionPath(whole.name, "", { prediction }), { alpha: "auto" });
  return [`${tooLarge} Make them automatic, and ${resetting}:`, makeAutomatic, reset];
}

/** A session's algorithm cannot change, so this makes another beside it. */
function withDefault({ name, config, predictions }, reason) {
  const twin = name.slice(0, LONGEST_NAME - SUFFIX.length) + SUFFIX;
  const { features, encoder, index_base, theta0 } = config;
  const learning = predictions ? { predictions: mended(config.predictions, predictions) } : untuned(config);
  const settings = { features, encoder, index_base: index_base || undefined, ...learning, theta0 };
  const advice = `${reason} The default algorithm needs no steps. Create ${twin} with it, and send the data there:`;
  return [advice, curl("PUT", sessionPath(twin), settings)];
}

const untuned = ({ gamma, eta, theta0 }) => ({ gamma, eta: eta ? "auto" : undefined, theta0 });

/** Predictions whose settings differed may get different rho, so a policy label keeps them apart. */
function mended(listed, predictions) {
  const labels = new Map();
  return listed.map(({ name, ...settings }, place) => {
    if (predictions[place].status !== "diverged") return { name, ...settings };
    const group = JSON.stringify(settings);
    if (!labels.has(group)) labels.set(group, name);
    return { name, ...untuned(settings), policy: labels.get(group) };
  });
}
