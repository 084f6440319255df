"""Whisper as two graphs over the checkpoint's own layers. The recipe holds their answers to transformers'."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}{part}_{layer}" for layer in range(layers) for part in ("key", "value")]


class Encoder(nn.Module):
    """From features to the keys and values that each layer of the decoder attends to."""

    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder
        self.keys = nn.ModuleList(layer.encoder_attn.k_proj for layer in whisper.model.decoder.layers)
        self.values = nn.ModuleList(layer.encoder_attn.v_proj for layer in whisper.model.decoder.layers)
        self.heads = whisper.config.decoder_attention_heads

    def forward(self, features: Tensor) -> list[Tensor]:
        encoder = self.encoder
        x = functional.gelu(_convolved(encoder.conv1, features.transpose(1, 2)))
        x = functional.gelu(_convolved(encoder.conv2, x))
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        for layer in encoder.layers:
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            key, value = (_by_head(part, normed, attention.num_heads) for part in (attention.k_proj, attention.v_proj))
            x = _fed_forward(layer, x + _attended(attention, normed, key, value))
        x = encoder.layer_norm(x)
        outputs = []
        for key_of, value_of in zip(self.keys, self.values, strict=True):
            outputs += [_by_head(key_of, x, self.heads), _by_head(value_of, x, self.heads)]
        return outputs


class Decoder(nn.Module):
    """From new tokens and both caches to the next token's logits and the longer cache."""

    writes_to_inputs = False  # so the export need not copy the encoder's keys and values for each token

    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, ids: Tensor, **cache: Tensor) -> list[Tensor]:
        decoder, past = self.decoder, cache["past_key_0"].shape[2]
        every_position = torch.arange(past + ids.shape[1], device=ids.device)
        positions = every_position[past:]
        x = decoder.embed_tokens(ids) + functional.embedding(positions, decoder.embed_positions.weight)
        causal = torch.where(every_position <= positions[:, None], 0.0, -1e4)
        present = []
        for index, layer in enumerate(decoder.layers):
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            key = torch.cat([cache[f"past_key_{index}"], _by_head(attention.k_proj, normed, attention.num_heads)], 2)
            value = torch.cat(
                [cache[f"past_value_{index}"], _by_head(attention.v_proj, normed, attention.num_heads)], 2
            )
            present += [key, value]
            x = x + _attended(attention, normed, key, value, causal)
            heard = cache[f"cross_key_{index}"], cache[f"cross_value_{index}"]
            x = _fed_forward(layer, x + _attended(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *heard))
        return [self.head(decoder.layer_norm(x[:, -1])), *present]


def _convolved(convolution: Any, x: Tensor) -> Tensor:
    """A convolution over three frames as one matrix product, which int8 can run with no calibrated range."""
    padded, stride = functional.pad(x, (0, 0, 1, 1)), convolution.stride[0]
    taps = torch.cat([padded[:, :-2:stride], padded[:, 1:-1:stride], padded[:, 2::stride]], 2)
    return functional.linear(taps, convolution.weight.transpose(1, 2).flatten(1), convolution.bias)


def _by_head(projection: Any, x: Tensor, heads: int) -> Tensor:
    projected: Tensor = projection(x)
    return projected.reshape(1, -1, heads, projection.out_features // heads).transpose(1, 2)


def _attended(attention: Any, x: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    query = _by_head(attention.q_proj, x, attention.num_heads)
    by_head = functional.scaled_dot_product_attention(query, key, value, mask, scale=attention.scaling)
    mixed: Tensor = attention.out_proj(by_head.transpose(1, 2).reshape(1, -1, attention.embed_dim))
    return mixed


def _fed_forward(layer: Any, x: Tensor) -> Tensor:
    added: Tensor = layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
    return x + added
