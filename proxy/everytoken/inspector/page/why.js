// Where a request's time went, what it cost others, and the requests that overlapped it.

import {
  arrowsMoveWithin, byId, count, duration, element, jointNote, keepingFocus, keyOf, nameOf, partyOf,
  plural, setText, visible,
} from "./common.js";
import { linkToRequest } from "./view.js";

const LEAST_PART_S = 0.0005;
const MOST_NAMED = 5;
const NO_OTHERS = "No other request overlapped it.";

const sum = (values) => values.reduce((total, value) => total + value, 0);

function redraw(node, parts) {
  const fresh = element("p", "", ...parts);
  if (fresh.textContent === node.textContent) return;
  keepingFocus(node, () => node.replaceChildren(...fresh.childNodes));
}

/** The sentence, with the culprit that it names as a link. */
function verdictOf({ request, ongoing }) {
  const { summary, culprits } = request;
  if (ongoing) {
    const { seconds, suspect, more } = ongoing;
    return [
      `It has waited ${duration(seconds)} so far, probably for the prefill of `,
      linkToRequest(suspect, suspect.id),
      suspect.tenant === null ? "" : ` (${suspect.tenant})`,
      ", which has no first token yet",
      more ? `, like ${count(more)} more` : "",
    ];
  }
  const named = culprits.find(({ id }) => summary.includes(` behind ${id}`));
  if (!named) return [summary];
  const at = summary.indexOf(` behind ${named.id}`) + " behind ".length;
  const rest = summary.slice(at + named.id.length);
  return [summary.slice(0, at), linkToRequest(named, named.id), rest];
}

function costOf({ cost }) {
  if (!cost.length) return [];
  const total = `It cost other requests ${duration(sum(cost.map(({ seconds }) => seconds)))}`;
  if (cost.every(({ victim }) => victim.label === "no tenant")) return [`${total}.`];
  const share = (each, n) => [n ? ", " : ": ", partyOf(each.victim), ` ${duration(each.seconds)}`];
  const shares = cost.slice(0, MOST_NAMED).flatMap(share);
  const more = cost.length - MOST_NAMED;
  return [total, ...shares, more > 0 ? `, and ${plural(more, "more tenant")}.` : "."];
}

function drawParts({ request: { parts, inferred }, ongoing }) {
  const waitingS = ongoing?.seconds ?? 0;
  const all = { ...parts, unexplained: parts.unexplained - waitingS, waiting: waitingS };
  const spent = Object.entries(all).filter(([, seconds]) => seconds >= LEAST_PART_S);
  const bars = spent.map(([name, seconds]) => {
    const bar = element("span", name);
    bar.style.flexGrow = seconds / LEAST_PART_S;
    return bar;
  });
  const entries = spent.map(([name, seconds]) =>
    element("li", name, `${name} ${inferred.includes(name) ? "~" : ""}${duration(seconds)}`),
  );
  byId("parts").replaceChildren(...bars);
  byId("part-list").replaceChildren(...entries);
}

/** Every lane spans the life of the request on show. */
function drawLane(lane, { request, sentences }) {
  const isSubject = keyOf(lane) === keyOf(request);
  const own = request.culprits.filter((culprit) => keyOf(culprit) === keyOf(lane));
  const share = (seconds) => 100 * Math.min(1, Math.max(0, seconds / (request.duration_s || 1)));
  const bar = (className, from, to) => {
    const span = element("span", className);
    span.style.left = `${share(from)}%`;
    span.style.width = `${share(to) - share(from)}%`;
    span.hidden = share(to) === share(from);
    return span;
  };
  // A span of which little was lost, as in a slower batch, is faint.
  const wait = (part, from, to, seconds) => {
    const span = bar(part, from, to);
    span.style.opacity = Math.min(1, 0.3 + seconds / (to - from || 1));
    return span;
  };
  const arrived = lane.started_at - request.started_at;
  const first = arrived + (lane.first_s ?? lane.duration_s);
  const waits = (isSubject ? request.culprits : own).flatMap(({ part, spans }) =>
    spans.map((span) => wait(part, ...span)),
  );
  const losses = lane.losses.map(([from, to, seconds, part]) => wait(part, from, to, seconds));
  const life = [bar("before", arrived, first), bar("decode", first, arrived + lane.duration_s)];
  const track = element("span", "track", ...life);
  for (const span of [...losses, ...waits]) track.append(span);
  const causedS = sum(own.map(({ seconds }) => seconds));
  const lostS = sum(lane.losses.map((loss) => loss[2]));
  const role = causedS > lostS ? "culprit" : lostS ? "victim" : "";
  const figure = { culprit: `caused ${duration(causedS)}`, victim: `lost ${duration(lostS)}` };
  const cost = element("span", "cost", figure[role] ?? "");
  const link = linkToRequest(lane, nameOf(lane), track, cost);
  const said = own.map((each) => sentences[request.culprits.indexOf(each)]);
  link.title = (said.length ? said : [lane.id]).map(visible).join("\n");
  return element("li", isSubject ? "selected" : role, link);
}

export function showStory(story) {
  const { request, lanes, overlapping } = story;
  redraw(byId("verdict"), verdictOf(story));
  redraw(byId("cost"), costOf(story));
  drawParts(story);
  const drawn = overlapping ? lanes.map((lane) => drawLane(lane, story)) : [];
  keepingFocus(byId("lanes"), () => byId("lanes").replaceChildren(...drawn));
  const listed = lanes.length > overlapping ? "" : `, ${count(lanes.length - 1)} of them shown`;
  const others = overlapping ? `${count(overlapping)} overlapped it${listed}.` : NO_OTHERS;
  const method = request.is_told
    ? "Its parts and culprits are from the engine's own steps."
    : "~ is inferred from token times, as is every culprit.";
  const joint = jointNote(request.culprits, request.parts.queue + request.parts.stalled);
  setText(byId("lanes-note"), `${others} ${method} ${joint}`.trim());
}

export function showNoStory(text) {
  for (const id of ["verdict", "cost", "parts", "part-list", "lanes"]) byId(id).replaceChildren();
  setText(byId("lanes-note"), text);
}

arrowsMoveWithin(byId("lanes"));
