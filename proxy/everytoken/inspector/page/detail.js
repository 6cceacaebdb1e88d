// One request: its figures, its story, its chart and its tokens.

import { Chart, MIN_SPAN_S } from "./chart.js";
import {
  NONE, ZONE, api, byId, count, duration, element, keyOf, moment, outcomeOf, plural, setText,
} from "./common.js";
import { Names } from "./names.js";
import { reasonOf } from "./reasons.js";
import { timelineOf } from "./timeline.js";
import { chipAt, clearTokens, drawTokens, isAtEnd, scrollToToken } from "./tokens.js";
import { aim, around } from "./view.js";
import { showNoStory, showStory } from "./why.js";

const PAGE_TOKENS = 2000;
const RETRY_MS = 10_000;
const STORY_EVERY_MS = 3000;
const TIMELINE_TIMEOUT_MS = 5000;
const ZOOM = 3;
const KIND_NAMES = {
  content: "answer",
  reasoning: "reasoning",
  tool: "tool call",
  silent: "silent",
};
const HINT = "Point at a token, or use ← →. S finds a stall. Drag, or press + and −, to zoom.";
const NO_IDS = "Not every token's id was given or kept, so there is no text.";
const UNREACHABLE = "the server does not answer";

let wantedKey = null;
let view = null;

const firstOf = (chunk) => view?.timeline.tokens[chunk?.first];
const chart = new Chart(byId("chart"), {
  onHover: (chunk) => mark(firstOf(chunk)),
  onPick: (chunk) => goTo(chunk?.first),
  onZoom: (zoom) => change({ zoom, page: 0 }),
});

/** The full key of the request on show, which an address may name by its id alone. */
export const shownKey = () => (view && view.key === wantedKey ? keyOf(view.record) : wantedKey);

export function forgetRequest() {
  wantedKey = view = null;
  setText(byId("placeholder"), "");
  byId("request").hidden = byId("its-period").hidden = true;
}

/** Called at every poll. An ended request is fetched once. */
export async function showRequest(key) {
  wantedKey = key;
  const isFinal = () => view?.key === key && view.record.outcome;
  if (isFinal()) {
    if (view.namesError) loadNames();
    return loadStory();
  }
  let record;
  try {
    const asked = view?.key === key ? keyOf(view.record) : key;
    record = await api(`timeline?${asked}`, { timeoutMs: TIMELINE_TIMEOUT_MS });
  } catch (error) {
    if (wantedKey !== key || (view?.key === key && !error.status)) return;
    const id = new URLSearchParams(key).get("request");
    forgetRequest();
    const text = error.status ? error.message : `Cannot show ${id}: ${UNREACHABLE}.`;
    setText(byId("placeholder"), text);
    wantedKey = key;
    return;
  }
  if (wantedKey !== key || isFinal()) return;
  if (view?.key === key) return grow(record);
  view = { key, names: new Names(), retryNamesAt: 0, storyAt: 0, follows: !record.outcome };
  showNoStory("Working out where its time went…");
  change({ record, choice: 0, zoom: null, page: 0 });
  loadStory();
  checkEngine();
}

/** More of an open request. The tokens follow it, unless the user has gone elsewhere. */
function grow(record) {
  const isOnLastPage = (view.page + 1) * PAGE_TOKENS >= view.zoomed.length;
  const isLooking = view.zoom || view.chosen !== undefined || !getSelection().isCollapsed;
  view.follows = isOnLastPage && isAtEnd() && !isLooking;
  change({ record });
  loadStory();
}

