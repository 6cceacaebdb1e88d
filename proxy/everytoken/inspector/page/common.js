// Formats, and the page's only ways to make an element and to call the proxy.

export const NONE = "–";
export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, never markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Unchanged text is left alone, so that the user's selection survives a refresh. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const count = (value) => value?.toLocaleString("en-US") ?? NONE;
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (unixS) => new Date(unixS * 1000).toLocaleTimeString("en-GB");
export const day = (unixS) => new Date(unixS * 1000).toLocaleDateString("sv-SE"); // as ISO 8601
export const outcomeOf = (record) => record.outcome ?? "open";

/** Names a request in the page's address and to the proxy. An id alone may have been used twice. */
export function keyOf({ id, started_at: at }) {
  return `request=${encodeURIComponent(id)}${at ? `&at=${at}` : ""}`;
}

/** The request that the address names, or null. People paste ids as they are, so + is a plus. */
export function addressedKey() {
  const [, text, at] = location.hash.match(/^#request=(.+?)(?:&at=([\d.]+))?$/) ?? [];
  if (!text) return null;
  try {
    return keyOf({ id: decodeURIComponent(text), started_at: at });
  } catch {
    return keyOf({ id: text, started_at: at });
  }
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
  if (seconds >= 0.9995) return `${seconds.toFixed(seconds < 100 ? 2 : 0)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.09995 ? 1 : 0)} ms`;
}

/** Linear between ranks, as `everytoken report` computes it. */
export function percentile(values, percent) {
  if (!values.length) return null;
  const sorted = Float64Array.from(values).sort();
  const rank = ((sorted.length - 1) * percent) / 100;
  const below = sorted[Math.floor(rank)];
  return below + (sorted[Math.ceil(rank)] - below) * (rank % 1);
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
