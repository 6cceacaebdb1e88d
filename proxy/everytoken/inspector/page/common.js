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
export const outcomeOf = (record) => record.outcome ?? "open";

/** Names a request in the page's address and to the proxy. An id alone may have been used twice. */
export const keyOf = ({ id, started_at: at }) => String(new URLSearchParams({ request: id, at }));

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
export async function api(path, body) {
  const post = body && {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${path}`, { ...post, signal: AbortSignal.timeout(30_000) });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Error(reply.detail), { status: response.status });
  return reply;
}
