"""A worker's part in the proof: it notes the served logits, and has stock read the same tokens."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from everytoken_engine.compat.engine import Engine
from everytoken_engine.proof.steps import Scope, Served
from everytoken_engine.proof.verdict import Allowance, Sketcher, Verdict, judge
from everytoken_kernels.linear.kernel import ROW_LIMITS

_MOST_TEXTS = 32  # in one of stock's steps. Each has a recurrent state of some megabytes
_MOST_TOKENS = 2048  # in one of those, unless a single text is longer
_MOST_HEAD_ROWS = 64

Text = tuple[int, ...]


class Witness:
    def __init__(
        self,
        engine: Engine,
        *,
        allowance: Allowance,
        gdn_by_token: bool,
        repeats: int = 0,
        whole_up_to: int = 0,
    ) -> None:
        self._repeats, self._whole_up_to = repeats, whole_up_to
        self._engine, self._allowance, self._gdn_by_token = engine, allowance, gdn_by_token
        self._model, self._sketch = engine.whole_model(), Sketcher()
        self._served: list[torch.Tensor] = []
        self._noting = self._model.noting_logits(
            lambda rows: self._served.append(self._sketch(rows))
        )

    def scope(self) -> Scope:
        engine, limits = self._engine, self._engine.limits
        tokens, requests = engine.graph_sizes()
        tiles = [limit for limit in ROW_LIMITS if limit < 2 * limits.decode_tokens]
        return Scope(
            vocabulary=engine.vocabulary,
            context=engine.context,
            chunk=limits.chunk,
            requests=limits.requests,
            drafts=limits.drafts,
            step_sizes=tuple(sorted({*tokens, *tiles})),
            batch_sizes=tuple(requests),
            repeats=self._repeats,
            page=engine.block_size if self._repeats else 0,
            whole_up_to=self._whole_up_to,
        )

    @torch.inference_mode()
    def judge(self, served: Served) -> Verdict | None:
        """Every rank runs stock, and the first one gives the verdict."""
        self._noting.close()
        rows = [(step.kind, row) for step in served.steps for row in step.rows]
        texts = _covering(served.texts)
        kept = {at: (texts[row[0]], row[1] - 1) for at, (_, row) in enumerate(rows) if row}
        wanted: dict[Text, set[int]] = {}
        for text, position in kept.values():
            wanted.setdefault(text, set()).add(position)
        with self._model.as_stock(gdn_by_token=self._gdn_by_token):
            stock, nudged = (self._by_stock(wanted, nudge=nudge) for nudge in (False, True))
        self._engine.reseed()
        if not self._engine.is_first_rank:
            return None
        if (noted := sum(map(len, self._served))) != len(rows):
            raise RuntimeError(f"the steps gave {noted} rows of logits, and not {len(rows)}")
        return judge(
            served=torch.cat(self._served).cpu()[list(kept)],
            stock=torch.stack([stock[place] for place in kept.values()]),
            nudged=torch.stack([nudged[place] for place in kept.values()]),
            kinds=[rows[at][0] for at in kept],
            allowance=self._allowance,
        )

    def _by_stock(
        self, wanted: Mapping[Text, set[int]], *, nudge: bool
    ) -> dict[tuple[Text, int], torch.Tensor]:
        """The sketch of the logits at each of those positions."""
        found: dict[tuple[Text, int], torch.Tensor] = {}
        for texts in self._batches(list(wanted)):
            states = self._model.last_states(texts, alter=_nudged if nudge else torch.clone)
            places = [(text, at) for text in texts for at in range(len(text))]
            rows = [row for row, (text, at) in enumerate(places) if at in wanted[text]]
            for first in range(0, len(rows), _MOST_HEAD_ROWS):
                some = rows[first : first + _MOST_HEAD_ROWS]
                if (logits := self._model.logits(states[some])) is not None:
                    sketches = self._sketch(logits).cpu()
                    found |= zip((places[row] for row in some), sketches, strict=True)
        return found

    def _batches(self, texts: Sequence[Text]) -> Iterator[list[Text]]:
        """They are kept small, since the cache may have taken nearly all of the card."""
        limits, batch = self._engine.limits, list[Text]()
        most = min(limits.chunk, _MOST_TOKENS)
        for text in texts:
            is_full = len(batch) == min(limits.requests, _MOST_TEXTS)
            if batch and (is_full or sum(map(len, batch)) + len(text) > most):
                yield batch
                batch = []
            batch.append(text)
        yield batch


def _covering(texts: Mapping[str, Sequence[int]]) -> dict[str, Text]:
    """For each request, a text that begins with all that it was fed. Many share one."""
    fed = {name: tuple(text[:-1]) for name, text in texts.items()}
    covers: dict[Text, Text] = {}
    cover: Text = ()
    for text in sorted({*fed.values()}, reverse=True):  # each follows those that begin with it
        cover = covers[text] = cover if cover[: len(text)] == text else text
    return {name: covers[text] for name, text in fed.items()}


def _nudged(values: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator(values.device).manual_seed(0)
    noise = torch.randn(values.shape, generator=generator, device=values.device)
    return (noise.mul_(torch.finfo(values.dtype).eps / 2).add_(1) * values).to(values.dtype)
