// One request: its figures, its chart and its tokens.

import { Chart } from "./chart.js";
import {
  NONE, api, byId, clock, count, duration, element, keyOf, outcomeOf, plural, setText,
} from "./common.js";
import { applyNames, fetchNames } from "./names.js";
import { timelineOf } from "./timeline.js";

const PAGE_TOKENS = 2000;
const RETRY_NAMES_MS = 10_000;
const KIND_NAMES = {
  content: "answer",
  reasoning: "reasoning",
  tool: "tool call",
  silent: "silent",
};
const HINT = "Point at a bar or a token for its details. Drag across the chart to zoom.";

let wantedKey = null;
let view = null;
let chips = new Map();
let marked = null;

const chart = new Chart(byId("chart"), {
  onHover: (chunk) => mark(view?.timeline.tokens[chunk?.first]),
  onZoom: (zoom) => change({ zoom, page: 0 }),
});

export function showPlaceholder(text) {
  wantedKey = view = null;
  setText(byId("placeholder"), text);
  byId("request").hidden = true;
}

/** Called at every poll. An ended request is fetched once. */
export async function showRequest(key) {
  wantedKey = key;
  const isFinal = () => view?.key === key && view.record.outcome;
  if (isFinal()) {
    if (view.namesError) loadNames();
    return;
  }
  let record;
  try {
    record = await api(`timeline?${key}`);
  } catch (error) {
    if (wantedKey === key && error.status) showPlaceholder(error.message);
    return;
  }
  if (wantedKey !== key || isFinal()) return;
  if (view?.key === key) return change({ record });
  view = { key, retryNamesAt: 0 };
  change({ record, choice: 0, zoom: null, page: 0 });
}

function change(changes) {
  Object.assign(view, changes);
  const { record, zoom } = view;
  view.timeline = timelineOf(record.choices[view.choice]);
  const inZoom = ({ chunk }) => !zoom || (chunk.at >= zoom[0] && chunk.at <= zoom[1]);
  const tokens = view.timeline.tokens.filter(inZoom);
  view.tokens = tokens.slice(view.page * PAGE_TOKENS, (view.page + 1) * PAGE_TOKENS);

  setText(byId("placeholder"), "");
  byId("request").hidden = false;
  byId("timing").hidden = !record.stream;
  byId("unzoom").hidden = !zoom;
  drawHeading();
  drawFigures();
  drawPages(tokens.length);
  chart.show(view.timeline, record.duration_s, zoom);
  drawTokens();
  if ("page" in changes) byId("tokens").scrollTop = 0;
  loadNames();
}

async function loadNames() {
  const asked = view;
  if (!asked.timeline.hasIds || asked.loadingNames || Date.now() < asked.retryNamesAt) return;
  const { tokens } = asked;
  asked.loadingNames = true;
  try {
    await fetchNames(tokens);
    asked.namesError = null;
  } catch (error) {
    asked.namesError = error.status ? error.message : "the proxy is unreachable";
    asked.retryNamesAt = Date.now() + RETRY_NAMES_MS;
  }
  asked.loadingNames = false;
  if (view !== asked) return;
  drawTokens();
  if (view.tokens !== tokens) loadNames();
}

function drawHeading() {
  const { record, choice } = view;
  setText(byId("request-id"), record.id);
  setText(byId("request-outcome"), outcomeOf(record));
  byId("request-outcome").className = `outcome ${outcomeOf(record)}`;
  const finish = record.choices[choice]?.finish_reason;
  const facts = [
    record.model,
    record.endpoint,
    `arrived ${clock(record.started_at)}`,
    record.status && `HTTP ${record.status}`,
    finish && `finish:\u00a0${finish}`,
  ];
  setText(byId("request-facts"), facts.filter(Boolean).join(" · "));

  const select = byId("choice");
  const labels = record.choices.map(({ index }) => `Choice ${index}`);
  if (select.textContent !== labels.join("")) {
    select.replaceChildren(...labels.map((label) => element("option", "", label)));
  }
  select.selectedIndex = choice;
  select.hidden = labels.length < 2;
  byId("download").hidden = !record.outcome;
  byId("download").href = `api/timeline?${keyOf(record)}`;
}

