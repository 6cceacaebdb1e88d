// One page of tokens, as chips or as plain text. Both grow in place, so that a selection survives
// while the answer streams.

import { byId, duration, element, setText } from "./common.js";

const box = byId("tokens");
const plain = byId("text");
const NEAR_END_PX = 8;

let chips = new Map();
let tailMark = null;

const shown = () => (box.hidden ? plain : box);
export const chipAt = (position) => chips.get(position);

// Only scrolling up leaves the end: the box may also shrink, or its text grow.
let hasScrolledUp = false;
let lastTop = 0;
export const isAtEnd = () => !hasScrolledUp;

function onScroll({ target: { scrollHeight, scrollTop, clientHeight } }) {
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) hasScrolledUp = false;
  else if (scrollTop < lastTop) hasScrolledUp = true;
  lastTop = scrollTop;
}

function showChosenBox() {
  box.hidden = byId("as-text").checked && !byId("as-text").disabled;
  plain.hidden = !box.hidden;
}

export function clearTokens() {
  chips = new Map();
  box.replaceChildren();
  plain.replaceChildren();
  shown().scrollTop = lastTop = 0;
  hasScrolledUp = false;
}

export function scrollToToken(position) {
  const chip = chips.get(position);
  if (!chip) return;
  const top = chip.offsetTop - box.scrollTop;
  if (top < 0 || top + chip.offsetHeight > box.clientHeight) {
    box.scrollTop = chip.offsetTop - box.clientHeight / 2;
  }
}

function addChip({ position, chunk }, timeline) {
  if (position === chunk?.first && chunk === timeline.answer && timeline.reasoning) {
    box.append(element("div", "boundary", `The answer begins at ${duration(chunk.at)}`));
  }
  const chip = element("span", `token ${chunk?.kind ?? "content"}`);
  chip.dataset.position = position;
  chips.set(position, chip);
  box.append(chip);
  return chip;
}

/** Whether a wait is a stall is known once the story has come, and may change with it. */
function markStall(chip, { position, chunk }) {
  const mark = chip.previousSibling?.className === "pause" ? chip.previousSibling : null;
  const isStall = position === chunk?.first && chunk.stall;
  if (isStall && !mark) chip.before(element("span", "pause", `stall ${duration(chunk.gap)}`));
  if (!isStall) mark?.remove();
}

function drawPlain(tokens) {
  const named = tokens.findIndex((token) => token.text === undefined);
  const text = tokens.slice(0, named < 0 ? undefined : named).map((token) => token.text).join("");
  const old = plain.textContent;
  if (!text.startsWith(old)) plain.replaceChildren(text);
  else if (text !== old) plain.append(text.slice(old.length));
}

/** `noText` says why no token has text, if that is so. */
export function drawTokens(tokens, timeline, { follow, tailText, noText }) {
  byId("as-text").disabled = Boolean(noText);
  byId("as-text").parentElement.title = noText || "";
  showChosenBox();
  byId("answer").hidden = !timeline.tokens.length;
  tailMark?.remove();
  for (const token of tokens) {
    const chip = chips.get(token.position) ?? addChip(token, timeline);
    const { text } = token;
    markStall(chip, token);
    setText(chip, text ?? String(token.id ?? "·"));
    chip.classList.toggle("unnamed", text === undefined);
    if (text?.endsWith("\n") && chip.nextSibling?.nodeName !== "BR") chip.after(element("br"));
  }
  if (timeline.tail && tokens.at(-1) === timeline.tokens.at(-1)) {
    tailMark = element("span", "pause", `stall ${duration(timeline.tail.gap)} ${tailText}`);
    box.append(tailMark);
  }
  drawPlain(tokens);
  if (follow) shown().scrollTop = shown().scrollHeight;
}

for (const each of [box, plain]) each.addEventListener("scroll", onScroll);
byId("as-text").addEventListener("change", showChosenBox);
