// The bar of filters. It shows the view, and changes it.

import { ZONE, byId, clock, day, setText, visible } from "./common.js";
import { go, view } from "./view.js";

const TIME = /^(?:(\d{4}-\d\d-\d\d)(?:[ T]+|$))?(?:(\d\d?)(:\d\d(?::\d\d(?:\.\d{1,3})?)?))?$/;
const DAY_S = 86_400;
const TIME_FIELDS = { since: "From", until: "Until" };

let lastHeldS = Date.now() / 1000;
const mistyped = new Set();

/** A time of day is the last such time in the requests, or as `until` the first after `since`. */
function readTime(name, text) {
  const [whole, date, hour = "0", rest = ":00"] = text.match(TIME) ?? [];
  if (whole === undefined) return NaN;
  const on = (someDay) => Date.parse(`${someDay}T${hour.padStart(2, "0")}${rest}`) / 1000;
  if (date) return day(on(date)) === date ? on(date) : NaN;
  const { since } = view();
  if (name === "until" && since !== null) {
    return on(day(since)) > since ? on(day(since)) : on(day(since + DAY_S));
  }
  return on(day(lastHeldS)) <= lastHeldS ? on(day(lastHeldS)) : on(day(lastHeldS - DAY_S));
}

function writeTime(unixS) {
  if (unixS === null) return "";
  const ms = String(Math.round(unixS * 1000) % 1000).padStart(3, "0");
  return `${day(unixS)} ${clock(unixS)}${ms === "000" ? "" : `.${ms}`}`;
}

function showMistakes() {
  const { since, until, unread } = view();
  const mistakes = [
    ...[...mistyped].map(
      (name) =>
        `${TIME_FIELDS[name]} “${byId(name).value}” is not a time, and is not used. ` +
        "Write 14:05, or 2026-03-01 14:05:30.",
    ),
    ...unread.map((name) => `The link's “${name}” is not a time, and is not used.`),
    since !== null && until !== null && since >= until && "The period ends before it begins.",
  ];
  for (const name in TIME_FIELDS) byId(name).ariaInvalid = mistyped.has(name);
  setText(byId("mistakes"), mistakes.filter(Boolean).join(" "));
}

export function showFilters() {
  const shown = view();
  for (const name of ["search", "outcome", "order", ...Object.keys(TIME_FIELDS)]) {
    const text = name in TIME_FIELDS ? writeTime(shown[name]) : shown[name];
    const isBeingTyped = byId(name) === document.activeElement && byId(name).dataset.typed;
    if (isBeingTyped) delete byId(name).dataset.typed;
    else byId(name).value = text;
    mistyped.delete(name);
  }
  showTenants([...byId("tenant").options].map((option) => option.value));
  byId("clear").hidden = !["since", "until", "search", "outcome", "tenant"].some((n) => shown[n]);
  showMistakes();
}

export function showTenants(tenants) {
  const select = byId("tenant");
  const names = ["", ...[...new Set([...tenants, view().tenant])].filter(Boolean).sort()];
  if (JSON.stringify(names) !== JSON.stringify([...select.options].map(({ value }) => value))) {
    select.replaceChildren(...names.map((name) => new Option(visible(name) || "Any tenant", name)));
  }
  if (select.value !== view().tenant) select.value = view().tenant;
  select.hidden = names.length < 2;
}

export function setLastHeld(unixS) {
  lastHeldS = unixS;
}

function typed(field, changes) {
  const before = location.href;
  go(changes, { isTyping: true });
  if (location.href !== before) field.dataset.typed = "yes";
}

for (const name of ["outcome", "tenant", "order"]) {
  byId(name).addEventListener("change", ({ target }) => go({ [name]: target.value }));
}
byId("search").addEventListener("input", ({ target }) => typed(target, { search: target.value }));
for (const name in TIME_FIELDS) {
  byId(name).addEventListener("input", ({ target }) => {
    const text = target.value.trim();
    const unixS = text ? readTime(name, text) : null;
    mistyped[Number.isNaN(unixS) ? "add" : "delete"](name);
    if (!mistyped.has(name)) typed(target, { [name]: unixS });
    showMistakes();
  });
  byId(name).addEventListener("change", ({ target }) => {
    if (!mistyped.has(name)) target.value = writeTime(view()[name]);
  });
}
byId("clear").addEventListener("click", () => {
  go({ since: null, until: null, search: "", outcome: "", tenant: "" });
  byId("search").focus();
});
for (const node of document.querySelectorAll(".zone")) setText(node, ZONE);
