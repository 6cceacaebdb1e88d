"""Small models with random weights, and their fp32 logprobs from transformers.

The transformers that vLLM 0.18.1 takes has no Qwen3.5. On text, Qwen3-Next is the
same network, with GDN's input projections stored in another order. Its rotary embedding has one
axis, so we give it Qwen3.5's three.
"""

from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3NextConfig, Qwen3NextForCausalLM
from transformers.models.qwen3_next import modeling_qwen3_next

from benchmarks.kernels.model import (
    QWEN_27B,
    QWEN_35B_A3B,
    ROTARY,
    layer_types,
    write_model,
    write_tokenizer,
)
from tests.plugin import pictures, quantised

FAVOURITE = 7  # the token that a drafting model proposes
# The 27B model's heads, on a narrow stream.
FOR_A_CARD = QWEN_27B | {
    "vocab_size": 1024,
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "intermediate_size": 2560,
    "max_position_embeddings": 8192,
}
# The 35B's widths, so that our kernels take its tiles.
WITH_EXPERTS = QWEN_35B_A3B | {
    "vocab_size": 1024,
    "num_hidden_layers": 4,
    "num_experts": 64,
    "max_position_embeddings": 8192,
}
WIDTHS_OF_THE_122B = WITH_EXPERTS | {
    "hidden_size": 3072,
    "num_attention_heads": 32,
    "linear_num_value_heads": 64,
    "num_experts": 32,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
FOR_THE_INTERPRETER = FOR_A_CARD | {
    "vocab_size": 64,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "hidden_size": 64,
    "intermediate_size": 128,  # the least that is multiplied in 8 bits
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
FEW_EXPERTS = FOR_THE_INTERPRETER | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def _randomise(model, dtype):
    """Unit gain throughout, so that every part moves the logits."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-6, 0, len(weight)))
        elif name.endswith("linear_attn.norm.weight"):
            weight.normal_(1, 0.2)
        elif weight.dim() == 1:
            weight.normal_(0.3 if "self_attn" in name else 0, 0.2)
        else:
            weight.normal_(0, 1 if "embed" in name else weight.shape[-1] ** -0.5)
        weight.copy_(weight.to(dtype))


def _checkpoint(model, shape):
    keys, size = shape["linear_num_key_heads"], shape["linear_key_head_dim"]
    group = shape["linear_num_value_heads"] // keys
    for name, weight in model.state_dict().items():
        name = name.replace("model.", "model.language_model.")
        if "in_proj_qkvz" in name:
            parts = weight.unflatten(0, (keys, -1)).split([size] * 2 + [group * size] * 2, dim=1)
            *qkv, z = (part.flatten(0, 1) for part in parts)
            yield name.replace("qkvz", "qkv"), torch.cat(qkv)
            yield name.replace("qkvz", "z"), z
        elif "in_proj_ba" in name:
            for letter, part in zip("ba", weight.unflatten(0, (keys, -1)).chunk(2, 1), strict=True):
                yield name.replace("proj_ba", f"proj_{letter}"), part.flatten(0, 1)
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):  # from transformers 5
            stem, _, fused = name.rpartition(".")
            parts = fused.split("_")[:-1]
            for expert, own in enumerate(weight):
                for part, values in zip(parts, own.chunk(len(parts)), strict=True):
                    yield f"{stem}.{expert}.{part}_proj.weight", values.clone()
        else:
            yield name, weight


def _draft_layer(weights, shape):
    """A copy of the last layer. It is handed the stream's first value, so it drafts FAVOURITE."""
    last, size = (
        f"model.language_model.layers.{shape['num_hidden_layers'] - 1}.",
        shape["hidden_size"],
    )
    draft = {
        name.replace(last, "mtp.layers.0."): weight.clone()
        for name, weight in weights.items()
        if name.startswith(last)
    }
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    draft |= {f"mtp.{name}.weight": torch.zeros(size) for name in norms}
    return draft | {"mtp.fc.weight": torch.eye(size).repeat(1, 2)}


class _SmallModel:
    @torch.no_grad()
    def _steps(self, prompt, tokens):
        """The whole vocabulary's logprobs, before each of `tokens`."""
        return self._logits(prompt, tokens[:-1])[0, -len(tokens) :].log_softmax(-1).cpu()

    def _logits(self, prompt, tokens):
        ids = torch.tensor([prompt + tokens], device=self.model.device)
        return self.model(ids, use_cache=False).logits

    def logprobs(self, prompt, tokens):
        return self._steps(prompt, tokens)[range(len(tokens)), tokens].tolist()

    def error(self, replies):
        """The root mean square error of all the logprobs of all the replies' tokens."""
        errors = [
            self._steps(reply["prompt"], reply["tokens"]) - torch.tensor(reply["logprobs"])
            for reply in replies
        ]
        return torch.cat(errors).square().mean().sqrt().item()


class SmallQwen(_SmallModel):
    @torch.no_grad()
    def __init__(self, folder, shape, dtype, device, *, drafting=False, kind=None):
        self.folder = folder
        config = {"num_experts": 0, "layer_types": layer_types(shape), **shape, **ROTARY}
        config |= {"tie_word_embeddings": False}
        # Where other packages' kernels are installed, transformers would take them.
        plain = dict.fromkeys(["FusedRMSNormGated", "chunk_gated_delta_rule", "causal_conv1d_fn"])
        # From transformers 5 on, these names are its own PyTorch functions.
        plain = plain if hasattr(modeling_qwen3_next, "FusedRMSNormGated") else {}
        with torch.device(device), mock.patch.dict(vars(modeling_qwen3_next), plain):
            self.model = Qwen3NextForCausalLM(Qwen3NextConfig(**config)).eval()
        narrow = getattr(torch, dtype)
        _randomise(self.model, narrow)
        self._tower = pictures.make_tower(shape["hidden_size"]).to(device)
        for name, weight in self._tower.named_parameters():
            if weight.dim() > 1 and "pos_embed" not in name:
                weight.normal_(0, weight[0].numel() ** -0.5)
            weight.copy_(weight.to(narrow))
        if drafting:
            self._favour_one_token(narrow)
        for name, weight in self.model.named_parameters():
            if kind and quantised.is_quantised(name, kind):
                weight.copy_(quantised.rounded(weight, kind))
        exact = dict(_checkpoint(self.model, shape))
        exact |= _draft_layer(exact, shape) if drafting else {}
        exact |= {f"model.visual.{name}": each for name, each in self._tower.named_parameters()}
        weights = {name: each.to(narrow) for name, each in exact.items()}
        more = {"vision_config": pictures.tower_shape(shape["hidden_size"])}
        if kind:
            more |= quantised.config(kind, exact)
            for name, weight in exact.items():
                weights |= quantised.stored(name, weight, kind)
        write_model(folder, shape, dtype, **more)
        pictures.write_processor(folder)
        save_file(
            {name: each.cpu() for name, each in weights.items()}, folder / "model.safetensors"
        )

    def _favour_one_token(self, dtype):
        """It gets about 0.6 of the probability everywhere, through the stream's first value."""
        head, size = self.model.lm_head.weight, self.model.config.hidden_size
        self.model.model.embed_tokens.weight[:, 0] = round(size**0.5)
        head[:, 0] = head[FAVOURITE] = 0
        head[FAVOURITE, 0] = 1
        logits = self._logits(list(range(8, 60)), [])[0]
        others = logits.index_fill(1, torch.tensor(FAVOURITE).to(head.device), -torch.inf)
        wanted = others.logsumexp(1).mean() + 0.5
        head[FAVOURITE, 0] = (wanted / logits[:, FAVOURITE].mean()).to(dtype)

    def _logits(self, prompt, tokens):
        ids = torch.tensor(prompt + tokens, device=self.model.device)
        inputs = self.model.model.embed_tokens(ids)
        if pictures.PAD in prompt:
            seen = pictures.embed(self._tower, self.folder)
            inputs[prompt.index(pictures.PAD) :][: len(seen)] = seen
        # Frequencies take the three axes in turn.
        half = self.model.config.head_dim // 8
        places = pictures.positions(prompt, len(ids))[torch.arange(half) % 3].T
        angles = places * ROTARY["rope_theta"] ** -(torch.arange(half) / half)
        angles = angles.repeat(1, 2)[None].to(inputs.device)
        turns = angles.cos(), angles.sin()
        with mock.patch.object(self.model.model.rotary_emb, "forward", return_value=turns):
            return self.model(inputs_embeds=inputs[None], use_cache=False).logits


class SmallLlama(_SmallModel):
    """Two layers of SmolLM2-135M's shape, which `make run` serves with the kernels on a card."""

    @torch.no_grad()
    def __init__(self, folder, dtype, device):
        self.folder = folder
        shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
        shape |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 64}
        if device == "cpu":  # the interpreter would take minutes
            shape |= {"hidden_size": 192, "intermediate_size": 64, "num_hidden_layers": 1}
            shape |= {"num_attention_heads": 3, "num_key_value_heads": 1}
        # A tied head has the embedding's weights, so those are scaled as a head's.
        config = LlamaConfig(
            **shape,
            max_position_embeddings=8192,
            tie_word_embeddings=True,
            initializer_range=shape["hidden_size"] ** -0.5,
        )
        torch.manual_seed(0)
        model = LlamaForCausalLM(config).eval()
        for weight in model.parameters():
            weight.copy_(weight.to(getattr(torch, dtype)))
        model.save_pretrained(folder)
        write_tokenizer(folder, shape["vocab_size"])
        self.model = model.to(device)


def format_of(kind):
    formats = (*quantised.FORMATS, quantised.PARTLY_INT8)
    return next((each for each in formats if kind.endswith(each)), None)


def make(kind, folder):
    """`llama`, or a Qwen3.5, whose kind is any of `drafting-experts-122b-` and then a format."""
    on_card = torch.cuda.is_available()
    dtype, device = ("bfloat16", "cuda") if on_card else ("float16", "cpu")
    if kind == "llama":
        return SmallLlama(folder, dtype, device)
    shape = FOR_A_CARD if on_card else FOR_THE_INTERPRETER
    if "experts" in kind:
        shape = WITH_EXPERTS if on_card else FEW_EXPERTS
    if "122b" in kind:
        shape = WIDTHS_OF_THE_122B
    special = {"kind": format_of(kind), "drafting": kind.startswith("drafting")}
    return SmallQwen(folder, shape, dtype, device, **special)
