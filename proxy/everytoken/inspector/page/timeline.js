// Turns one choice of a record into its chunks and its tokens.

const KINDS = { c: "content", r: "reasoning", t: "tool", s: "silent" };
const STALL_MEDIANS = 4;
const STALL_FLOOR_S = 0.1;
const LONE_STALL_S = 0.5;
const BURST_S = 0.002;

/** Chunks sent at once count as one. The longest wait is left out, as it may be the stall. */
function usualGap(gaps) {
  const apart = Float64Array.from(gaps.filter((gap) => gap >= BURST_S)).sort().slice(0, -1);
  return apart[Math.floor((apart.length - 1) / 2)];
}

export function timelineOf(record, position) {
  const choice = record.choices[position];
  const times = (choice?.chunk_at_us ?? []).map((us) => us / 1e6);
  const gaps = times.slice(1).map((at, before) => at - times[before]);
  const medianGap = usualGap(gaps) ?? 0;
  let stallFrom = medianGap ? Math.max(STALL_MEDIANS * medianGap, STALL_FLOOR_S) : LONE_STALL_S;
  if (!medianGap && gaps.length === 1) stallFrom *= 4; // it may be the engine's usual pace
  if (choice?.gaps_observed === false) stallFrom = Infinity;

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

  // The wait after the last chunk of an answer that has not finished: up to now, or to the end.
  const silence = record.duration_s - times.at(-1);
  const isCut = record.outcome !== "ok" && !choice?.finish_reason;
  const tail = isCut && silence >= stallFrom ? { at: record.duration_s, gap: silence } : undefined;
  const stalls = [...chunks.filter((chunk) => chunk.stall), ...(tail ? [tail] : [])];

  // Where ids and chunks do not add up, no id can be placed in time.
  const ids = choice?.token_ids ?? [];
  if (!chunks.length) ids.forEach((_, position) => tokens.push({ position }));
  const hasIds = ids.length === tokens.length;
  if (hasIds) for (const token of tokens) token.id = ids[token.position];

  const reasoning = chunks.find((chunk) => chunk.kind === "reasoning");
  const answer = chunks.find((chunk) => chunk.kind === "content" || chunk.kind === "tool");
  const reasoned = reasoning && (!answer || reasoning.at <= answer.at);
  const phases = { answer, reasoning: reasoned ? reasoning : undefined };
  return { chunks, tokens, hasIds, medianGap, stalls, tail, ...phases };
}
