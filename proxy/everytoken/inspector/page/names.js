// The text of one request's token ids. Nothing is remembered from one request to the next, since
// the engine may come back with another tokenizer.

import { api } from "./common.js";

const BATCH = 128;
const BROKEN = "\uFFFD";
const MAX_CHARACTER_TOKENS = 4; // a character has at most four bytes

const whole = (text) => text.replaceAll(BROKEN, "");

export class Names {
  #texts = new Map(); // by a piece's ids, joined with commas

  async #learn(pieces) {
    const unknown = [...new Set(pieces)].filter((key) => !this.#texts.has(key));
    for (let start = 0; start < unknown.length; start += BATCH) {
      const keys = unknown.slice(start, start + BATCH);
      const reply = await api("names", { body: keys.map((key) => key.split(",").map(Number)) });
      keys.forEach((key, position) => this.#texts.set(key, reply[position]));
    }
  }

  #isPart(token) {
    return this.#texts.get(String(token?.id))?.includes(BROKEN);
  }

  /** The token alone, then with one before it, and so on, while all hold parts of characters. */
  #piecesEndingAt(tokens, last) {
    const pieces = [];
    let first = last;
    while (pieces.length < MAX_CHARACTER_TOKENS && this.#isPart(tokens[first])) {
      pieces.push(String(tokens.slice(first--, last + 1).map((token) => token.id)));
    }
    return pieces;
  }

  /** Asks for what `textOf` needs for the positions from `from` and before `to`. */
  async fetch(tokens, from, to) {
    const needed = tokens.slice(Math.max(0, from - MAX_CHARACTER_TOKENS), to + 1);
    await this.#learn(needed.map((token) => String(token.id)));
    await this.#learn(needed.flatMap((token) => this.#piecesEndingAt(tokens, token.position)));
  }

  /** Undefined until it is fetched. A character goes to the token that ends it. */
  textOf(tokens, position, isFinal) {
    const alone = this.#texts.get(String(tokens[position].id));
    if (!alone?.includes(BROKEN)) return alone;
    const texts = this.#piecesEndingAt(tokens, position).map((key) => this.#texts.get(key));
    const before = this.#piecesEndingAt(tokens, position - 1).map((key) => this.#texts.get(key));
    if ([...texts, ...before].includes(undefined)) return undefined;
    const added = texts.map((text, n) => whole(text).slice(whole(before[n - 1] ?? "").length));
    const text = added.find((each) => each.length > added[0].length) ?? added[0];
    const isLastPart = tokens[position + 1] ? !this.#isPart(tokens[position + 1]) : isFinal;
    const isCut = isLastPart && texts.every((each) => each.endsWith(BROKEN));
    return isCut ? text + BROKEN : text;
  }
}