function drawFigures() {
  const { record, timeline } = view;
  const stalls = timeline.chunks.filter((chunk) => chunk.stall);
  const figures = [
    ["First token", duration(record.ttft_s)],
    ["First answer", duration(record.first_answer_s)],
    ["TPOT", duration(record.choices[view.choice]?.tpot_s)],
    ["Duration", duration(record.duration_s)],
    ["Prompt", count(record.prompt_tokens)],
    ["Output", count(record.output_tokens)],
    ["Silent", count(record.silent_tokens)],
    ["Stalls", timeline.chunks.length ? count(stalls.length) : NONE],
  ];
  const tile = ([name, text]) =>
    element("div", "", element("dt", "", name), element("dd", "", text));
  byId("figures").replaceChildren(...figures.map(tile));
}

function drawNotes() {
  const { record, timeline, namesError } = view;
  const notes = [
    !record.stream && record.outcome === "ok" && "Not streamed, so its tokens have no times.",
    record.held_back_s > 0 &&
      `A slow client held this stream back for ${duration(record.held_back_s)}. ` +
        "That wait is not the engine's.",
    !timeline.hasIds && "The engine did not give an id for every token, so there is no text.",
    namesError && `Ids are shown in place of text: ${namesError}.`,
    record.misses > 0 && `${plural(record.misses, "event")} could not be measured.`,
  ];
  byId("notes").replaceChildren(...notes.filter(Boolean).map((note) => element("li", "", note)));
}

function drawPages(total) {
  const [first, last] = [view.tokens[0], view.tokens.at(-1)].map((token) => token?.position + 1);
  const all = view.timeline.tokens.length;
  byId("pages").hidden = total <= PAGE_TOKENS;
  byId("earlier").disabled = view.page === 0;
  byId("later").disabled = (view.page + 1) * PAGE_TOKENS >= total;
  setText(byId("page-range"), `Tokens ${count(first)} to ${count(last)} of ${count(all)}`);
}

/** Characters that would be invisible, or would reorder their neighbours, are spelled out. */
function visible(text) {
  const spell = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/[\p{Cc}\p{Cf}]/gu, spell);
}

function drawTokens() {
  const { tokens, timeline } = view;
  applyNames(tokens);
  const nodes = document.createDocumentFragment();
  chips = new Map();
  for (const token of tokens) {
    const { chunk, text } = token;
    if (token.position === chunk?.first) {
      if (chunk.stall) nodes.append(element("span", "pause", `stall ${duration(chunk.gap)}`));
      if (chunk === timeline.answer && timeline.reasoning) {
        nodes.append(element("div", "boundary", `The answer begins at ${duration(chunk.at)}`));
      }
    }
    const label = text === undefined ? String(token.id ?? "·") : visible(text);
    const chip = element("span", `token ${chunk?.kind ?? "content"}`, label);
    chip.classList.toggle("unnamed", text === undefined);
    chip.dataset.position = token.position;
    chips.set(token.position, chip);
    nodes.append(chip);
    if (text?.endsWith("\n")) nodes.append(element("br"));
  }
  byId("tokens").replaceChildren(nodes);
  drawNotes();
  mark(byId("request").matches(":hover") ? timeline.tokens[marked?.position] : null);
}

function describe({ position, id, text, chunk }) {
  return [
    `Token ${count(position + 1)}`,
    id !== undefined && `id ${id}`,
    text && `"${visible(text)}"`,
    chunk && KIND_NAMES[chunk.kind],
    chunk && `at ${duration(chunk.at)}`,
    chunk?.gap != null && `after a ${chunk.stall ? "stall" : "wait"} of ${duration(chunk.gap)}`,
    chunk?.size > 1 && `one of ${count(chunk.size)} in its chunk`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function mark(token) {
  chips.get(marked?.position)?.classList.remove("marked");
  marked = token;
  chips.get(token?.position)?.classList.add("marked");
  chart.mark(token?.chunk);
  setText(byId("readout"), token ? describe(token) : view?.timeline.chunks.length ? HINT : "");
  byId("readout").classList.toggle("muted", !token);
}

byId("tokens").addEventListener("pointerover", ({ target }) => {
  mark(view.timeline.tokens[target.dataset.position]);
});
byId("tokens").addEventListener("pointerleave", () => mark(null));
byId("choice").addEventListener("change", ({ target }) => {
  change({ choice: target.selectedIndex, page: 0 });
});
byId("unzoom").addEventListener("click", () => change({ zoom: null, page: 0 }));
byId("earlier").addEventListener("click", () => change({ page: view.page - 1 }));
byId("later").addEventListener("click", () => change({ page: view.page + 1 }));
