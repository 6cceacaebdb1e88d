// The table of tiers and the list of requests.

import {
  NONE, arrowsMoveWithin, byId, clock, count, day, duration, element, keepingFocus, keyOf,
  outcomeOf, percentile, plural, setText,
} from "./common.js";
import { reasonOf } from "./reasons.js";

const MAX_ROWS = 200;

const tpots = (record) => record.choices.map((choice) => choice.tpot_s).filter((s) => s !== null);
const worstTpot = (record) => (tpots(record).length ? Math.max(...tpots(record)) : null);
const waited = (record) => record.ttft_s ?? (record.stream ? record.duration_s : -1);

const ORDERS = {
  newest: (a, b) => !b.outcome - !a.outcome || b.started_at - a.started_at,
  duration: (a, b) => b.duration_s - a.duration_s,
  ttft: (a, b) => waited(b) - waited(a),
  tpot: (a, b) => (worstTpot(b) ?? -1) - (worstTpot(a) ?? -1),
};

function tierRow(name, records) {
  const ok = records.filter((record) => record.outcome === "ok");
  const ttfts = ok.map((record) => record.ttft_s).filter((s) => s !== null);
  const latencies = [ttfts, ok.flatMap(tpots)].flatMap((samples) =>
    [50, 99].map((percent) => duration(percentile(samples, percent))),
  );
  const cells = [name, count(ok.length), count(records.length - ok.length), ...latencies];
  return element("tr", "", ...cells.map((text) => element("td", "", text)));
}

export function showTiers(ended, tiers) {
  const groups = tiers
    .map((tier) => [tier, ended.filter((record) => record.tier === tier)])
    .filter(([, records]) => records.length);
  if (groups.length !== 1) groups.push(["All", ended]);
  const rows = groups.map(([name, records]) => tierRow(name, records));
  const body = byId("tiers").tBodies[0];
  if (body.textContent !== rows.map((row) => row.textContent).join("")) {
    body.replaceChildren(...rows);
  }
  setText(byId("tiers-window"), `over ${plural(ended.length, "request")}`);
}

// Rows are changed in place: a row that was replaced would lose a click, or the focus.
let rowsByKey = new Map();

function newRow(record) {
  const link = element("a", "", clock(record.started_at));
  link.href = `#${keyOf(record)}`;
  const row = element(
    "tr",
    "",
    element("td", "", link),
    element("td", "text", element("span")),
    ...["text muted wide", "wide", "wide", "", "", ""].map((classes) => element("td", classes)),
  );
  row.title = `${record.id}, ${day(record.started_at)}`;
  row.addEventListener("click", ({ target }) => target !== link && link.click());
  return row;
}

function fillRow(row, record) {
  const badge = row.cells[1].firstChild;
  badge.className = `outcome ${outcomeOf(record)}`;
  setText(badge, outcomeOf(record));
  badge.title = reasonOf(record) ?? "";
  const figures = [
    byId("tenant").hidden ? record.endpoint.replace(/^\/v1\//, "") : (record.tenant ?? NONE),
    count(record.prompt_tokens),
    count(record.output_tokens),
    duration(record.ttft_s),
    duration(worstTpot(record)),
    duration(record.duration_s),
  ];
  figures.forEach((text, position) => setText(row.cells[2 + position], text));
}

const unixOf = (id) => (byId(id).value ? new Date(byId(id).value).getTime() / 1000 : null);

/** The filters that are set, by the names that the server knows. */
export function filters() {
  const chosen = ["outcome", "tenant", "order"].map((id) => [id, byId(id).value]);
  const all = [...chosen, ["since", unixOf("since")], ["until", unixOf("until")]];
  return Object.fromEntries(all.filter(([, value]) => value));
}

function matches(record, words, { outcome, tenant, since, until }) {
  const { id, tier, endpoint, model, session, error } = record;
  const text = [id, outcomeOf(record), tier, endpoint, model, record.tenant, session, error];
  const hasFailed = record.outcome && record.outcome !== "ok";
  return (
    words.every((word) => text.join(" ").toLowerCase().includes(word)) &&
    (!outcome || (outcome === "not ok" ? hasFailed : outcome === outcomeOf(record))) &&
    (!tenant || tenant === record.tenant) &&
    (!since || record.started_at >= since) &&
    (!until || record.started_at < until)
  );
}

export function showTenants(tenants) {
  const select = byId("tenant");
  const chosen = select.value;
  const names = ["", ...[...new Set([...tenants, chosen])].filter(Boolean).sort()];
  if (names.join("\n") !== [...select.options].map((option) => option.value).join("\n")) {
    select.replaceChildren(...names.map((name) => new Option(name || "Any tenant", name)));
    select.value = chosen;
  }
  select.hidden = names.length < 2;
  setText(byId("whose"), select.hidden ? "Route" : "Tenant");
}

/** `unsent` is how many more pass the filters, of saved traces. */
export function showRequests(records, selectedKey, unsent) {
  const words = byId("filter").value.toLowerCase().split(" ");
  const chosen = filters();
  const found = records.filter((record) => matches(record, words, chosen));
  const rows = new Map();
  for (const record of found.sort(ORDERS[chosen.order]).slice(0, MAX_ROWS)) {
    const key = keyOf(record);
    const row = rowsByKey.get(key) ?? newRow(record);
    fillRow(row, record);
    row.classList.toggle("selected", key === selectedKey);
    rows.set(key, row);
  }
  const body = byId("requests").tBodies[0];
  keepingFocus(body, () => {
    for (const [key, row] of rowsByKey) if (!rows.has(key)) row.remove();
    [...rows.values()].forEach((row, position) => {
      if (body.rows[position] !== row) body.insertBefore(row, body.rows[position] ?? null);
    });
  });
  rowsByKey = rows;

  const isNarrowed = words.some(Boolean) || Object.keys(chosen).length > 1;
  const notes = [
    found.length > MAX_ROWS && `Showing ${MAX_ROWS} of ${count(found.length)}.`,
    !found.length && isNarrowed && "No request matches the filter.",
    unsent > 0 && `${count(unsent)} more are not loaded: narrow the time range or the tenant.`,
  ];
  setText(byId("list-note"), notes.filter(Boolean).join(" "));
}

arrowsMoveWithin(byId("requests").tBodies[0]);
