// Polls the proxy, or loads saved traces. The address's fragment names the request on show.

import { addressedKey, api, byId, clock, count, plural, setText } from "./common.js";
import { showPlaceholder, showRequest, shownKey } from "./detail.js";
import { filters, showRequests, showTenants, showTiers } from "./overview.js";

const POLL_MS = 1000;
const POLL_TIMEOUT_MS = 3000;

let state = { run: "", ended_count: 0, ended: [], open: [] };
let paused = false;
let loadedQuery = null; // of saved traces, which are asked for again only when a filter changes
let restartNote = "";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function firstCommand({ url, engine }) {
  const messages = [{ role: "user", content: "Say hi." }];
  const body = { model: engine?.model ?? "MODEL", stream: true, max_tokens: 64, messages };
  const target = `${url}/v1/chat/completions -H 'Content-Type: application/json'`;
  return url ? `curl -N ${target} \\\n  -d ${quoted(JSON.stringify(body))}` : "";
}

function drawList() {
  const records = [...state.ended, ...state.open];
  showTenants(state.saved?.tenants ?? records.map((record) => record.tenant));
  showRequests(records, shownKey(), state.saved?.matching - records.length);
}

async function draw() {
  const key = addressedKey();
  let showing;
  if (key) showing = showRequest(key);
  else if (state.ended_count || state.open.length) {
    showPlaceholder("Choose a request to see where its time went, and each of its tokens.");
  } else showPlaceholder("No requests yet. Send one through the proxy:", firstCommand(state));
  drawList();
  await showing;
  if (key && key !== shownKey()) drawList();
}

function setStatus(text, className, trouble = "") {
  setText(byId("status"), text);
  byId("status").className = className;
  setText(byId("notice"), [trouble, restartNote].filter(Boolean).join(" "));
}

function showState({ saved, engine, open_count: open, ended_count: ended }) {
  byId("pause").hidden = Boolean(saved);
  if (saved) setStatus("Saved traces", "");
  else if (engine?.trouble) setStatus("Engine down", "down", `No engine: ${engine.trouble}.`);
  else setStatus("Live", "live");
  const counts = saved ? [saved.name, plural(ended, "request")] : [`${count(open)} open`];
  setText(byId("counts"), [...counts, ...(saved ? [] : [`${count(ended)} ended`])].join(" · "));
}

async function refresh() {
  const chosen = String(new URLSearchParams(filters()));
  if (state.saved && chosen === loadedQuery) return draw();
  const path = `requests?run=${state.run}&after=${state.ended_count}&${chosen}`;
  const timeoutMs = state.run && !state.saved ? POLL_TIMEOUT_MS : undefined;
  const reply = await api(path, { timeoutMs }).catch((error) => ({ error }));
  if (paused) return;
  if (reply.error) {
    const text = state.saved ? "Not loaded" : "Proxy unreachable";
    return setStatus(text, "down", reply.error.status ? reply.error.message : "");
  }
  const goesOn = reply.run === state.run && !reply.saved;
  if (state.run && !reply.saved && reply.started_at !== state.started_at) {
    restartNote = `The proxy restarted at ${clock(reply.started_at)}, and forgot earlier requests.`;
  }
  const ended = goesOn ? [...state.ended, ...reply.ended].slice(-reply.kept_count) : reply.ended;
  state = { ...reply, ended };
  loadedQuery = chosen;
  showState(state);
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

/** In a narrow window the request lies below the list. */
async function open() {
  await draw();
  const detail = byId("detail");
  const isBelow = detail.getBoundingClientRect().top > byId("list").getBoundingClientRect().top;
  if (addressedKey() && isBelow) detail.scrollIntoView();
  detail.scrollTop = 0;
}

byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  setStatus(paused ? "Paused" : "Connecting", "");
});
for (const id of ["filter", "order", "outcome", "tenant", "since", "until"]) {
  byId(id).addEventListener("input", drawList);
}
addEventListener("hashchange", open);
poll().then(() => addressedKey() && open());
