// Polls the proxy. The address's fragment names the request on show.

import { api, byId, count, setText } from "./common.js";
import { showPlaceholder, showRequest } from "./detail.js";
import { forgetNames } from "./names.js";
import { showRequests, showTiers } from "./overview.js";

const POLL_MS = 1000;

let run = "";
let endedCount = 0;
let ended = [];
let open = [];
let paused = false;

const selectedKey = () => String(new URLSearchParams(location.hash.slice(1)));

function draw() {
  const records = [...ended, ...open];
  const key = selectedKey();
  showRequests(records, key);
  if (key.startsWith("request=")) return showRequest(key);
  return showPlaceholder(
    records.length
      ? "Choose a request to see each of its tokens."
      : "No requests yet. Send one through the proxy and it shows here.",
  );
}

function setStatus(text, className) {
  setText(byId("status"), text);
  byId("status").className = className;
}

async function refresh() {
  const reply = await api(`requests?run=${run}&after=${endedCount}`).catch(() => null);
  if (paused) return;
  if (!reply) return setStatus("Proxy unreachable", "down");
  if (reply.run !== run) {
    ended = [];
    forgetNames();
  }
  ({ run, open, ended_count: endedCount } = reply);
  ended = [...ended, ...reply.ended].slice(-reply.kept_count);
  setStatus("Live", "live");
  setText(byId("counts"), `${count(reply.open_count)} open · ${count(endedCount)} ended`);
  showTiers(ended, reply.tiers);
  await draw();
}

async function poll() {
  try {
    if (!paused && !document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  setStatus(paused ? "Paused" : "Connecting", "");
});
for (const id of ["filter", "order"]) {
  byId(id).addEventListener("input", () => showRequests([...ended, ...open], selectedKey()));
}
addEventListener("hashchange", draw);
poll();