function change(changes) {
  if (!("record" in changes || "story" in changes)) view.follows = false;
  const pageBefore = view.page;
  Object.assign(view, changes);
  const { record, zoom } = view;
  view.timeline = timelineOf(record, view.choice, view.story);
  const inZoom = ({ chunk }) => !zoom || (chunk?.at >= zoom[0] && chunk.at <= zoom[1]);
  view.zoomed = view.timeline.tokens.filter(inZoom);
  if (view.follows) view.page = Math.max(0, Math.ceil(view.zoomed.length / PAGE_TOKENS) - 1);
  view.tokens = view.zoomed.slice(view.page * PAGE_TOKENS, (view.page + 1) * PAGE_TOKENS);

  setText(byId("placeholder"), "");
  byId("request").hidden = byId("its-period").hidden = false;
  byId("timing").hidden = !record.stream;
  byId("unzoom").hidden = !zoom;
  byId("above-tokens").hidden = !view.timeline.tokens.length;
  drawHeading();
  drawFigures();
  drawPages();
  chart.show(view.timeline, record.duration_s, zoom);
  if ("page" in changes || view.page !== pageBefore) clearTokens();
  drawPage(view.follows);
  loadNames();
}

async function loadNames() {
  const asked = view;
  const { tokens, timeline } = asked;
  if (!timeline.hasIds || !tokens.length) return;
  if (asked.loadingNames || Date.now() < asked.retryNamesAt) return;
  asked.loadingNames = true;
  try {
    await asked.names.fetch(timeline.tokens, tokens[0].position, tokens.at(-1).position + 1);
    asked.namesError = null;
  } catch (error) {
    asked.namesError = error.status ? error.message : UNREACHABLE;
    asked.retryNamesAt = Date.now() + RETRY_MS;
  }
  asked.loadingNames = false;
  if (view !== asked) return;
  drawPage(view.follows && isAtEnd());
  if (view.tokens !== tokens) loadNames();
}

/** Again and again, until it and all beside it have ended, and the engine's steps have come. */
function loadStory() {
  const asked = view;
  const isFinal = Boolean(asked.record.outcome);
  const isDue = Date.now() >= asked.storyAt || (isFinal && !asked.storyIsFinal);
  if (asked.loadingStory || !isDue) return;
  Object.assign(asked, { loadingStory: true, storyIsFinal: isFinal });
  const settle = (nextAt, draw) => {
    Object.assign(asked, { loadingStory: false, storyAt: nextAt });
    if (view === asked) draw();
  };
  api(`story?${keyOf(asked.record)}`).then(
    (story) => {
      if (!story) return settle(Infinity, () => showNoStory("It is no longer held."));
      // The steps follow a request's end by a moment, so an inferred story is asked for once more.
      const isSettled = !story.has_open && (story.request.is_told || asked.wasSettled);
      asked.wasSettled = !story.has_open;
      settle(isSettled ? Infinity : Date.now() + STORY_EVERY_MS, () => {
        showStory(story);
        change({ story });
      });
    },
    (error) => {
      const text = error.status ? error.message : `It cannot be explained: ${UNREACHABLE}.`;
      settle(Date.now() + RETRY_MS, () => asked.story || showNoStory(text));
    },
  );
}

async function checkEngine() {
  const asked = view;
  const reply = await api("engine").catch(() => null);
  asked.engineChanged = reply?.changed_at > asked.record.started_at + asked.record.duration_s;
  if (view === asked) drawNotes();
}

function drawHeading() {
  const { record, choice } = view;
  setText(byId("request-id"), record.id);
  setText(byId("request-outcome"), outcomeOf(record));
  byId("request-outcome").className = `outcome ${outcomeOf(record)}`;
  const finish = record.choices[choice]?.finish_reason;
  const facts = [
    record.tenant && `tenant\u00a0${record.tenant}`,
    record.session && `session\u00a0${record.session}`,
    ...Object.entries(record.labels ?? {}).map(([name, value]) => `${name}=${value}`),
    record.model,
    record.endpoint,
    `arrived ${moment(record.started_at)} ${ZONE}`,
    record.engine_s != null && `${duration(record.engine_s)}\u00a0of the engine's time`,
    record.cached_tokens !== null && `${count(record.cached_tokens)}\u00a0cached`,
    record.status && `HTTP ${record.status}`,
    finish && `finish:\u00a0${finish}`,
  ];
  const apart = facts.filter(Boolean).flatMap((fact) => [" · ", element("bdi", "", fact)]);
  const line = element("p", "", ...apart.slice(1));
  if (line.textContent !== byId("request-facts").textContent) {
    byId("request-facts").replaceChildren(...line.childNodes);
  }
  aim(byId("its-period"), around(record.started_at, record.started_at + record.duration_s));

  const select = byId("choice");
  const labels = record.choices.map(({ index }) => `Choice ${index}`);
  if (select.textContent !== labels.join("")) {
    select.replaceChildren(...labels.map((label) => element("option", "", label)));
  }
  select.selectedIndex = choice;
  select.hidden = labels.length < 2;
  byId("download").hidden = !record.outcome;
}

