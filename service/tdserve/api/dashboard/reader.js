// What one card reads from the server. Until it has come, the card shows that it is loading and nothing else.

import { redraw, setText } from "./page.js";
import { pace } from "./polling.js";

const RETRY_MS = 1000;
const TIMEOUT_MS = 120_000; // weights may take a long solve

export class Reader {
  #card;
  #state = {};

  constructor(card) {
    this.#card = card;
  }

  /**
   * The latest result of `load(signal)` for this subject, if any. The page is redrawn when another comes.
   * A new `subject` drops the result, new `options` are read at once, and a new `version` is read after a rest.
   */
  read({ subject, version, options }, load) {
    if (subject !== this.#state.subject || options !== this.#state.options) {
      const result = subject === this.#state.subject ? this.#state.result : undefined;
      this.#state.request?.abort();
      this.#state = { subject, options, result, due: 0, restSince: pace() };
    }
    const state = this.#state;
    if (version !== state.version && !state.request && performance.now() >= state.due) refresh(state, version, load);
    const isEmpty = state.result === undefined;
    this.#card.classList.toggle("empty", isEmpty);
    this.#card.ariaBusy = String(isEmpty && !state.problem);
    setText(this.#card.querySelector(".waiting"), state.problem ?? (isEmpty ? "Loading…" : ""));
    return state.result;
  }
}

async function refresh(state, version, load) {
  const started = performance.now();
  state.request = new AbortController();
  try {
    const result = await load(AbortSignal.any([state.request.signal, AbortSignal.timeout(TIMEOUT_MS)]));
    Object.assign(state, { result, version, problem: null, due: performance.now() + state.restSince(started) });
  } catch (error) {
    Object.assign(state, { problem: error.message, due: performance.now() + RETRY_MS });
  }
  state.request = null;
  redraw();
}
