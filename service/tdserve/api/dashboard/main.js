// Keeps the listing fresh, and draws the page from it and the address: the token form, the welcome, or the sessions.

import { amendAddress, readAddress } from "./address.js";
import { getAllSessions, NOT_ANSWERING, token } from "./api.js";
import { showDetail } from "./detail.js";
import { byId, setText } from "./page.js";
import { poll } from "./polling.js";
import { measureRates } from "./rates.js";
import { showSessions } from "./sessions.js";
import { showWelcome } from "./welcome.js";

let listing = null; // the last one: its sessions, their rates and its time
let stopListing = startListing();

function startListing() {
  return poll(() => getAllSessions(() => showTrouble(NOT_ANSWERING)), takeListing, takeFailure);
}

function takeListing(sessions) {
  listing = { sessions, rates: measureRates(sessions), time: new Date() };
  byId("offline").hidden = true;
  draw();
}

function takeFailure(error) {
  if (error.status === 401) askForToken();
  else showTrouble(error.message);
}

function showTrouble(reason) {
  const age = listing?.sessions.length ? ` This is how things stood at ${listing.time.toLocaleTimeString()}.` : "";
  setText(byId("offline"), `${reason}${age} Trying again…`);
  byId("offline").hidden = false;
  listing?.rates.clear();
  draw();
}

function draw() {
  if (listing === null) return;
  const { sessions, rates } = listing;
  showView(sessions.length > 0 ? "overview" : "welcome");
  if (sessions.length > 0 && !readAddress().session) amendAddress({ session: sessions[0].name });
  const selected = readAddress().session;
  document.title = selected ? `${selected} · tdserve` : "tdserve";
  showSessions(sessions, rates, selected);
  if (sessions.length === 0) showWelcome();
  else
    showDetail(
      selected,
      sessions.find(({ name }) => name === selected),
    );
}

function showView(view) {
  for (const id of ["starting", "login", "welcome", "overview"]) byId(id).hidden = id !== view;
}

function askForToken() {
  stopListing();
  listing = null;
  showView("login");
  setText(byId("totals"), "");
  byId("offline").hidden = true;
  byId("token-refused").hidden = !token.get();
  byId("token").select();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  stopListing();
  stopListing = startListing();
});

addEventListener("hashchange", draw);
addEventListener("redraw", draw);
