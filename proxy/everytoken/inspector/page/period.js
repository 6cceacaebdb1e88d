// A period: its chart, who hurt whom in it, and its incidents.

import {
  byId, count, duration, element, jointNote, keepingFocus, moment, nameOf, partyOf, plural,
  setText, visible,
} from "./common.js";
import { TimeChart } from "./timechart.js";
import { around, go, linkTo, linkToRequest, rounded, view } from "./view.js";

const COLOURS = ["stall", "silent", "reasoning", "rose"];
const HINT = "Drag across the chart to choose a period. Point at anything to read it.";
const LEAST_SPAN_S = 0.01;
const ZOOM = 3;

let listing = null;
let analysis = null;
let drawn = ""; // the analysis, as far as it is text
const colours = new Map(); // a culprit keeps its colour from one period to the next

const chart = new TimeChart(byId("time-chart"), {
  colourOf: (tenant) => colours.get(tenant),
  onReadout: (text) => {
    setText(byId("time-readout"), text || HINT);
    byId("time-readout").classList.toggle("muted", !text);
  },
  onPeriod: (since, until) => until - since >= LEAST_SPAN_S && go(rounded(since, until)),
  onIncident: ({ start, end }) => go(around(start, end)),
});

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function firstCommand({ url, engine }) {
  const messages = [{ role: "user", content: "Say hi." }];
  const body = { model: engine?.model ?? "MODEL", stream: true, max_tokens: 64, messages };
  const target = `${url}/v1/chat/completions -H 'Content-Type: application/json'`;
  return url ? `curl -N ${target} \\\n  -d ${quoted(JSON.stringify(body))}` : "";
}

export function showLatency(reply, state) {
  listing = reply;
  const { held, span } = reply;
  byId("welcome").hidden = Boolean(held);
  byId("period-body").hidden = !held;
  if (!held) {
    const command = firstCommand(state);
    if (byId("command").textContent !== command) byId("command").textContent = command;
    return;
  }
  const isWhole = view().since === null && view().until === null;
  const range = ([from, to]) => `${moment(from)} to ${moment(to, from)}`;
  const kept = state.has_forgotten ? `the last ${plural(reply.held_count, "request")}, ` : "";
  const holder = state.saved ? "The traces run" : `The proxy holds ${kept || "requests "}`.trim();
  const rest = state.has_forgotten ? " “everytoken inspect” opens earlier ones." : "";
  setText(byId("period-range"), range(span));
  setText(byId("held"), isWhole && !kept ? "" : `${holder} from ${range(held)}.${rest}`);
  for (const id of ["zoom-out", "whole"]) byId(id).ariaDisabled = isWhole;
  chart.show(listing, analysis);
}

/** The tenant of a party, which is null for requests that have none. */
const tenantOf = ({ tenant, label }) => (label === "no tenant" ? null : tenant);

function bar(seconds, mostS, tenant) {
  const filled = element("span");
  filled.style.width = `${(100 * seconds) / mostS}%`;
  filled.style.background = `var(--${colours.get(tenant) ?? "tool"})`;
  return [element("span", "bar", filled), element("span", "cost", duration(seconds))];
}

function pairRow({ culprit, victim, seconds }, _, pairs) {
  const mostS = Math.max(...pairs.map((pair) => pair.seconds));
  const isOwn = JSON.stringify(culprit) === JSON.stringify(victim);
  const whom = isOwn ? element("i", "muted", "itself") : partyOf(victim);
  const who = element("span", "who", partyOf(culprit), element("span", "arrow", " → "), whom);
  return element("li", "", who, ...bar(seconds, mostS, tenantOf(culprit)));
}

function culpritRow({ request, seconds }, _, [worst]) {
  const { prompt_tokens: prompt, read_tokens: read, unread_tokens: unread, sequences } = request;
  let size = prompt === null ? "" : `${count(prompt)} tokens`;
  if (read !== null && (unread || sequences > 1)) size = `${count(read)} tokens read`;
  const who = nameOf(request);
  who.append(element("span", "muted size", size));
  const link = linkToRequest(request, who, ...bar(seconds, worst.seconds, request.tenant));
  link.title = visible(request.id);
  return element("li", "", link);
}

function incidentRow({ started_at: at, seconds, summary }) {
  const when = linkTo(around(at, at + seconds), moment(at));
  return element("li", "", when, element("span", "", summary));
}

function headline({ ran, delay_s: delayS, cannot_tell: doubts, marks, untimed }) {
  if (!ran) return "No request that matches ran in this period.";
  const requests = `${plural(ran, "request")} that ran in this period`;
  if (delayS >= 0.005) return `The ${requests} lost ${duration(delayS)} in it to other requests.`;
  const isSure = !doubts.length && !marks.length && !untimed;
  return `${isSure ? "No other request held up" : "No culprit is known for"} the ${requests}.`;
}

function method({ ran, told, untimed, lanes, more_lanes: moreLanes, marks, incident_count: all }) {
  const inferred = "inferred from token times";
  const notes = [
    told === ran && "Blame is from the engine's own steps.",
    told > 0 &&
      told < ran &&
      `Blame is from the engine's steps for ${count(told)}, and ${inferred} for the rest.`,
    !told && `Blame is ${inferred}${lanes.length ? "" : ", for want of the engine's steps"}.`,
    untimed > 0 && `The token times of ${count(untimed)} are gone, and their stalls with them.`,
    marks.length < all && `The chart marks ${count(marks.length)} of the worst incidents.`,
    moreLanes > 0 && `It leaves out the steps of ${plural(moreLanes, "more engine")}.`,
  ];
  return ran ? notes.filter(Boolean).join(" ") : "";
}

