// The text of token ids, asked of the engine once and then remembered.

import { api } from "./common.js";

const BATCH = 128;
const MAX_REMEMBERED = 200_000;
const MAX_PIECE_IDS = 16;
const BROKEN = "\uFFFD";

const texts = new Map();

export const forgetNames = () => texts.clear();

async function learn(pieces) {
  const unknown = [...new Set(pieces.map(String))].filter((key) => !texts.has(key));
  for (let start = 0; start < unknown.length; start += BATCH) {
    const keys = unknown.slice(start, start + BATCH);
    const reply = await api("names", keys.map((key) => key.split(",").map(Number)));
    keys.forEach((key, position) => texts.set(key, reply[position]));
  }
}

/** Runs of tokens that each hold part of a character, cut after one that showed something. */
function brokenRuns(tokens) {
  const runs = [[]];
  for (const token of tokens) {
    const broken = token.text?.includes(BROKEN);
    if (broken) runs.at(-1).push(token);
    const shown = token.chunk && token.chunk.kind !== "silent";
    const endsChunk = shown && token.position === token.chunk.first + token.chunk.size - 1;
    if (!broken || endsChunk || runs.at(-1).length === MAX_PIECE_IDS) runs.push([]);
  }
  return runs.filter((run) => run.length > 1);
}

const idsOf = (run) => run.map((token) => token.id);

/** Sets `text` on each token whose text is known. A character goes to the token that ends it. */
export function applyNames(tokens) {
  for (const token of tokens) token.text = texts.get(String(token.id));
  const runs = brokenRuns(tokens);
  for (const run of runs) {
    const whole = texts.get(String(idsOf(run)));
    if (whole === undefined) continue;
    for (const token of run) token.text = token === run.at(-1) ? whole : "";
  }
  return runs;
}

export async function fetchNames(tokens) {
  if (texts.size > MAX_REMEMBERED) forgetNames();
  await learn(tokens.map((token) => [token.id]));
  await learn(applyNames(tokens).map(idsOf));
}