function drawFigures() {
  const { record, timeline } = view;
  const figures = [
    ["First token", duration(record.ttft_s)],
    ["First answer", duration(record.first_answer_s)],
    ["TPOT", duration(record.choices[view.choice]?.tpot_s)],
    ["Duration", duration(record.duration_s)],
    ["Prompt", count(record.prompt_tokens)],
    ["Output", count(record.output_tokens)],
    ["Silent", record.count_source === "ids" ? count(record.silent_tokens) : NONE],
    ["Stalls", timeline.chunks.length && view.story ? count(timeline.stalls.length) : NONE],
  ];
  const tile = ([name, text]) =>
    element("div", "", element("dt", "", name), element("dd", "", text));
  byId("figures").replaceChildren(...figures.map(tile));
}

function drawNotes() {
  const { record, timeline, namesError, engineChanged } = view;
  const choice = record.choices[view.choice];
  const notes = [
    reasonOf(record),
    !record.stream && record.outcome === "ok" && "Not streamed, so its tokens have no times.",
    record.upload_s > 0.25 &&
      `Its client took ${duration(record.upload_s)} to send it. That wait is not the engine's.`,
    record.held_back_s > 0 &&
      `A slow client held this stream back for ${duration(record.held_back_s)}. ` +
        "That wait is not the engine's.",
    !timeline.hasIds && NO_IDS,
    choice?.output_tokens > 0 && !timeline.tokens.length && "Its tokens were not kept.",
    record.stream &&
      choice?.gaps_observed === false &&
      "The engine sent some tokens together, so no wait is a stall.",
    namesError && `Ids are shown in place of text: ${namesError}.`,
    engineChanged &&
      timeline.tokens.length > 0 &&
      "The engine has restarted since this request. If its tokenizer changed, this text is wrong.",
    record.misses > 0 && `${plural(record.misses, "event")} could not be measured.`,
  ].filter(Boolean);
  if (byId("notes").textContent === notes.join("")) return;
  byId("notes").replaceChildren(...notes.map((note) => element("li", "", note)));
}

function drawPages() {
  const [first, last] = [view.tokens[0], view.tokens.at(-1)].map((token) => token?.position + 1);
  const all = view.timeline.tokens.length;
  byId("pages").hidden = view.zoomed.length <= PAGE_TOKENS;
  byId("earlier").disabled = view.page === 0;
  byId("later").disabled = (view.page + 1) * PAGE_TOKENS >= view.zoomed.length;
  setText(byId("page-range"), `Tokens ${count(first)} to ${count(last)} of ${count(all)}`);
}

function drawPage(follow) {
  const { tokens, timeline, names, record } = view;
  for (const token of tokens) {
    token.text = names.textOf(timeline.tokens, token.position, Boolean(record.outcome));
  }
  const isUnnamed = view.namesError && tokens.every((token) => token.text === undefined);
  drawTokens(tokens, timeline, {
    follow,
    tailText: record.outcome ? "until the end" : "so far",
    noText: timeline.hasIds ? isUnnamed && `There is no text: ${view.namesError}.` : NO_IDS,
  });
  drawNotes();
  mark(timeline.tokens[view.marked]);
}

