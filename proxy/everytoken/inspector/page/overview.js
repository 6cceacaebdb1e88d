// The table of tiers and the list of requests.

import {
  NONE, arrowsMoveWithin, byId, clock, count, day, duration, element, keepingFocus, keyOf,
  outcomeOf, plural, setText, visible,
} from "./common.js";
import { reasonOf } from "./reasons.js";
import { go, linkToRequest } from "./view.js";

function tierRow({ group, ok, failed, ttft_s: ttfts, tpot_s: tpots }) {
  const cells = [group, count(ok), count(failed), ...[...ttfts, ...tpots].map(duration)];
  return element("tr", "", ...cells.map((text) => element("td", "", text)));
}

export function showTiers({ tiers }) {
  const rows = tiers.map(tierRow);
  const body = byId("tiers").tBodies[0];
  if (body.textContent !== rows.map((row) => row.textContent).join("")) {
    body.replaceChildren(...rows);
  }
  const ended = tiers.length && tiers.at(-1).ok + tiers.at(-1).failed;
  setText(byId("tiers-window"), `over all ${plural(ended, "ended request")} that match`);
}

// Rows are changed in place: a row that was replaced would lose a click, or the focus.
let rowsByKey = new Map();
let page = { skip: 0, page_rows: 0 };

function newRow(record) {
  const at = record.started_at;
  const link = linkToRequest(record, element("span", "day", day(at)), " ", clock(at));
  const row = element(
    "tr",
    "",
    element("td", "", link),
    element("td", "text", element("span")),
    ...["text muted whose", "wide", "wide", "", "", ""].map((classes) => element("td", classes)),
  );
  row.title = visible(record.id);
  row.addEventListener("click", ({ target }) => link.contains(target) || link.click());
  return row;
}

function fillRow(row, record, hasTenants) {
  const badge = row.cells[1].firstChild;
  badge.className = `outcome ${outcomeOf(record)}`;
  setText(badge, outcomeOf(record));
  badge.title = visible(reasonOf(record) ?? "");
  const figures = [
    hasTenants ? (record.tenant ?? NONE) : record.endpoint.replace(/^\/v1\//, ""),
    count(record.prompt_tokens),
    count(record.output_tokens),
    duration(record.ttft_s),
    duration(record.tpot_s),
    duration(record.duration_s),
  ];
  figures.forEach((text, position) => setText(row.cells[2 + position], text));
  row.cells[2].title = row.cells[2].textContent;
}

export function markSelected(key) {
  for (const [its, row] of rowsByKey) row.classList.toggle("selected", its === key);
}

/** `unlisted` is how many open requests the proxy leaves out. */
export function showRequests(reply, unlisted) {
  const { matching, skip, elsewhere, tenants } = reply;
  const rows = new Map();
  for (const record of reply.rows) {
    const row = rowsByKey.get(keyOf(record)) ?? newRow(record);
    fillRow(row, record, tenants.length > 0);
    rows.set(keyOf(record), row);
  }
  const body = byId("requests").tBodies[0];
  keepingFocus(body, () => {
    for (const [key, row] of rowsByKey) if (!rows.has(key)) row.remove();
    [...rows.values()].forEach((row, position) => {
      if (body.rows[position] !== row) body.insertBefore(row, body.rows[position] ?? null);
    });
  });
  if (skip !== page.skip) body.closest(".scroll").scrollTop = 0;
  [rowsByKey, page] = [rows, reply];

  setText(byId("whose"), tenants.length ? "Tenant" : "Route");
  const isPaged = matching > reply.page_rows;
  const range = `${count(skip + 1)} to ${count(skip + reply.rows.length)} of `;
  setText(byId("list-range"), isPaged ? range + count(matching) : plural(matching, "request"));
  byId("previous").hidden = byId("next").hidden = !isPaged;
  // Unlike a disabled button, these keep the focus.
  byId("previous").ariaDisabled = !skip;
  byId("next").ariaDisabled = skip + reply.page_rows >= matching;
  const notes = [
    !matching && reply.held_count > 0 && "No request matches.",
    elsewhere > 0 && `Without the other filters, the search finds ${count(elsewhere)}.`,
    unlisted > 0 && `${count(unlisted)} more are open, and are left out until they end.`,
  ];
  setText(byId("list-note"), notes.filter(Boolean).join(" "));
}

for (const [id, way] of [["previous", -1], ["next", 1]]) {
  byId(id).addEventListener("click", ({ target }) => {
    if (target.ariaDisabled !== "true") go({ skip: page.skip + way * page.page_rows });
  });
}
arrowsMoveWithin(byId("requests").tBodies[0]);
