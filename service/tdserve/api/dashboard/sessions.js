// The list of sessions and its filters. Only the first matches are on the page, however many there are.

import { byId, formatCount, formatRate, plural, setStatus, setText, showRows } from "./page.js";

const ROWS_AT_ONCE = 100;
let rowLimit = ROWS_AT_ONCE;
let sessions = [];
let selectedName = null;

export function showSessions(all, selected) {
  sessions = all;
  selectedName = selected;
  for (const option of byId("status-filter").options) {
    setText(option, `${option.value || "all"} (${formatCount(withStatus(option.value).length)})`);
  }
  const rate = sessions.reduce((sum, session) => sum + session.rate, 0);
  const diverged = withStatus("diverged").length;
  const totals = [
    plural(sessions.length, "session"),
    rate && formatRate(rate),
    diverged && `${formatCount(diverged)} diverged`,
  ];
  setText(byId("totals"), totals.filter(Boolean).join(" · "));
  showMatches();
}

function withStatus(status) {
  return status ? sessions.filter((session) => session.status === status) : sessions;
}

function showMatches() {
  const text = byId("name-filter").value.trim().toLowerCase();
  const matches = withStatus(byId("status-filter").value).filter(({ name }) => name.toLowerCase().includes(text));
  showRows(byId("sessions"), "session-row", matches.slice(0, rowLimit), fillRow);
  byId("no-match").hidden = matches.length > 0;
  byId("more").hidden = matches.length <= rowLimit;
  setText(byId("more"), `Show more (${formatCount(matches.length - rowLimit)} left)`);
}

function fillRow(row, { name, status, config, steps, rate }) {
  row.href = `#${name}`;
  row.title = name;
  row.ariaCurrent = String(name === selectedName);
  setText(row.querySelector(".name"), name);
  setStatus(row.querySelector(".status"), status);
  setText(row.querySelector(".progress"), `${config.algorithm} · ${plural(steps, "step")}`);
  setText(row.querySelector(".rate"), formatRate(rate));
}

for (const filter of [byId("name-filter"), byId("status-filter")]) {
  filter.addEventListener("input", () => {
    rowLimit = ROWS_AT_ONCE;
    showMatches();
  });
}

byId("more").addEventListener("click", () => {
  rowLimit += ROWS_AT_ONCE;
  showMatches();
});
