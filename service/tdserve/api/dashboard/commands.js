// Shell commands for the reader to copy, aimed at this server as the browser reaches it. None holds the token.

import { token } from "./api.js";

const root = new URL(".", location.href).href;

export const quote = (word) => (/^[\w.:/@=-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export const tdserve = (words) => `tdserve ${words} --url ${quote(root.slice(0, -1))}`;

export function curl(method, path, body) {
  const authorization = token.get() ? ' -H "Authorization: Bearer $TDSERVE_TOKEN"' : "";
  const request = `curl${authorization} -X ${method} ${quote(root + path)}`;
  // A here-document has no limit on its length, and nothing in it is expanded.
  return body ? `${request} -d @- <<'END'\n${JSON.stringify(body)}\nEND` : request;
}
