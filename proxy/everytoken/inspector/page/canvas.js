// What both charts share: time runs from left to right, and a drag chooses a stretch of it.

export const LEFT = 58;
const RIGHT = 14;
const MIN_DRAG_PX = 5;

/** The least of 1, 2, 2.5 or 5 times a power of ten that is not below `value`. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= value * 0.999);
}

/** A subclass sets `span`, and has `paint`. The handlers are given a time and a height. */
export class TimeCanvas {
  span = null;
  drag = null;

  constructor(canvas, { onHover, onPick, onDrag }) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    this.style = getComputedStyle(canvas);
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
    canvas.addEventListener("pointerdown", ({ offsetX, pointerId, button }) => {
      if (button || !this.span) return;
      canvas.setPointerCapture(pointerId);
      this.drag = [offsetX, offsetX];
    });
    canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
      if (this.drag) this.drag[1] = offsetX;
      if (this.span) onHover(this.timeAt(offsetX), offsetY);
    });
    canvas.addEventListener("pointerup", ({ offsetY }) => {
      if (!this.drag) return;
      const edges = this.drag.sort((a, b) => a - b);
      const [from, to] = edges.map((x) => this.timeAt(x));
      this.drag = null;
      if (edges[1] - edges[0] < MIN_DRAG_PX) onPick(from, offsetY);
      else onDrag(from, to);
      this.draw();
    });
    canvas.addEventListener("pointercancel", () => (this.drag = null));
    canvas.addEventListener("pointerleave", () => onHover(null));
  }

  get right() {
    return this.canvas.clientWidth - RIGHT;
  }

  pixels(seconds) {
    return (seconds / (this.span[1] - this.span[0])) * (this.right - LEFT);
  }

  x(seconds) {
    return Math.min(this.right, LEFT + Math.max(0, this.pixels(seconds - this.span[0])));
  }

  timeAt(x) {
    const [from, to] = this.span;
    return from + Math.min(1, Math.max(0, (x - LEFT) / (this.right - LEFT))) * (to - from);
  }

  ink(colour, alpha = 1) {
    this.pen.fillStyle = this.style.getPropertyValue(`--${colour}`);
    this.pen.globalAlpha = alpha;
    return this.pen;
  }

  label(text, x, y, align, colour = "muted") {
    this.pen.textAlign = align;
    this.ink(colour).fillText(text, x, y);
  }

  paintDrag(top, height) {
    const [from, to] = (this.drag ?? [0, 0]).map((x) => this.x(this.timeAt(x)));
    this.ink("content", 0.2).fillRect(from, top, to - from, height);
  }

  draw() {
    const { clientWidth, clientHeight } = this.canvas;
    if (!this.span || !clientWidth) return;
    this.canvas.width = clientWidth * devicePixelRatio;
    this.canvas.height = clientHeight * devicePixelRatio;
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = `11px ${this.style.fontFamily}`;
    this.pen.textBaseline = "middle";
    this.paint();
  }
}
