// What a server without sessions shows.

import { sessionPath, token } from "./api.js";
import { curl, tdserve } from "./commands.js";
import { byId, setText } from "./page.js";

export function showWelcome() {
  byId("token-example").hidden = !token.get();
  setText(byId("simulate-example"), tdserve("simulate chain --steps 0 --rate 200"));
  const commands = [
    curl("PUT", sessionPath("first"), { features: ["left", "right"], gamma: 0.9 }),
    curl("POST", sessionPath("first", "/transitions"), { phi: [1, 0], reward: 1, phi_next: [0, 1] }),
  ];
  setText(byId("curl-example"), commands.join("\n"));
}
