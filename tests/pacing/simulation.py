"""An engine in simulated time: vLLM's loop and its cuts, with a host and a card that take time.

The default costs are those of Qwen3.5-27B on an H200, as docs/performance.md has them.
"""

import itertools
import random
from collections import deque
from dataclasses import dataclass, field

from everytoken_engine.scheduling.forecast import Shape
from everytoken_engine.scheduling.pacer import Batch, Pacer
from everytoken_engine.scheduling.shares import Share


@dataclass(frozen=True)
class Machine:
    weights_s: float = 0.012
    token_s: float = 80e-6
    pair_s: float = 0.6e-9
    scored_s: float = 8e-6
    least_queries: int = 0  # attention takes as long for fewer, since they do not fill the card
    decode_s: float = 0.1e-3
    context_s: float = 15e-9
    launch_decode_s: float = 0.003
    launch_mixed_s: float = 0.053
    launch_uncaptured_s: float = 0.107
    graph_tokens: int = 512
    host_noise: float = 0.03
    card_noise: float = 0.01
    hiccups: float = 0.0  # the share of launches that take up to twice as long
    is_asynchronous: bool = True
    has_own_worker: bool = False  # as with two cards, where the core does not wait for a launch
    experts_s: float = 0.0  # to read them all, which a few dozen tokens do
    block: int = 0  # of a hybrid model's prefix cache
    goes_below_a_block: bool = True
    drafts: int = 0
    budget: int = 8192
    places: int = 256
    cache_tokens: int = 10**7

    def card_s(self, shape):
        products_s = (self.weights_s**3 + (shape.tokens * self.token_s) ** 3) ** (1 / 3)
        decodes_s = shape.decoding * self.decode_s + shape.context * self.context_s
        products_s += shape.scored * self.scored_s
        products_s += self.experts_s * (1 - 0.97**shape.tokens)
        return (
            products_s
            + decodes_s
            + max(shape.pairs, shape.depths * self.least_queries) * self.pair_s
        )

    def launch_s(self, shape):
        if not shape.reading:
            return self.launch_decode_s
        is_captured = shape.tokens <= self.graph_tokens
        return self.launch_mixed_s if is_captured else self.launch_uncaptured_s


@dataclass(eq=False)
class Request:
    at: float
    length: int
    output: int = 1
    share: Share = field(default_factory=Share)
    is_stream: bool = True
    is_scored: bool = False
    cached: int = 0
    hashes: tuple = ()
    computed: int = 0
    planned_tokens: int = 0
    times: list = field(default_factory=list)
    reads: list = field(default_factory=list)  # when, and how many

    @property
    def ttft_s(self):
        return self.times[0] - self.at

    def gaps_s(self, since=0.0, until=float("inf")):
        pairs = itertools.pairwise(self.times)
        return [end - start for start, end in pairs if since < end <= until]


