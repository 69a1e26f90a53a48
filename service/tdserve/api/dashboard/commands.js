// Shell commands for the reader to copy, aimed at this server as the browser reaches it. None holds the token.

import { token } from "./api.js";

const LONGEST_ARGUMENT = 8000; // characters; systems limit an argument, but not a here-document
const root = new URL(".", location.href).href;

export const quote = (word) => (/^[\w.:/@=-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export const tdserve = (words) => `tdserve ${words} --url ${quote(root.slice(0, -1))}`;

export function curl(method, path, body) {
  const authorization = token.get() ? ' -H "Authorization: Bearer $TDSERVE_TOKEN"' : "";
  const request = `curl${authorization} -X ${method} ${quote(root + path)}`;
  if (body === undefined) return request;
  const json = JSON.stringify(body);
  return json.length <= LONGEST_ARGUMENT
    ? `${request} \\\n  -d ${quote(json)}`
    : `${request} -d @- <<'END'\n${json}\nEND`;
}
