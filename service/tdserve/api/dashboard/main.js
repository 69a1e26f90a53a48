// Decides what the page shows: the token form, the welcome, or the sessions with one of them selected.

import { getAllSessions, poll, token } from "./api.js";
import { watchSession } from "./detail.js";
import { byId, setText } from "./page.js";
import { withRates } from "./rates.js";
import { showSessions } from "./sessions.js";

let sessions = [];
let watchedName = null;
let stopWatching = () => {};
let stopListing = startListing();

function startListing() {
  return poll(getAllSessions, showListing, showFailure);
}

function showListing(listing) {
  sessions = withRates(listing);
  showView(sessions.length > 0 ? "overview" : "welcome");
  showExamples();
  followSelection();
}

function showFailure(error) {
  if (error.status === 401) {
    askForToken();
    return;
  }
  const reason = error.status ? `The server says: ${error.message}.` : "The server is not answering.";
  setText(byId("offline"), `${reason} Trying again…`);
  byId("offline").hidden = false;
}

function showView(view) {
  byId("offline").hidden = true;
  for (const id of ["login", "welcome", "overview"]) byId(id).hidden = id !== view;
}

/** The selected session is the one named after the address's #, or else the one that was first in the list. */
function followSelection() {
  const name = sessions.length > 0 ? location.hash.slice(1) || watchedName || sessions[0].name : null;
  showSessions(sessions, name);
  if (name === watchedName) return;
  stopWatching();
  watchedName = name;
  document.title = name ? `${name} · tdserve` : "tdserve";
  if (name) stopWatching = watchSession(name);
}

function askForToken() {
  stopListing();
  sessions = [];
  followSelection();
  showView("login");
  setText(byId("totals"), "");
  byId("token-refused").hidden = !token.get();
  byId("token").select();
}

function showExamples() {
  const url = new URL(".", location.href).href.replace(/\/$/, "");
  const setToken = token.get() ? "export TDSERVE_TOKEN=your-token\n" : "";
  const curl = token.get() ? 'curl -H "Authorization: Bearer $TDSERVE_TOKEN"' : "curl";
  setText(byId("simulate-example"), `${setToken}tdserve simulate chain --url ${url}`);
  setText(
    byId("curl-example"),
    `${curl} -X PUT ${url}/v1/sessions/first \\
  -d '{"features": ["left", "right"], "gamma": 0.9}'
${curl} ${url}/v1/sessions/first/transitions \\
  -d '{"phi": [1, 0], "reward": 1, "phi_next": [0, 1]}'`,
  );
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  stopListing();
  stopListing = startListing();
});

addEventListener("hashchange", followSelection);
