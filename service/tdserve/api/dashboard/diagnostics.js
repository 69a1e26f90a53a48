// What the learner made of its data. A count that cannot apply to the session is left out, and errors are on the curve.

import { formatCount, formatNumber } from "./format.js";
import { isDefault, isOffPolicy } from "./measures.js";
import { byId, showFacts } from "./page.js";

const CHANGES_KEPT = 16; // by the server

export function showDiagnostics({ session, settings, diagnostics }) {
  const { config, episodes } = session;
  const { changes, rho_mean, rho_max, forgotten_streams } = diagnostics;
  const count = (field, label, explanation) =>
    field in diagnostics && [label, formatCount(diagnostics[field]), explanation];
  const offPolicy = isOffPolicy(diagnostics);
  const isScreened = config.signals || isDefault(settings) || diagnostics.set_aside > 0;
  const screened = config.signals ? "Readings of any signal" : "Observations and rewards";
  showFacts(byId("diagnostics"), [
    changes && ["Changes followed", countChanges(changes), listChanges(changes)],
    isScreened && count("set_aside", "Set aside", `${screened} taken for glitches, and not learned from`),
    count("jumps", "Jumps", "Sudden new levels, as when a meter is reset"),
    count("holes", "Holes", "Long gaps between the readings' times"),
    count("breaks", "Breaks", "Transitions that did not go on from the one before"),
    offPolicy && ["Mean rho", formatNumber(rho_mean), "Near 1 when the importance ratios are right"],
    offPolicy && ["Largest rho", formatNumber(rho_max), "Large ratios make learning noisy"],
    episodes > 0 && count("truncated", "Truncated episodes", "Episodes that were cut short"),
    config.encoder && count("clipped", "Clipped observations", "Those outside the encoder's bounds"),
    forgotten_streams > 0 && count("forgotten_streams", "Forgotten streams", "Dropped to make room for newer ones"),
  ]);
}

const countChanges = ({ length }) => `${length}${length >= CHANGES_KEPT ? " or more" : ""}`;

function listChanges(changes) {
  if (changes.length === 0) return "Times that newer data took over from older";
  return `Newer data began to take over at step ${changes.map(formatCount).join("; ")}`;
}
