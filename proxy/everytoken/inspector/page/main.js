// Polls the server, and asks again for whatever the view or the server's news has outdated.

import { api, byId, count, moment, plural, setText } from "./common.js";
import { forgetRequest, showRequest, shownKey } from "./detail.js";
import { setLastHeld, showFilters, showTenants } from "./filters.js";
import { markSelected, showRequests, showTiers } from "./overview.js";
import { showAnalysis, showLatency, showNoAnalysis } from "./period.js";
import { queryOf, view } from "./view.js";

const POLL_MS = 1000;
const POLL_TIMEOUT_MS = 3000;
const ANALYSE_EVERY_MS = 4000;
const RETRY_MS = 5000;
const SAVED_TIMEOUT_MS = 600_000; // a month of traces takes minutes to explain
const FILTERS = ["since", "until", "tenant", "outcome", "search"];

let state = null;
let paused = false;
let isReachable = true;
const notes = { restart: "", engine: "", list: "" };

/** One of the server's topics. It asks one question at a time, and shows no outdated answer. */
class Feed {
  #shown = {};
  #isBusy = false;
  #dueAt = 0;

  constructor(topic, parts, { everyMs = 0, onReply, onError, onOutdated = () => {} }) {
    Object.assign(this, { topic, parts, everyMs, onReply, onError, onOutdated });
  }

  get #wanted() {
    const { run, ended_count: ended, frame_count: frames, open_count: open, now } = state;
    const query = queryOf(...this.parts);
    return { query, subject: `${run} ${query}`, news: `${ended} ${frames} ${open && now}` };
  }

  async update() {
    const { query, subject, news } = this.#wanted;
    const isSame = subject === this.#shown.subject;
    if (!isSame) this.onOutdated();
    if (this.#isBusy || (isSame && (news === this.#shown.news || Date.now() < this.#dueAt))) return;
    this.#isBusy = true;
    const timeoutMs = state.saved ? SAVED_TIMEOUT_MS : undefined;
    const asking = api(`${this.topic}?${query}`, { timeoutMs });
    const { reply, error } = await asking.then((reply) => ({ reply }), (error) => ({ error }));
    this.#isBusy = false;
    if (subject !== this.#wanted.subject) {
      this.#shown = {};
      return this.update();
    }
    this.#shown = { subject, news: error ? null : news };
    this.#dueAt = Date.now() + (error ? RETRY_MS : this.everyMs);
    if (error) this.onError(error.status ? error.message : "The server does not answer.");
    else this.onReply(reply);
  }
}

const list = new Feed("requests", [...FILTERS, "order", "skip"], {
  onReply(reply) {
    if (reply.held) setLastHeld(reply.held[1]);
    showTenants(reply.tenants);
    showTiers(reply);
    showRequests(reply, state.unlisted_count);
    markSelected(shownKey());
    showLatency(reply, state);
    note("list", "");
  },
  onError: (message) => note("list", `The list and its figures are out of date. ${message}`),
});
const period = new Feed("period", FILTERS, {
  everyMs: ANALYSE_EVERY_MS,
  onReply: showAnalysis,
  onError: showNoAnalysis,
  onOutdated: () => showNoAnalysis("Working out who held up whom…"),
});

function note(name, text) {
  notes[name] = text;
  setText(byId("notice"), Object.values(notes).filter(Boolean).join(" "));
}

function setStatus(text, className) {
  setText(byId("status"), text);
  byId("status").className = className;
  document.body.classList.toggle("frozen", paused || !isReachable);
  document.body.classList.toggle("unreachable", !isReachable);
}

function showState({ saved, engine, open_count: open, ended_count: ended }) {
  byId("pause").hidden = Boolean(saved);
  if (saved) setStatus("Saved traces", "");
  else if (engine?.trouble) setStatus("Engine down", "down");
  else setStatus("Live", "live");
  note("engine", engine?.trouble ? `No engine: ${engine.trouble}.` : "");
  const live = [`${count(open)} open`, `${count(ended)} ended`];
  setText(byId("counts"), (saved ? [saved, plural(ended, "request")] : live).join(" · "));
}

async function draw() {
  const { request } = view();
  byId("period").hidden = Boolean(request);
  byId("detail").hidden = !request;
  if (!request) forgetRequest();
  if (state) list.update().then(() => view().request || period.update());
  const showing = request && showRequest(request);
  markSelected(shownKey());
  await showing;
  markSelected(shownKey());
}

async function refresh() {
  const reply = await api("state", { timeoutMs: state ? POLL_TIMEOUT_MS : undefined }).catch(
    () => null,
  );
  if (paused) return;
  isReachable = Boolean(reply);
  if (!reply) {
    note("engine", state ? "The server does not answer. This is what it last said." : "");
    return setStatus(state?.saved ? "Server stopped" : "Proxy unreachable", "down");
  }
  if (state && reply.run !== state.run) {
    const hasRestarted = !reply.saved && reply.started_at !== state.started_at;
    const restart = `The proxy restarted at ${moment(reply.started_at)}, and forgot all before.`;
    if (reply.saved) note("restart", "The inspector was started again, and these are its traces.");
    if (hasRestarted) note("restart", restart);
    else forgetRequest(); // other traces, or a purge
  }
  state = reply;
  showState(state);
  await draw();
}

async function poll() {
  try {
    if (!paused && !document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

let addressed = view().request;

/** In a narrow window the list lies below whatever it opens. */
async function follow() {
  showFilters();
  const isOther = addressed !== (addressed = view().request);
  await draw();
  if (!isOther) return;
  const pane = byId(addressed ? "detail" : "period");
  pane.scrollTop = 0;
  if (pane.getBoundingClientRect().top < 0 || pane.offsetWidth > innerWidth * 0.9) {
    pane.scrollIntoView();
  }
  if (!document.activeElement.checkVisibility() || document.activeElement === document.body) {
    pane.focus({ preventScroll: true });
  }
}

byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  setStatus(paused ? "Paused" : "Connecting", "");
});
addEventListener("hashchange", follow);
showFilters();
poll();
