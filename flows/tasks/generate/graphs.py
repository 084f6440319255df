"""An encoder-decoder model of transformers as two graphs: one for the input, and one for each token of the answer."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from flows.recipe import Recipe
from registry.tasks.decoding import PAST, PRESENT
from registry.tasks.generate import MOST_ROWS
from registry.tensors import MASK

_CROSS = "cross_"


class Encoder(nn.Module):
    """From tokens to the keys and values that each layer of the decoder attends to."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()
        self.projections = nn.ModuleList(_cross_projections(model))
        self.heads, self.head_size = _head_shape(model)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        states = self.encoder(input_ids=input_ids, attention_mask=_additive(attention_mask)).last_hidden_state
        return [part(states).unflatten(2, (self.heads, self.head_size)).transpose(1, 2) for part in self.projections]


class Decoder(nn.Module):
    """From each row's last token and both caches to the next token's logits and the longer cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        takes_cache = "cache" in inspect.signature(model.forward).parameters  # it depends on transformers' release
        self.cache_argument = "cache" if takes_cache else "past_key_values"

    def forward(self, ids: Tensor, attention_mask: Tensor, **held: Tensor) -> list[Tensor]:
        layers = len(held) // 4
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        cache.self_attention_cache = _cache_of([held[name] for name in _names(PAST, layers)])
        cache.cross_attention_cache = _cache_of([held[name] for name in _names(_CROSS, layers)])
        cache.is_updated = dict.fromkeys(range(layers), True)
        mask = _additive(attention_mask)
        logits = self.model(
            encoder_outputs=BaseModelOutput(mask[:, 0].transpose(1, 2)),  # only its shape is read
            attention_mask=mask,
            decoder_input_ids=ids,
            decoder_attention_mask=torch.zeros(1, 1, 1, 1, device=ids.device),  # the one new token sees all before it
            use_cache=True,
            **{self.cache_argument: cache},
        ).logits
        present = []
        for layer in cache.self_attention_cache.layers:
            present += [layer.keys, layer.values]
        return [logits[:, 0], *present]


class _FilledLayer(DynamicLayer):
    """It starts with no copy, and does not branch on whether it is empty, so one trace serves every step."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.dtype, self.device = keys.dtype, keys.device

    def get_seq_length(self) -> int:
        return self.keys.shape[2]


def cache_option(model: Any) -> dict[str, list[int]]:
    return dict.fromkeys(_names(PAST, len(_cross_projections(model)) // 2), _head_shape(model))


def graphs_of(model: Any, lengths: tuple[int, int], most_new_tokens: int) -> dict[str, Recipe]:
    """Recipes with no samples yet. `lengths` are the fewest and the most tokens of an input."""
    layers = len(_cross_projections(model)) // 2
    tokens, ranges = {0: "batch", 1: "length"}, {"batch": (1, MOST_ROWS), "length": lengths}
    encoder = Recipe(
        Encoder(model).eval(),
        (),
        axes={"input_ids": tokens, MASK: tokens},
        ranges=ranges,
        outputs=_names(_CROSS, layers),
    )
    axes = {"ids": {0: "batch"}, MASK: tokens}
    axes |= {name: {0: "batch", 2: "past"} for name in _names(PAST, layers)}
    axes |= {name: {0: "batch", 2: "length"} for name in _names(_CROSS, layers)}
    decoder = Recipe(
        Decoder(model).eval(),
        (),
        axes=axes,
        ranges={**ranges, "past": (0, most_new_tokens - 1)},
        outputs=["logits", *_names(PRESENT, layers)],
    )
    return {"encoder": encoder, "decoder": decoder}


def _names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}{part}_{layer}" for layer in range(layers) for part in ("key", "value")]


def _cache_of(tensors: Sequence[Tensor]) -> Cache:
    return Cache(layers=list(map(_FilledLayer, tensors[::2], tensors[1::2])))


def _additive(mask: Tensor) -> Tensor:
    """transformers takes a mask of four axes as it is, so the graph need not build one."""
    return (1 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min


def _cross_projections(model: Any) -> list[nn.Linear]:
    """Each layer's key, and then its value."""
    projections = []
    for name, module in model.get_decoder().named_modules():
        if name.endswith(".EncDecAttention"):
            projections += [module.k, module.v]
        elif name.endswith(".encoder_attn"):
            projections += [module.k_proj, module.v_proj]
    return projections


def _head_shape(model: Any) -> list[int]:
    """The number of the decoder's heads, and the size of each."""
    heads = getattr(model.config, "decoder_attention_heads", None) or model.config.num_heads
    return [heads, _cross_projections(model)[0].out_features // heads]
