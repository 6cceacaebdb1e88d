// Where a request's time went, and the requests that overlapped it: what `explain` says.

import {
  arrowsMoveWithin, byId, count, duration, element, keepingFocus, keyOf, setText,
} from "./common.js";

const LEAST_PART_S = 0.0005;

function linkTo(request, ...children) {
  const link = element("a", "", ...children);
  link.href = `#${keyOf(request)}`;
  return link;
}

/** The sentence, with the culprit that it names as a link. */
function drawVerdict({ summary, culprits }) {
  const verdict = byId("verdict");
  if (verdict.textContent === summary) return;
  const named = culprits.find(({ id }) => summary.includes(` behind ${id}`));
  const at = named ? summary.indexOf(` behind ${named.id}`) + " behind ".length : 0;
  const parts = named
    ? [summary.slice(0, at), linkTo(named, named.id), summary.slice(at + named.id.length)]
    : [summary];
  keepingFocus(verdict, () => verdict.replaceChildren(...parts));
}

function drawParts({ parts, inferred }) {
  const spent = Object.entries(parts).filter(([, seconds]) => seconds >= LEAST_PART_S);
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
  const arrived = lane.started_at - request.started_at;
  const first = arrived + (lane.first_s ?? lane.duration_s);
  const waits = (isSubject ? request.culprits : own).flatMap(({ part, spans }) =>
    spans.map(([from, to]) => bar(part, from, to)),
  );
  const life = [bar("waiting", arrived, first), bar("decode", first, arrived + lane.duration_s)];
  const track = element("span", "track", ...life);
  for (const wait of waits) track.append(wait);
  const costS = own.reduce((sum, culprit) => sum + culprit.seconds, 0);
  const link = linkTo(
    lane,
    element("span", "name", lane.tenant === null ? lane.id : `${lane.id} (${lane.tenant})`),
    track,
    element("span", "cost", own.length ? duration(costS) : ""),
  );
  link.title = own.map((each) => sentences[request.culprits.indexOf(each)]).join("\n") || lane.id;
  return element("li", isSubject ? "selected" : own.length ? "culprit" : "", link);
}

export function showStory(story) {
  const { request, lanes, overlapping } = story;
  drawVerdict(request);
  drawParts(request);
  const drawn = overlapping ? lanes.map((lane) => drawLane(lane, story)) : [];
  keepingFocus(byId("lanes"), () => byId("lanes").replaceChildren(...drawn));
  const listed = lanes.length > overlapping ? "" : `, ${count(lanes.length - 1)} of them shown`;
  const others = `${count(overlapping)} overlapped it${listed}; a figure is the wait caused.`;
  const note = overlapping ? others : "No other request overlapped it.";
  setText(byId("lanes-note"), `${note} ~ is inferred from token times, as is every culprit.`);
}

export function showNoStory(text) {
  for (const id of ["verdict", "parts", "part-list", "lanes"]) byId(id).replaceChildren();
  setText(byId("lanes-note"), text);
}

arrowsMoveWithin(byId("lanes"));