function fill(id, rows, more = "") {
  const list = byId(id);
  const last = more ? [element("li", "muted", more)] : [];
  keepingFocus(list, () => list.replaceChildren(...rows, ...last));
  list.parentElement.hidden = !rows.length;
}

/** The tenants that caused the worst incidents get a colour each. */
function showColours({ marks, lanes }) {
  const causing = marks.filter(({ kind, tenant }) => kind === "prefill" || tenant !== null);
  const tenants = [...new Set(causing.map(({ tenant }) => tenant))].filter((name) => name !== null);
  for (const tenant of tenants.slice(0, COLOURS.length).filter((name) => !colours.has(name))) {
    const spare = [...colours.keys()].find((name) => !tenants.includes(name));
    const colour = COLOURS[colours.size] ?? colours.get(spare);
    if (colours.size === COLOURS.length) colours.delete(spare);
    if (colour) colours.set(tenant, colour);
  }
  const entry = (colour, ...words) => {
    const item = element("li", "", ...words);
    item.style.setProperty("--kind", `var(--${colour})`);
    return item;
  };
  const readers = lanes.flatMap(({ blocks }) => blocks.map(({ reader }) => reader?.tenant));
  const seen = [...colours].filter(([name]) => tenants.includes(name) || readers.includes(name));
  const hasFreezes = lanes.length || marks.length > causing.length;
  const entries = [
    ...seen.map(([tenant, colour]) => entry(colour, partyOf({ tenant }))),
    (lanes.length || causing.length) && entry("tool", seen.length ? "others' prompts" : "prompts"),
    lanes.length && element("li", "content pale", "decoding"),
    hasFreezes && entry("muted", "no known culprit"),
  ];
  byId("steps-legend").replaceChildren(...entries.filter(Boolean));
}

/** An option is never broken across lines. */
function sentenceRow(sentence) {
  const words = sentence.split(/(--[a-z][a-z-]+)/);
  return element("li", "", ...words.map((word, n) => (n % 2 ? element("code", "", word) : word)));
}

export function showAnalysis(reply) {
  if (!reply) return showNoAnalysis("");
  analysis = reply;
  showColours(reply);
  if (listing?.held) chart.show(listing, analysis);
  byId("findings").hidden = false;
  setText(byId("headline"), headline(reply));
  byId("headline").className = "";
  const known = reply.pairs.filter(({ victim }) => victim.label !== "any tenant");
  const joint = jointNote([...known, { seconds: reply.more_pairs_s }], reply.delay_s);
  setText(byId("method"), `${method(reply)} ${joint}`.trim());
  const text = JSON.stringify({ ...reply, lanes: null, ran: null, told: null });
  if (drawn === (drawn = text)) return;
  const { pairs, more_pairs: morePairs, more_incidents: moreIncidents } = reply;
  const hasNames = pairs.some((pair) => tenantOf(pair.culprit) !== null || pair.victim.tenant);
  const rest = `${plural(morePairs, "more pair")}: ${duration(reply.more_pairs_s)}`;
  fill("pairs", hasNames ? pairs.map(pairRow) : [], morePairs ? rest : "");
  fill("culprits", reply.culprits.map(culpritRow));
  const others = moreIncidents && plural(moreIncidents, "more incident");
  fill("incidents", reply.incidents.map(incidentRow), others);
  fill("advice", reply.next_steps.map(sentenceRow));
  fill("doubts", [...reply.cannot_tell, ...reply.warnings].map(sentenceRow));
}

/** The chart keeps its marks and steps meanwhile, which are true of any view. */
export function showNoAnalysis(text) {
  byId("findings").hidden = true;
  setText(byId("headline"), text);
  byId("headline").className = "muted";
  setText(byId("method"), "");
}

/** Scales the period about its middle, and moves it by a share of its length. */
function move(factor, shift = 0) {
  const [from, to] = [view().since ?? listing.span[0], view().until ?? listing.span[1]];
  const halfS = Math.max((to - from) * factor, LEAST_SPAN_S) / 2;
  const middle = (from + to) / 2 + shift * (to - from);
  const [since, until] = [middle - halfS, middle + halfS];
  const isAll = since <= listing.held[0] && until >= listing.held[1];
  go(isAll ? { since: null, until: null } : rounded(since, until));
}

const showAll = () => go({ since: null, until: null });
const KEYS = {
  ArrowLeft: () => move(1, -0.5),
  ArrowRight: () => move(1, 0.5),
  "+": () => move(1 / ZOOM),
  "=": () => move(1 / ZOOM),
  "-": () => move(ZOOM),
  Escape: showAll,
};

byId("time-chart").addEventListener("keydown", (event) => {
  if (!(event.key in KEYS) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
});
byId("zoom-out").addEventListener("click", () => move(ZOOM));
byId("whole").addEventListener("click", showAll);
setText(byId("time-readout"), HINT);