function describe({ position, id, text, chunk }) {
  return [
    `Token ${count(position + 1)}`,
    id !== undefined && `id ${id}`,
    text && `"${text}"`,
    chunk && KIND_NAMES[chunk.kind],
    chunk && `at ${duration(chunk.at)}`,
    chunk?.gap != null && `after a ${chunk.stall ? "stall" : "wait"} of ${duration(chunk.gap)}`,
    chunk?.size > 1 && `one of ${count(chunk.size)} in its chunk`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Marks the token under the pointer, or else the one that a click or the keys chose. */
function mark(pointed) {
  if (!view) return;
  const token = pointed ?? view.timeline.tokens[view.chosen];
  chipAt(view.marked)?.classList.remove("marked");
  view.marked = token?.position;
  chipAt(view.marked)?.classList.add("marked");
  chart.mark(token?.chunk);
  setText(byId("readout"), token ? describe(token) : view.timeline.chunks.length ? HINT : "");
  byId("readout").classList.toggle("muted", !token);
}

function goTo(position) {
  if (!view.timeline.tokens[position]) return;
  const place = () => view.zoomed.findIndex((token) => token.position === position);
  if (place() < 0) change({ zoom: null, page: 0 });
  const page = Math.floor(place() / PAGE_TOKENS);
  if (page !== view.page) change({ page });
  Object.assign(view, { chosen: position, follows: false });
  mark(null);
  scrollToToken(position);
}

/** Around the chosen token, or the middle. */
function zoomBy(factor) {
  const { record, timeline, chosen } = view;
  const [from, to] = view.zoom ?? [0, record.duration_s];
  const span = Math.max((to - from) / factor, MIN_SPAN_S);
  const middle = timeline.tokens[chosen]?.chunk?.at ?? (from + to) / 2;
  const start = Math.max(0, Math.min(middle - span / 2, record.duration_s - span));
  if (!timeline.chunks.length) return;
  change({ zoom: span < record.duration_s * 0.999 ? [start, start + span] : null, page: 0 });
  goTo(chosen);
}

function nextStall() {
  const last = view.timeline.tokens.length - 1;
  const stalls = view.timeline.stalls.map((stall) => stall.first ?? last);
  goTo(stalls.find((position) => position > (view.chosen ?? -1)) ?? stalls[0]);
}

const step = (by) => goTo(view.chosen === undefined ? view.tokens[0]?.position : view.chosen + by);
const KEYS = {
  ArrowRight: () => step(1),
  ArrowLeft: () => step(-1),
  Home: () => goTo(view.zoomed[0]?.position),
  End: () => goTo(view.zoomed.at(-1)?.position),
  s: nextStall,
  S: nextStall,
  "+": () => zoomBy(ZOOM),
  "=": () => zoomBy(ZOOM),
  "-": () => zoomBy(1 / ZOOM),
  Escape: () => {
    view.chosen = view.marked = undefined;
    change({ zoom: null, page: 0 });
  },
};

function onKey(event) {
  if (!(event.key in KEYS) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
}

/** From what the page holds, so that it works after the proxy has dropped the request. */
function save() {
  const link = element("a");
  link.href = URL.createObjectURL(new Blob([`${JSON.stringify(view.record)}\n`]));
  link.download = `${view.record.id.replace(/[^\w.+-]+/g, "_").replace(/^\./, "_")}.jsonl`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), RETRY_MS);
}

aim(byId("back"), { request: null });
for (const id of ["chart", "tokens"]) byId(id).addEventListener("keydown", onKey);
byId("tokens").addEventListener("pointermove", ({ target }) => {
  mark(view?.timeline.tokens[target.dataset.position]);
});
byId("tokens").addEventListener("pointerleave", () => mark(null));
byId("choice").addEventListener("change", ({ target }) => {
  change({ choice: target.selectedIndex, page: 0, chosen: undefined, marked: undefined });
});
byId("download").addEventListener("click", save);
byId("zoom").addEventListener("click", () => zoomBy(ZOOM));
byId("unzoom").addEventListener("click", () => {
  zoomBy(0);
  byId("zoom").focus();
});
byId("earlier").addEventListener("click", () => change({ page: view.page - 1 }));
byId("later").addEventListener("click", () => change({ page: view.page + 1 }));
