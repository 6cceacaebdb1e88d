"""What this worker runs. Set once, after the model loads; read by the operations at each call."""

from dataclasses import dataclass, field

from everytoken_kernels.card import Settings


@dataclass
class Plan:
    settings: dict[str, Settings] = field(default_factory=dict)  # by the name of a trial that won
    stock_attention: str = "TRITON_ATTN"
    eight_bit: str | None = None
    eight_bit_rows: int = 0


PLAN = Plan()
