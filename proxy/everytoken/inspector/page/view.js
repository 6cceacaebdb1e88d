// The address's fragment is the whole view: its period, its filters, and the request on show.

import { element, keyOf } from "./common.js";

const TIMES = ["since", "until"];
const WORDS = ["tenant", "outcome", "search", "order", "skip"];

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** The request comes last. People paste ids as they are, so there + is a plus and & is an &. */
export function view() {
  const parts = /^#?(.*?)(?:(?:(?<=^#)|&)request=(.+?)(?:&at=([\d.]+))?)?$/s;
  const [, rest, id, at] = location.hash.match(parts);
  const given = new URLSearchParams(rest);
  const times = TIMES.map((name) => [name, Date.parse(given.get(name)) / 1000]);
  return {
    ...Object.fromEntries(WORDS.map((name) => [name, given.get(name) ?? ""])),
    ...Object.fromEntries(times.map(([name, unixS]) => [name, isNaN(unixS) ? null : unixS])),
    request: id ? keyOf({ id: decoded(id), started_at: at }) : null,
    unread: times.filter(([name, unixS]) => given.get(name) && isNaN(unixS)).map(([name]) => name),
  };
}

function fragment(changes) {
  const next = { ...view(), skip: "request" in changes ? view().skip : "", ...changes };
  const iso = (unixS) => new Date(Math.round(unixS * 1000)).toISOString();
  const parts = [
    ...TIMES.map((name) => next[name] !== null && `${name}=${iso(next[name])}`),
    ...WORDS.map((name) => next[name] && `${name}=${encodeURIComponent(next[name])}`),
    next.request,
  ];
  return `#${parts.filter(Boolean).join("&")}`;
}

/** Each change is a step in the browser's history, unless it only continues some typing. */
export function go(changes, { isTyping = false } = {}) {
  location[isTyping ? "replace" : "assign"](fragment(changes));
}

/** The parts of the view that are set, as the server takes them. */
export function queryOf(...names) {
  const shown = view();
  const set = names.filter((name) => shown[name] !== null && shown[name] !== "");
  return String(new URLSearchParams(set.map((name) => [name, shown[name]])));
}

/** Makes a link lead to the view with these changes, and keeps it so as the view moves on. */
export function aim(link, changes) {
  return Object.assign(link, { changes, href: fragment(changes) });
}

export const linkTo = (changes, ...children) => aim(element("a", "", ...children), changes);
export const linkToRequest = (request, ...children) =>
  linkTo({ request: keyOf(request) }, ...children);

/** A period that holds this one, with no more digits than its length needs. */
export function rounded(since, until) {
  const unitS = Math.min(1, Math.max(0.001, 10 ** Math.floor(Math.log10((until - since) / 20))));
  return { since: Math.floor(since / unitS) * unitS, until: Math.ceil(until / unitS) * unitS };
}

/** A period that holds this stretch of time, and a little of what came before and after. */
export function around(start, end) {
  const marginS = Math.max((end - start) / 4, 0.5);
  return { ...rounded(start - marginS, end + marginS), request: null };
}

addEventListener("hashchange", () => {
  for (const link of document.querySelectorAll("a")) if (link.changes) aim(link, link.changes);
});
