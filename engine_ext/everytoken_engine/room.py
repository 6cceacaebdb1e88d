"""How many sequences of a Qwen3.5 model can run at once, known before its weights are loaded.

Each figure errs towards more room, so a limit from here never holds back a sequence that could
have run. Where it is too high, vLLM refuses it, and `everytoken serve` starts again.
"""

from typing import Any, NamedTuple

FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_ROUND = 8  # graphs are captured for multiples of this


class Room(NamedTuple):
    blocks: int  # of the cache
    sequences: int


def parameters(text: Any) -> int:
    """Those of the projections and embeddings, from the language model's config."""
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    values = text.linear_num_value_heads * text.linear_value_head_dim
    heads = 3 * text.num_attention_heads + 2 * text.num_key_value_heads  # query, gate and output
    mixers = {"linear_attention": 2 * keys + 3 * values, "full_attention": heads * text.head_dim}
    if experts := getattr(text, "num_experts", 0):
        mlp = experts * text.moe_intermediate_size + text.shared_expert_intermediate_size
    else:
        mlp = text.intermediate_size
    layers = sum(mixers[kind] + 3 * mlp for kind in text.layer_types)
    embeddings = text.vocab_size * (1 if getattr(text, "tie_word_embeddings", False) else 2)
    return int((layers + embeddings) * text.hidden_size)


def room(text: Any, *, cache_bytes: float, state_item_bytes: int) -> Room:
    """A page is as large as a layer's state, and a running sequence has one in every layer.

    A block has a page in as many layers as there are of the rarer kind.
    """
    state = text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
    pages = max(0, int(cache_bytes // (state * state_item_bytes)))
    group = min(map(text.layer_types.count, set(text.layer_types)))
    sequences = pages // len(text.layer_types)
    if sequences > _ROUND:
        sequences += -sequences % _ROUND
    return Room(blocks=pages // group, sequences=sequences)
