// The list of sessions and its filters. Only the first matches are on the page, however many there are.

import { addressOf } from "./address.js";
import { formatCount, formatRate, plural } from "./format.js";
import { byId, redraw, setStatus, setText, showRows } from "./page.js";

const ROWS_AT_ONCE = 100;
const list = byId("sessions");
let rowLimit = ROWS_AT_ONCE;
let revealed = null;

export function showSessions(sessions, rates, selected) {
  const withStatus = (status) => sessions.filter((session) => !status || session.status === status);
  for (const option of byId("status-filter").options) {
    setText(option, `${option.value || "all"} (${formatCount(withStatus(option.value).length)})`);
  }
  showTotals(sessions.length, withStatus("diverged").length, rates);

  const text = byId("name-filter").value.trim().toLowerCase();
  const matches = withStatus(byId("status-filter").value).filter(({ name }) => name.toLowerCase().includes(text));
  showRows(list, "session-row", matches.slice(0, rowLimit), (row, { name, status, config, steps }) => {
    row.href = addressOf({ session: name });
    row.ariaCurrent = String(name === selected);
    setText(row.querySelector(".name"), name);
    setStatus(row.querySelector(".status"), status);
    setText(row.querySelector(".progress"), `${kindOf(config)} · ${plural(steps, "step")}`);
    setText(row.querySelector(".rate"), formatRate(rates.get(name)));
  });
  placeTabStop();
  if (selected !== revealed) reveal(list.querySelector("[aria-current=true]"));
  revealed = selected;
  byId("no-match").hidden = matches.length > 0;
  byId("more").hidden = matches.length <= rowLimit;
  setText(byId("more"), `Show more (${formatCount(matches.length - rowLimit)} left)`);
}

function showTotals(count, diverged, rates) {
  const rate = [...rates.values()].reduce((sum, each) => sum + each, 0);
  const totals = [plural(count, "session"), rate && formatRate(rate), diverged && `${formatCount(diverged)} diverged`];
  setText(byId("totals"), totals.filter(Boolean).join(" · "));
}

function kindOf({ signals, predictions, algorithm }) {
  if (signals) return plural(signals, "signal");
  return predictions ? plural(predictions, "prediction") : algorithm;
}

/** Scroll the list alone, and not the page, to a row that is out of sight. */
function reveal(row) {
  if (!row) return;
  const [inner, outer] = [row.getBoundingClientRect(), list.getBoundingClientRect()];
  list.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
}

/** The list is one stop for Tab, so that the selected session is never a hundred stops away. */
function placeTabStop() {
  const stop = list.querySelector(":focus") ?? list.querySelector("[aria-current=true]") ?? list.firstElementChild;
  for (const row of list.children) row.tabIndex = row === stop ? 0 : -1;
}

list.addEventListener("focusin", placeTabStop);

list.addEventListener("keydown", (event) => {
  const next = {
    ArrowDown: event.target.nextElementSibling,
    ArrowUp: event.target.previousElementSibling,
    Home: list.firstElementChild,
    End: list.lastElementChild,
  }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
});

// Choosing a session leads to it, which on a phone is below the list.
list.addEventListener("click", (event) => {
  const row = event.target.closest("a");
  if (!row || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  location.hash = row.hash;
  redraw();
  byId("name").focus();
});

for (const filter of [byId("name-filter"), byId("status-filter")]) {
  filter.addEventListener("input", () => {
    rowLimit = ROWS_AT_ONCE;
    list.scrollTop = 0;
    redraw();
  });
}

byId("more").addEventListener("click", () => {
  const firstNew = rowLimit;
  rowLimit += ROWS_AT_ONCE;
  redraw();
  list.children[firstNew].focus();
});
