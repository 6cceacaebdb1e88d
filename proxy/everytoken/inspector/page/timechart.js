// Latency over time, between the incidents above it and the engine's steps below.

import { LEFT, TimeCanvas } from "./canvas.js";
import { clock, count, day, duration, moment, plural, visible } from "./common.js";

const TITLE = 22;
const HEIGHTS = { incidents: 12, latency: 58, arrivals: 22, steps: 30 };
const AXIS = 34;
const MOST_SHADED = 12; // incidents, which are worst first
const NEAR_PX = 5;
const DAY_S = 86_400;
const TICKS_S = [
  ...[0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30],
  ...[1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map((minutes) => minutes * 60),
];
const LATENCIES = {
  ttft_s: ["Time to first token", "TTFT"],
  tpot_s: ["Time per output token", "TPOT"],
  duration_s: ["Whole request", "took"],
};
const KINDS = {
  prefill: "a long prefill",
  full: "a full batch",
  cache: "a full KV cache",
  paused: "a pause",
  freeze: "a freeze",
};

const short = (seconds) => (seconds < 1 ? `${+(seconds * 1000).toFixed(2)} ms` : `${seconds} s`);

/** Round times of the local clock. */
function ticks([from, to], leastS) {
  const everyS = TICKS_S.find((each) => each >= leastS) ?? Math.ceil(leastS / DAY_S) * DAY_S;
  const offsetS = (unixS) => -60 * new Date(unixS * 1000).getTimezoneOffset();
  const found = [];
  for (let n = Math.ceil((from + offsetS(from)) / everyS); ; n++) {
    const at = n * everyS - offsetS(everyS > 3600 ? n * everyS : from);
    if (at > to) return { everyS, found };
    if (at >= from) found.push(at);
  }
}

function describeBlock({ start, end, steps, busy, running, waiting, reader }) {
  const whose = reader?.tenant == null ? "" : ` (${reader.tenant})`;
  return [
    moment(start),
    `${steps ? plural(steps, "step") : "part of a step"} in ${duration((end - start) * busy)}`,
    reader ? `read ${plural(reader.tokens, "token")} of ${reader.name}${whose}` : "only decoded",
    `${count(running)} running, ${count(waiting)} waiting`,
  ];
}

export class TimeChart extends TimeCanvas {
  #listing = null;
  #analysis = null;
  #rows = [];
  #pointed = null;
  #colourOf;
  #onReadout;

  /** `colourOf` takes a tenant, and gives its colour if it is a leading culprit. */
  constructor(canvas, { colourOf, onReadout, onPeriod, onIncident }) {
    super(canvas, {
      onHover: (at, y) => {
        this.#pointed = at === null ? null : { x: this.x(at), y };
        canvas.style.cursor = at !== null && this.#markAt(at, y) ? "pointer" : "";
        this.draw();
      },
      onPick: (at, y) => this.#markAt(at, y) && onIncident(this.#markAt(at, y)),
      onDrag: onPeriod,
    });
    [this.#colourOf, this.#onReadout] = [colourOf, onReadout];
  }

  show(listing, analysis) {
    [this.#listing, this.#analysis, this.span] = [listing, analysis, listing.span];
    const hasSamples = (key) => listing.bins.some((bin) => bin[key][0] !== null);
    const keys = ["ttft_s", "tpot_s"].filter(hasSamples);
    if (listing.has_unstreamed || !keys.length) keys.push("duration_s");
    const rows = [
      { kind: "incidents", title: "Incidents" },
      ...keys.map((key) => ({ kind: "latency", title: LATENCIES[key][0], key })),
      { kind: "arrivals", title: "Arrivals" },
      ...(analysis?.lanes ?? []).map((lane) => {
        return { kind: "steps", title: `Engine's steps${lane.name && `: ${lane.name}`}`, lane };
      }),
    ];
    let bottom = 0;
    this.#rows = rows.map((row) => {
      const top = bottom + TITLE;
      bottom = top + HEIGHTS[row.kind];
      return { ...row, top, bottom, height: bottom - top };
    });
    this.canvas.style.height = `${bottom + AXIS}px`;
    this.draw();
  }

  #rowAt(y) {
    return this.#rows.find((row) => y <= row.bottom + 2);
  }

  #isNear(at, start, end) {
    return this.pixels(Math.max(start - at, at - end)) <= NEAR_PX;
  }

  #markAt(at, y) {
    if (this.#rowAt(y)?.kind !== "incidents") return undefined;
    return this.#analysis?.marks.find(({ start, end }) => this.#isNear(at, start, end));
  }

  #describe(at, y) {
    if (this.drag) {
      const [from, to] = this.drag.map((x) => this.timeAt(x)).sort((a, b) => a - b);
      return [`${moment(from)} to ${clock(to)}`, duration(to - from)];
    }
    const [mark, lane] = [this.#markAt(at, y), this.#rowAt(y)?.lane];
    if (mark) {
      const whose = mark.tenant === null ? "" : ` of ${mark.tenant}`;
      const what = `${KINDS[mark.kind]}${whose}, for ${duration(mark.end - mark.start)}`;
      return [moment(mark.start), what, `others lost ${duration(mark.delay_s)}`];
    }
    if (lane) {
      const block = lane.blocks.find(({ start, end }) => start <= at && at <= end);
      const isLost = lane.holes.some(([start, end]) => start <= at && at <= end);
      return block ? describeBlock(block) : [moment(at), isLost ? "steps are missing" : "no step"];
    }
    const { bins, bin_s: binS } = this.#listing;
    const distanceS = (bin) => Math.abs(bin.group + binS / 2 - at);
    const [bin] = bins
      .filter(({ group }) => this.#isNear(at, group, group + binS))
      .sort((a, b) => distanceS(a) - distanceS(b));
    if (!bin) return [moment(at)];
    const latencies = this.#rows
      .filter(({ key }) => key && bin[key][0] !== null)
      .map(({ key }) => [LATENCIES[key][1], [...new Set(bin[key].map(duration))].join(" to ")])
      .map((words) => words.join(" "));
    const arrived = `${count(bin.ok + bin.failed + bin.open)} arrived`;
    return [moment(bin.group), arrived, bin.failed && `${count(bin.failed)} not OK`, ...latencies];
  }

  paint() {
    const [top, floor] = [this.#rows[0].top, this.#rows.at(-1).bottom];
    this.#paintAxis(top, floor);
    for (const row of this.#rows) {
      if (row.kind === "incidents") this.#paintIncidents(row, floor);
      if (row.kind === "latency") this.#paintLatency(row);
      if (row.kind === "arrivals") this.#paintArrivals(row);
      if (row.kind === "steps") this.#paintSteps(row);
      this.label(visible(row.title), LEFT, row.top - 8, "left", "text");
    }
    const { x, y } = this.#pointed ?? {};
    if (x) this.ink("text", 0.5).fillRect(x, top, 1, floor - top);
    this.#onReadout(x ? this.#describe(this.timeAt(x), y).filter(Boolean).join(" · ") : "");
    this.paintDrag(top, floor - top);
  }

  #paintAxis(top, floor) {
    const { everyS, found } = ticks(this.span, 86 / this.pixels(1));
    found.forEach((at, position) => {
      const x = Math.round(this.x(at));
      this.ink("line", 0.6).fillRect(x, top, 1, floor - top + 4);
      const fraction = everyS < 1 ? (at % 1).toFixed(everyS < 0.1 ? 3 : 1).slice(1) : "";
      const time = clock(at + 0.0005).slice(0, everyS < 60 ? 8 : 5) + fraction;
      const isNewDay = !position || day(at) !== day(found[position - 1]);
      const lines = everyS >= DAY_S ? [day(at)] : [time, ...(isNewDay ? [day(at)] : [])];
      lines.forEach((text, line) => {
        const half = this.pen.measureText(text).width / 2;
        const middle = Math.min(x, this.canvas.clientWidth - half);
        this.label(text, middle, floor + 13 + 13 * line, "center");
      });
    });
  }

  /** At least so many pixels wide, and within the chart. */
  #edges(start, end, least) {
    const width = Math.max(least, this.x(end) - this.x(start));
    return [Math.min(this.x(start), this.right - width), width];
  }

  #paintIncidents({ top, height, bottom }, floor) {
    this.ink("line", 0.5).fillRect(LEFT, top, this.right - LEFT, height);
    const marks = (this.#analysis?.marks ?? []).filter(
      ({ start, end }) => end >= this.span[0] && start <= this.span[1],
    );
    for (const [rank, mark] of [...marks.entries()].reverse()) {
      const { start, end, kind, tenant, delay_s: delayS } = mark;
      const isNobodys = kind !== "prefill" && tenant === null;
      const colour = isNobodys ? "muted" : (this.#colourOf(tenant) ?? "tool");
      const [x, width] = this.#edges(start, end, 3);
      if (rank < MOST_SHADED) this.ink(colour, 0.08).fillRect(x, bottom, width, floor - bottom);
      const tall = height * (0.4 + 0.6 * Math.sqrt(delayS / marks[0].delay_s));
      this.ink(colour).fillRect(x, bottom - tall, width, tall);
    }
  }

  #bar({ group }) {
    const { bin_s: binS } = this.#listing;
    const [x, width] = this.#edges(group, group + binS, 2);
    return [x, width > 3 ? width - 1 : width];
  }

  /** On a scale of powers of ten, since the slow are a hundred times the usual. */
  #paintLatency({ key, top, bottom, height }) {
    const bins = this.#listing.bins.filter((bin) => bin[key][0] !== null);
    const powers = bins.flatMap((bin) => bin[key]).map((s) => Math.log10(Math.max(s, 1e-4)));
    const low = bins.length ? Math.floor(Math.min(...powers)) : -1;
    const high = Math.max(low + 1, Math.ceil(Math.max(...powers)));
    const y = (seconds) =>
      bottom - (height * (Math.log10(Math.max(seconds, 1e-4)) - low)) / (high - low);
    for (let power = low; power <= high; power += high - low > 4 ? 2 : 1) {
      const at = Math.round(y(10 ** power));
      this.ink("line").fillRect(LEFT, at, this.right - LEFT, 1);
      this.label(short(10 ** power), LEFT - 8, Math.max(top + 2, at), "right");
    }
    for (const bin of bins) {
      const [[x, width], [median, worst]] = [this.#bar(bin), bin[key].map(y)];
      this.ink("content", 0.28).fillRect(x, worst, width, median - worst);
      this.ink("content").fillRect(x, median - 1.5, width, 3);
    }
  }

  #paintArrivals({ top, bottom, height }) {
    const { bins } = this.#listing;
    const most = Math.max(1, ...bins.map((bin) => bin.ok + bin.failed + bin.open));
    this.ink("line").fillRect(LEFT, bottom, this.right - LEFT, 1);
    this.label(count(most), LEFT - 8, top + 4, "right");
    for (const bin of bins) {
      const [x, width] = this.#bar(bin);
      const all = Math.max(1, (height * (bin.ok + bin.failed + bin.open)) / most);
      const failed = bin.failed && Math.max(2, (height * bin.failed) / most);
      this.ink("muted", 0.4).fillRect(x, bottom - all, width, all);
      this.ink("text").fillRect(x, bottom - failed, width, failed);
    }
  }

  #paintSteps({ lane, top, bottom, height }) {
    this.ink("line").fillRect(LEFT, bottom, this.right - LEFT, 1);
    this.label("busy", LEFT - 8, top + 4, "right");
    for (const [start, end] of lane.holes) {
      const [x, width] = this.#edges(start, end, 1);
      for (let y = top; y < bottom; y += 4) this.ink("muted", 0.3).fillRect(x, y, width, 1);
      if (width > 60) this.label("missing", x + width / 2, top + height / 2, "center");
    }
    const snap = (at) => Math.round(this.x(at) * devicePixelRatio) / devicePixelRatio;
    for (const { start, end, decode, read, busy, reader } of lane.blocks) {
      const [x, whole] = [snap(start), snap(end) - snap(start)];
      const width = whole > 4 ? whole - 1 : whole;
      const layers = [
        ["content", 0.35, decode],
        [(reader && this.#colourOf(reader.tenant)) ?? "tool", 0.9, read],
        ["muted", 0.8, busy - decode - read],
      ];
      let y = bottom;
      for (const [colour, alpha, share] of layers.filter((layer) => layer[2] > 0.004)) {
        y -= share * height;
        this.ink(colour, alpha).fillRect(x, y, width, share * height);
      }
      const name = visible(reader?.tenant ?? reader?.name ?? "");
      if (name && read > 0.5 && this.pen.measureText(name).width + 8 < width) {
        this.label(name, x + width / 2, top + (read * height) / 2, "center", "card");
      }
    }
  }
}
