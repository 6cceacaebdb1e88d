// The table of tiers and the list of requests.

import {
  byId, clock, count, duration, element, keyOf, outcomeOf, percentile, plural, setText,
} from "./common.js";

const MAX_ROWS = 200;

const tpots = (record) => record.choices.map((choice) => choice.tpot_s).filter((s) => s !== null);
const worstTpot = (record) => (tpots(record).length ? Math.max(...tpots(record)) : null);
const waited = (record) => record.ttft_s ?? (record.stream ? record.duration_s : -1);

const ORDERS = {
  newest: (a, b) => !b.outcome - !a.outcome || b.started_at - a.started_at,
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
  setText(byId("tiers-window"), `last ${plural(ended.length, "request")}`);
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
    element("td", "text muted", record.endpoint.replace(/^\/v1\//, "")),
    ...Array.from({ length: 4 }, () => element("td")),
  );
  row.title = record.id;
  row.addEventListener("click", ({ target }) => target !== link && link.click());
  return row;
}

function fillRow(row, record) {
  const badge = row.cells[1].firstChild;
  badge.className = `outcome ${outcomeOf(record)}`;
  setText(badge, outcomeOf(record));
  const figures = [
    count(record.prompt_tokens),
    count(record.output_tokens),
    duration(record.ttft_s),
    duration(worstTpot(record)),
  ];
  figures.forEach((text, position) => setText(row.cells[3 + position], text));
}

function matches(record, words) {
  const fields = [record.id, outcomeOf(record), record.tier, record.endpoint, record.model];
  const text = fields.join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

export function showRequests(records, selectedKey) {
  const words = byId("filter").value.toLowerCase().split(" ");
  const found = records.filter((record) => matches(record, words));
  const rows = new Map();
  for (const record of found.sort(ORDERS[byId("order").value]).slice(0, MAX_ROWS)) {
    const key = keyOf(record);
    const row = rowsByKey.get(key) ?? newRow(record);
    fillRow(row, record);
    row.classList.toggle("selected", key === selectedKey);
    rows.set(key, row);
  }
  for (const [key, row] of rowsByKey) if (!rows.has(key)) row.remove();
  const body = byId("requests").tBodies[0];
  [...rows.values()].forEach((row, position) => {
    if (body.rows[position] !== row) body.insertBefore(row, body.rows[position] ?? null);
  });
  rowsByKey = rows;

  let note = "";
  if (found.length > MAX_ROWS) note = `Showing ${MAX_ROWS} of ${count(found.length)}.`;
  if (records.length && !found.length) note = "No request matches the filter.";
  setText(byId("list-note"), note);
}
