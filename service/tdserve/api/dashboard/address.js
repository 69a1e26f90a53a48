// The selection, which lives in the address alone: #SESSION?prediction=NAME&compare=NAME&compare=NAME

export function readAddress() {
  const [, session, query] = location.hash.match(/^#?([^?]*)(.*)$/);
  const given = new URLSearchParams(query);
  return { session, prediction: given.get("prediction") ?? undefined, compared: given.getAll("compare") };
}

export function addressOf({ session, prediction, compared = [] }) {
  const query = new URLSearchParams(prediction === undefined ? {} : { prediction });
  for (const name of compared) query.append("compare", name);
  return `#${session}${query.size > 0 ? "?" : ""}${query}`;
}

/** Change part of the selection, without a step in the browser's history. */
export function amendAddress(changes) {
  const address = addressOf({ ...readAddress(), ...changes });
  if (address !== location.hash) history.replaceState(null, "", address);
}
