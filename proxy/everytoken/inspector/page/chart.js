// One bar for each chunk, at its arrival, as tall as the wait before it.

import { LEFT, TimeCanvas, roundUp } from "./canvas.js";
import { duration } from "./common.js";

const RIBBON = 22;
const TOP = 46;
const BOTTOM = 24;
export const MIN_SPAN_S = 0.001;

function tick(seconds, inMs) {
  return inMs ? `${+(seconds * 1000).toFixed(3)} ms` : `${+seconds.toFixed(6)} s`;
}

export class Chart extends TimeCanvas {
  #view = null;
  #marked = null;

  constructor(canvas, { onHover, onPick, onZoom }) {
    super(canvas, {
      onHover: (at) => onHover(at === null ? null : this.#chunkNear(at)),
      onPick: (at) => onPick(this.#chunkNear(at)),
      onDrag: (from, to) => to - from >= MIN_SPAN_S && onZoom([from, to]),
    });
  }

  show(timeline, endS, zoom) {
    const [from, to] = zoom ?? [0, Math.max(endS, MIN_SPAN_S)];
    const chunks = timeline.chunks.filter(({ at, gap }) => at >= from && at - gap <= to);
    // A long stall runs off the top, and is labelled, so that it does not flatten the rest.
    const longest = chunks.reduce((most, { gap, stall }) => Math.max(most, stall ? 0 : gap), 0);
    const stepS = roundUp(Math.max(longest, timeline.pace * 1.5, 0.001) / 4);
    this.#view = { timeline, chunks, from, to, endS, stepS, topS: stepS * 4 };
    this.span = [from, to];
    this.draw();
  }

  mark(chunk) {
    this.#marked = chunk;
    this.draw();
  }

  get #floor() {
    return this.canvas.clientHeight - BOTTOM;
  }

  #y(seconds) {
    return this.#floor - Math.min(1, seconds / this.#view.topS) * (this.#floor - TOP);
  }

  #chunkNear(seconds) {
    const { chunks } = this.#view;
    return chunks.find((chunk) => chunk.at >= seconds) ?? chunks.at(-1);
  }

  paint() {
    this.#drawAxes();
    this.#drawPhases();
    this.#drawStalls();
    this.#drawBars();
    const height = this.#floor - TOP;
    if (this.#marked) this.ink("text").fillRect(this.x(this.#marked.at) - 1, TOP, 1, height);
    this.paintDrag(TOP, height);
  }

  #drawAxes() {
    const { from, to, stepS, topS } = this.#view;
    for (let line = 0; line <= 4; line++) {
      const y = Math.round(this.#y(line * stepS));
      this.ink("line").fillRect(LEFT, y, this.right - LEFT, 1);
      this.label(tick(line * stepS, topS < 1), LEFT - 8, y, "right");
    }
    const everyS = roundUp(((to - from) * 70) / Math.max(this.right - LEFT, 70));
    for (let n = Math.ceil(from / everyS); n * everyS <= to; n++) {
      const x = this.x(n * everyS);
      this.ink("line").fillRect(x, this.#floor, 1, 5);
      this.label(tick(n * everyS, to < 1), x, this.#floor + 15, "center");
    }
  }

  #drawPhases() {
    const { timeline, endS } = this.#view;
    const { chunks, reasoning, answer, tail } = timeline;
    const phases = [
      { name: "Waiting", colour: "muted", at: 0 },
      chunks[0]?.kind === "silent" && { name: "Silent", colour: "silent", at: chunks[0].at },
      reasoning && { name: "Reasoning", colour: "reasoning", at: reasoning.at },
      answer && { name: "Answer", colour: answer.kind, at: answer.at },
      tail && { name: "No tokens", colour: "stall", at: tail.at - tail.gap },
    ].filter(Boolean);
    phases.forEach(({ name, colour, at }, position) => {
      const until = phases[position + 1]?.at ?? endS;
      const [x, width] = [this.x(at), this.x(until) - this.x(at)];
      if (width <= 0) return;
      const pen = this.ink(colour, 0.16);
      pen.beginPath();
      pen.roundRect(x, 0, Math.max(1, width - 2), RIBBON, 4);
      pen.fill();
      const fits = (text) => pen.measureText(text).width + 14 < width;
      const text = [`${name} · ${duration(until - at)}`, name].find(fits);
      if (text) this.label(text, x + 7, RIBBON / 2 + 1, "left", colour);
      if (position && at > this.#view.from) {
        for (let y = RIBBON; y < this.#floor; y += 6) this.ink(colour, 0.7).fillRect(x, y, 1, 3);
      }
    });
  }

  #drawStalls() {
    let labelledTo = 0;
    for (const { at, gap } of this.#view.timeline.stalls) {
      if (at < this.#view.from || at - gap > this.#view.to) continue;
      const [from, to] = [this.x(at - gap), this.x(at)];
      this.ink("stall", 0.14).fillRect(from, TOP, Math.max(1, to - from), this.#floor - TOP);
      this.ink("stall").fillRect(from, TOP - 2, Math.max(2, to - from), 2);
      const half = this.pen.measureText(duration(gap)).width / 2;
      const middle = Math.min((from + to) / 2, this.right - half);
      if (middle - half < labelledTo) continue;
      this.label(duration(gap), middle, TOP - 11, "center", "stall");
      labelledTo = middle + half + 6;
    }
  }

  #drawBars() {
    const { chunks, to, timeline } = this.#view;
    const widest = Math.min(14, this.pixels(timeline.pace) * 0.62);
    const visible = chunks.filter((chunk) => chunk.at <= to);
    for (const { at, gap, kind } of visible) {
      const width = Math.max(1, Math.min(widest, this.pixels(gap ?? Infinity) * 0.75));
      const y = Math.min(this.#y(gap ?? 0), this.#floor - 3);
      this.ink(kind).fillRect(this.x(at) - width, y, width, this.#floor - y);
    }
    // Among thousands of bars, a silent one would be too thin to find.
    for (const { at } of visible.filter((chunk) => chunk.kind === "silent")) {
      this.ink("silent").fillRect(this.x(at) - widest / 2 - 2, this.#floor + 2, 4, 4);
    }
  }
}
