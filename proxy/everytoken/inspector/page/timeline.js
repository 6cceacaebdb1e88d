// Turns one choice of a record into its chunks and its tokens.

const KINDS = { c: "content", r: "reasoning", t: "tool", s: "silent" };

/** What a stall is, `explain` alone decides: there is none until its story has come. */
export function timelineOf(record, position, story) {
  const choice = record.choices[position];
  const times = (choice?.chunk_at_us ?? []).map((us) => us / 1e6);
  const gaps = times.slice(1).map((at, before) => at - times[before]);
  const isKnown = story && choice?.gaps_observed !== false;
  const stallFrom = isKnown ? story.stall_from_s : Infinity;
  const pace = story?.pace_s ?? (gaps.length ? (times.at(-1) - times[0]) / gaps.length : 0);

  // These slow gaps, in order, are only a slower pace.
  const paced = [...(story?.paced ?? [])].reverse();
  const isPaced = (middle) => {
    while (paced.at(-1)?.[1] < middle) paced.pop();
    return paced.at(-1)?.[0] < middle;
  };

  const tokens = [];
  const chunks = times.map((at, position) => {
    const gap = position ? gaps[position - 1] : null;
    const chunk = {
      at,
      gap,
      stall: gap >= stallFrom && !isPaced(at - gap / 2),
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
  return { chunks, tokens, hasIds, pace, stalls, tail, ...phases };
}