class Simulation:
    """Without a gap it is stock, with `cap` as its --long-prefill-token-threshold."""

    hash_tokens = 16

    def __init__(self, machine, max_gap_s=None, *, cap=0, seed=0):
        self.machine, self.now, self.said, self.steps = machine, 0.0, [], []
        self.pacer = Pacer(
            max_gap_s or 1, self, graph_tokens=machine.graph_tokens, say=self.said.append
        )
        self.freezes_s = deque()  # added to the next launches of steps that read
        self._is_paced, self._cap = max_gap_s is not None, cap or machine.budget
        self._random = random.Random(seed)
        self._coming, self._requests, self._cache = [], {}, set()
        self._under_way, self._launched_at, self._card_free_at = deque(), 0.0, 0.0

    def send(self, length, output=1, *, after_s=0.0, **more):
        self._coming.append(request := Request(self.now + after_s, length, output, **more))
        self._coming.sort(key=lambda each: each.at)
        return request

    def open_streams(self, count=4, length=100):
        streams = [self.send(length, 10**9) for _ in range(count)]
        self.run_until(lambda: all(len(stream.times) > 20 for stream in streams))
        return streams

    def answer(self, *requests):
        self.run_until(lambda: all(request.times for request in requests))

    def run_until(self, is_done, limit_s=3600):
        deadline = self.now + limit_s
        while not is_done():
            assert self.now < deadline, "something starves"
            self._turn()

    def blocks_for(self, tokens):
        return tokens

    def cached_tokens(self, prompt):
        request = self._requests[prompt]
        hits = sum(1 for _ in itertools.takewhile(self._cache.__contains__, request.hashes))
        return min(request.length - 1, max(request.cached, hits * self.hash_tokens))

    def cut(self, prompt, tokens):
        block, start = self.machine.block, prompt.offset
        if not block:
            return tokens
        if not self.machine.goes_below_a_block:
            tokens = min(prompt.unread, max(block, tokens))
        end = start + tokens
        if end < prompt.length and end // block * block > start:
            end = end // block * block
        stops = (-(-start // block) * block, prompt.length // block * block)
        return min((stop for stop in stops if start < stop < end), default=end) - start

    def _turn(self):
        if not (self._requests or self._under_way):
            self.now = max(self.now, self._coming[0].at)
        while self._coming and self._coming[0].at <= self.now:
            request = self._coming.pop(0)
            prompt = self.pacer.prompt("", request.share, is_stream=request.is_stream)
            prompt.length, prompt.hashes = request.length, request.hashes
            prompt.is_scored = request.is_scored
            self._requests[prompt] = request
            prompt.offset = self.cached_tokens(prompt)
        has_launched = self._launch()
        if self._under_way and not (
            has_launched and self.machine.is_asynchronous and len(self._under_way) < 2
        ):
            self._take_result()
        elif not has_launched:
            self.now += 0.001

    def _launch(self):
        machine, requests = self.machine, self._requests
        running = [p for p in requests if p.is_admitted]
        decoders = [requests[p] for p in running if not p.unread]
        decoders = [each for each in decoders if each.planned_tokens < each.output]
        batch = Batch(
            decodes=Shape(
                len(decoders) * (1 + machine.drafts), sum(each.length for each in decoders)
            ),
            streams=sum(each.is_stream for each in decoders),
            budget=machine.budget,
            places=machine.places - len(running),
            free_blocks=machine.cache_tokens - sum(p.offset for p in running),
        )
        prompts = [p for p in requests if p.unread]
        plan = self.pacer.plan(batch, prompts) if self._is_paced else self._stock(batch, prompts)
        reads, free = {}, batch.free_blocks
        for prompt, tokens in plan.items():
            if not prompt.is_admitted and prompt.length > free:
                break
            reads[prompt] = tokens
        key = len(self.steps)
        self.pacer.planned(key, batch, reads, self.now)
        shape = batch.decodes
        for prompt, tokens in reads.items():
            shape = shape.with_read(offset=prompt.offset, tokens=tokens, is_scored=prompt.is_scored)
            first, prompt.is_admitted = prompt.offset // self.hash_tokens, True
            prompt.offset += tokens
            self._cache.update(prompt.hashes[first : prompt.offset // self.hash_tokens])
            requests[prompt].reads.append((self.now, tokens))
            decoders += [] if prompt.unread else [requests[prompt]]
        if not shape.tokens:
            return False
        assert shape.tokens <= machine.budget
        assert sum(p.offset for p in requests if p.is_admitted) <= machine.cache_tokens
        assert sum(p.is_admitted for p in requests) <= machine.places
        for request in decoders:
            request.planned_tokens += 1
        launch_s = machine.launch_s(shape) * self._random.lognormvariate(0, machine.host_noise)
        launch_s *= 1 + self._random.random() * (self._random.random() < machine.hiccups)
        launch_s += self.freezes_s.popleft() if self.freezes_s and reads else 0.0
        card_s = machine.card_s(shape) * self._random.lognormvariate(0, machine.card_noise)
        began = max(self.now, self._launched_at)
        self._launched_at = began + launch_s
        self._card_free_at = max(self._launched_at, max(self._card_free_at, began) + card_s)
        self.now = self.now + 1e-4 if machine.has_own_worker else self._launched_at
        self._under_way.append((key, self._card_free_at, decoders))
        self.steps.append(shape)
        return True

    def _stock(self, batch, prompts):
        plan, budget, places = {}, batch.budget - batch.decodes.tokens, batch.places
        for prompt in prompts:
            places -= not prompt.is_admitted
            if budget <= 0 or places < 0:
                break
            plan[prompt] = self.cut(prompt, min(budget, self._cap, prompt.unread))
            budget -= plan[prompt]
        return plan

    def _take_result(self):
        key, ready_at, gainers = self._under_way.popleft()
        self.now = max(self.now, ready_at)
        self.pacer.ended(key, self.now)
        for request in gainers:
            request.times.append(self.now)
        if any(len(request.times) >= request.output for request in gainers):
            self._requests = {p: r for p, r in self._requests.items() if len(r.times) < r.output}
