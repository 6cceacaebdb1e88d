// Formats, and the page's only ways to make an element and to call the proxy.

export const NONE = "–";
export const byId = (id) => document.getElementById(id);

/** Characters that would be invisible, or would reorder their neighbours, are spelled out. */
export function visible(text) {
  const spell = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  const unseen = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
  return text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(unseen, spell);
}

/** Any string may hold a client's text, so each becomes a text node that hides nothing. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return node;
}

/** Unchanged text is left alone, so that the user's selection survives a refresh. */
export function setText(node, text) {
  if (node.textContent !== visible(text)) node.textContent = visible(text);
}

/** A tenant, or else the server's words for those who are none, set apart from any name. */
export function partyOf({ tenant, label }) {
  const node = label ? element("i", "", label) : element("bdi", "", tenant);
  return Object.assign(node, { title: node.textContent });
}

/** Where room is short, the id gives way to the tenant. */
export function nameOf({ id, tenant }) {
  const whose = tenant === null ? [] : [element("bdi", "tenant", tenant)];
  for (const node of whose) node.title = node.textContent;
  return element("span", "name", element("bdi", "id", id), ...whose);
}

/** Says why, if the figures on show add up to more than the wait. */
export function jointNote(blames, waitedS) {
  const blamedS = blames.reduce((all, { seconds }) => all + seconds, 0);
  const why = "Blame sums to more than the wait: where several were each needed, each is blamed.";
  return blamedS > 1.01 * waitedS + 0.05 ? why : "";
}

export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;
export const count = (value) => value?.toLocaleString("en-US") ?? NONE;
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (unixS) => new Date(unixS * 1000).toLocaleTimeString("en-GB");
export const day = (unixS) => new Date(unixS * 1000).toLocaleDateString("sv-SE"); // as ISO 8601
/** With its date, unless that is the date of `after`. */
export const moment = (unixS, after) =>
  after && day(after) === day(unixS) ? clock(unixS) : `${day(unixS)} ${clock(unixS)}`;
export const outcomeOf = (record) => record.outcome ?? "open";

/** Names a request in the page's address and to the proxy. An id alone may have been used twice. */
export function keyOf({ id, started_at: at }) {
  return `request=${encodeURIComponent(id)}${at ? `&at=${at}` : ""}`;
}

/** Makes a list's links one Tab stop, within which the arrow keys move. */
export function arrowsMoveWithin(list) {
  list.addEventListener("keydown", (event) => {
    const links = [...list.querySelectorAll("a")];
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, Home: -1e9, End: 1e9 };
    if (!(event.key in steps)) return;
    event.preventDefault();
    const position = links.indexOf(event.target) + steps[event.key];
    links[Math.max(0, Math.min(links.length - 1, position))]?.focus();
  });
  list.addEventListener("focusin", ({ target }) => setTabStop(list, target));
}

export function setTabStop(list, link) {
  for (const each of list.querySelectorAll("a")) each.tabIndex = each === link ? 0 : -1;
}

/** Runs a redraw that may move or replace links, and gives the focus back to the same one. */
export function keepingFocus(list, redraw) {
  const href = list.contains(document.activeElement) && document.activeElement.href;
  redraw();
  const links = [...list.querySelectorAll("a")];
  const focused = href && (links.find((link) => link.href === href) ?? links[0]);
  setTabStop(list, focused || list.querySelector(".selected a") || links[0]);
  if (focused && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return NONE;
  if (seconds >= 99.995) return `${count(Math.round(seconds))} s`;
  if (seconds >= 0.9995) return `${seconds.toFixed(2)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.09995 ? 1 : 0)} ms`;
}

/** An error that has a `status` is the proxy's own refusal. */
export async function api(path, { body, timeoutMs = 30_000 } = {}) {
  const post = body && {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${path}`, { ...post, signal: AbortSignal.timeout(timeoutMs) });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Error(reply.detail), { status: response.status });
  return reply;
}
