"""What the operations are told of the server, and of the step that it is running."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.attention.batch import Batch
from everytoken_kernels.gdn.reference import State


@dataclass(frozen=True, kw_only=True)
class Limits:
    dtype: str
    context: int  # the longest request
    chunk: int  # the most tokens in a step
    requests: int  # the most in a step
    graph_tokens: int = 0  # of the largest captured graph
    drafts: int = 0
    prefix_caching: bool = False

    @property
    def decode_tokens(self) -> int:
        """The most that a step without a prompt has, padding included."""
        return max(self.requests * (1 + self.drafts), self.graph_tokens)


class AttentionStep(NamedTuple):
    batch: Batch
    most_new: int  # tokens in one row
    has_decodes: bool

    @property
    def has_prefills(self) -> bool:
        return self.batch.first_prefill < len(self.batch.lengths)


class GdnRows(NamedTuple):
    """A step's rows that verify no drafts."""

    slots: torch.Tensor
    starts: torch.Tensor
    resumes: torch.Tensor | None  # None where every row decodes
    checkpoints: tuple[torch.Tensor, torch.Tensor] | None  # each row's offset and slot
    tokens: torch.Tensor | None  # their places, if rows with drafts lie among them


class GdnDrafts(NamedTuple):
    slots: torch.Tensor  # (rows, 1 + drafts): where the state after each token goes
    starts: torch.Tensor
    accepted: torch.Tensor  # how many of each row's last step's tokens were kept
    tokens: torch.Tensor | None  # their places, if other rows lie among them


class GdnStep(NamedTuple):
    state: State
    tokens: int  # a graph's padding may follow them
    plain: GdnRows | None
    drafts: GdnDrafts | None

    @property
    def has_prefills(self) -> bool:
        return self.plain is not None and self.plain.resumes is not None
