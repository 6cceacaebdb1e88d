// Turns one choice of a record into its chunks and its tokens.

import { percentile } from "./common.js";

const KINDS = { c: "content", r: "reasoning", t: "tool", s: "silent" };
const STALL_MEDIANS = 4;
const STALL_FLOOR_S = 0.05;

export function timelineOf(choice) {
  const times = (choice?.chunk_at_us ?? []).map((us) => us / 1e6);
  const gaps = times.slice(1).map((at, before) => at - times[before]);
  const medianGap = percentile(gaps, 50) ?? 0;
  const stallFrom = Math.max(STALL_MEDIANS * medianGap, STALL_FLOOR_S);

  const tokens = [];
  const chunks = times.map((at, position) => {
    const gap = position ? gaps[position - 1] : null;
    const chunk = {
      at,
      gap,
      stall: gap >= stallFrom,
      kind: KINDS[choice.chunk_kinds[position]],
      first: tokens.length,
      size: choice.chunk_tokens[position],
    };
    for (let n = 0; n < chunk.size; n++) tokens.push({ position: tokens.length, chunk });
    return chunk;
  });

  // Where ids and chunks do not add up, no id can be placed in time.
  const ids = choice?.token_ids ?? [];
  if (!chunks.length) ids.forEach((_, position) => tokens.push({ position }));
  const hasIds = ids.length === tokens.length;
  if (hasIds) for (const token of tokens) token.id = ids[token.position];

  const reasoning = chunks.find((chunk) => chunk.kind === "reasoning");
  const answer = chunks.find((chunk) => chunk.kind === "content" || chunk.kind === "tool");
  const reasoned = reasoning && (!answer || reasoning.at <= answer.at);
  return { chunks, tokens, hasIds, medianGap, answer, reasoning: reasoned ? reasoning : undefined };
}
