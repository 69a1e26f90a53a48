// A random walk over five states, streamed over the WebSocket. Leaving on the right pays 1, on the left 0.
// Run it with `node random_walk.mjs`; Node 20 needs --experimental-websocket.

const STATES = 5;
const EPISODES = 5000;
const UNANSWERED = 64; // how many messages to send ahead of their replies

const server = (process.env.TDSERVE_URL ?? "http://127.0.0.1:8000").replace(/\/$/, "");
const token = process.env.TDSERVE_TOKEN;
const session = `${server}/v1/sessions/random-walk`;

async function request(method, url, body) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(url, { method, headers, body: JSON.stringify(body) });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.detail);
  return reply;
}

let seed = 1;
function random() {
  seed = (seed * 48271) % 2147483647;
  return seed / 2147483647;
}

function episode() {
  const transitions = [];
  for (let obs = 2, terminated = false; !terminated; ) {
    const next = obs + (random() < 0.5 ? -1 : 1);
    terminated = next < 0 || next === STATES;
    transitions.push(terminated ? { obs, reward: next < 0 ? 0 : 1, terminated } : { obs, reward: 0, obs_next: next });
    obs = next;
  }
  return transitions;
}

// One message for each episode. The socket closes only after the last reply, which says that everything is stored.
function streamEpisodes() {
  return new Promise((resolve, reject) => {
    const socket = new WebSocket(`${session.replace(/^http/, "ws")}/stream`, token ? ["bearer", token] : []);
    const stream = crypto.randomUUID();
    let sent = 0;
    let answered = 0;
    const sendAhead = () => {
      while (sent < EPISODES && sent - answered < UNANSWERED) {
        socket.send(JSON.stringify({ stream, seq: sent++, transitions: episode() }));
      }
    };
    socket.onopen = sendAhead;
    socket.onmessage = ({ data }) => {
      const reply = JSON.parse(data);
      if (reply.code) reject(new Error(reply.detail));
      else if (++answered === EPISODES) resolve(reply.steps);
      else return sendAhead();
      socket.close();
    };
    socket.onerror = socket.onclose = () => reject(new Error(`the socket closed after ${answered} replies`));
  });
}

await request("PUT", session, { gamma: 1, encoder: [{ type: "one_hot", size: STATES }] });
const steps = await streamEpisodes();
const states = [...Array(STATES).keys()];
const { values } = await request("POST", `${session}/predict`, { columns: { obs: states.map((state) => [state]) } });

console.log(`learned from ${steps} transitions\nstate  learned  exact`);
for (const state of states) {
  console.log(`    ${state}    ${values[state].toFixed(3)}  ${((state + 1) / (STATES + 1)).toFixed(3)}`);
}
