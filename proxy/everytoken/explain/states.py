"""Cuts requests' stays in one rank into spans of one state, and its steps into shares.

Between reaching the engine and leaving it, a request is always in one of four states: it decodes,
its prompt is read, it has a place but the step passes it over, or it is kept out of the batch.
"""

import numpy as np

from everytoken.explain.account import Kind
from everytoken.explain.curve import Bools, Curve, Floats, Ints, places_of, ratio, sum_by
from everytoken.explain.holders import by_step
from everytoken.store.ranks import LIMITS, Rank, Rows

DECODING, READING, PASSED_OVER, KEPT_OUT = range(4)
OUT = (PASSED_OVER, KEPT_OUT)


class States:
    """A span's `owner` is a place in `subjects`, whose stays in the rank are the `chosen`."""

    def __init__(self, rank: Rank, subjects: Rows, chosen: Ints) -> None:
        stays, reads, size = rank.stays[chosen], rank.reads, len(chosen)
        self.arrived: Floats = subjects["started_at"] + subjects["upload_s"]
        self.ended: Floats = subjects["started_at"] + subjects["duration_s"]
        self.sent = stays["sent"].clip(self.arrived, self.ended)
        self.left = stays["left"].clip(self.sent, self.ended)
        decoder = places_of(rank.decodes["stay"], chosen)
        self.subject_of_read = reader = places_of(reads["stay"], stays["number"])
        decodes, own = rank.decodes[decoder >= 0], reads[reader >= 0]
        decoder, reader, read_in = (
            decoder[decoder >= 0],
            reader[reader >= 0],
            rank.steps[own["step"]],
        )

        # An empty span closes a wait: one where it was preempted, and one at its end.
        preempted = rank.holds[rank.holds["end"] < rank.stays["left"][rank.holds["stay"]]]
        loser = places_of(preempted["stay"], chosen)
        closes = np.append(preempted["end"][loser >= 0], np.full(size, np.inf))
        owner = np.concatenate([decoder, reader, loser[loser >= 0], np.arange(size)])
        start = np.concatenate([decodes["start"], read_in["start"], closes])
        end = np.concatenate([decodes["end"], read_in["end"], closes])
        state = np.repeat([DECODING, READING, KEPT_OUT], [len(decoder), len(reader), len(closes)])
        first_share = own["share"] * ~own["is_again"]
        is_again = np.zeros(len(owner), bool)
        is_again[len(decoder) : len(decoder) + len(reader)] = own["is_again"]
        own_share = np.concatenate([np.zeros(len(decoder)), first_share, np.zeros(len(closes))])
        order = np.lexsort((start, owner))
        owner, state, own_share = owner[order], state[order], own_share[order]
        start, end = (each[order].clip(self.sent[owner], self.left[owner]) for each in (start, end))
        since = np.where(np.diff(owner, prepend=-1) > 0, self.sent[owner], np.roll(end, 1))
        before = np.where(np.roll(state, 1) == KEPT_OUT, KEPT_OUT, PASSED_OVER)

        spans = (np.append(since, start), np.append(start, end))
        kept = spans[1] > spans[0]
        self.start, self.end = spans[0][kept], spans[1][kept]
        self.owner = np.append(owner, owner)[kept]
        self.state = np.append(before, state)[kept]
        self.own_share = np.append(np.zeros(len(owner)), own_share)[kept]
        self.is_again = np.append(np.zeros(len(owner), bool), is_again[order])[kept]
        # Its first token came from its last read before it decoded.
        answered = np.where(stays["output_tokens"] > 0, self.sent, np.inf)
        decoded = np.full(size, np.inf)
        np.minimum.at(decoded, decoder, decodes["start"])
        is_before = read_in["start"] < decoded[reader]
        np.maximum.at(answered, reader[is_before], read_in["end"][is_before])
        self.is_late = self.start >= answered[self.owner]

    def by_owner(self, seconds: Floats) -> Floats:
        return sum_by(self.owner, seconds, len(self.sent))

    def counting(self, spans: Bools) -> Curve:
        return Curve.of(self.start[spans], self.end[spans])


class Shares:
    """What each moment of a step costs a request in each state, and for which read or lack."""

    def __init__(self, rank: Rank) -> None:
        steps, reads = rank.steps, rank.reads
        pace, read = steps["pace_share"].astype(float), steps["read_share"].astype(float)
        tokens = sum_by(reads["step"], reads["tokens"] * 1.0, len(steps))
        # To read a request again is not its own doing, so `preemptions` shares that out.
        is_again = reads["is_again"]
        self.of_reads = reads["share"] * ~is_again
        self.read = by_step(steps, sum_by(reads["step"], self.of_reads, len(steps)))
        self.frozen = by_step(steps, np.where(pace + read < 0.999, 1 - pace - read, 0))
        lost = {name: pace * (steps["limit"] == code) for code, name in enumerate(LIMITS)}
        served = steps["decoding"] + np.bincount(reads["step"], minlength=len(steps))
        # One that has a place can lack only tokens, whatever keeps others out.
        starved = {PASSED_OVER: pace * (steps["running"] > served), KEPT_OUT: lost["tokens"]}
        of_tokens = ratio(reads["tokens"] * 1.0, tokens[reads["step"]])
        hogs = {state: starved[state][reads["step"]] * of_tokens for state in OUT}
        self.of_hogs = {state: shares * ~is_again for state, shares in hogs.items()}
        self.hogged = {
            state: by_step(steps, sum_by(reads["step"], shares, len(steps)))
            for state, shares in self.of_hogs.items()
        }
        self.of_hogs_again = {state: shares[is_again] for state, shares in hogs.items()}
        self.lost: dict[tuple[Kind, int], Floats] = {
            ("full", KEPT_OUT): lost["places"],
            ("cache", KEPT_OUT): lost["cache"],
            **{("decode", state): starved[state] * (tokens == 0) for state in OUT},
        }
