"""The CosyVoice3 DiT. Attribute names are those of its checkpoints, which therefore load strictly."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

MELS = 80
_TIME_FEATURES = 256
CONV_KERNEL = 31
_CONV_GROUPS = 16
MASKED = -1e9

Past = Callable[[Tensor], Tensor]  # puts the earlier frames' keys, or values, before those of this call


@dataclass(frozen=True)
class Sizes:
    dim: int
    depth: int
    heads: int
    dim_head: int
    ff_dim: int


class Student(nn.Module):
    """Estimates the velocity `v` of the state `x` at time `t`."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.time_embed = _TimeEmbedding(sizes.dim)
        self.input_embed = _InputEmbedding(sizes.dim)
        self.rotary_embed = _Rotary(sizes.dim_head)
        self.transformer_blocks = nn.ModuleList(_Block(sizes) for _ in range(sizes.depth))
        self.norm_out = _Modulation(sizes.dim, parts=2)
        self.proj_out = nn.Linear(sizes.dim, MELS)

    def forward(self, x: Tensor, mask: Tensor, mu: Tensor, t: Tensor, spks: Tensor, cond: Tensor) -> Tensor:
        time = functional.silu(self.time_embed(t)).unsqueeze(1)
        hidden = self.input_embed(x, cond, mu, spks)
        rotation = self.rotary_embed(hidden)
        valid = (mask != 0).to(hidden.dtype)
        key_bias, kept = ((1 - valid) * MASKED).unsqueeze(1), valid.transpose(1, 2)
        for block in self.transformer_blocks:
            hidden = block(hidden, time, rotation, key_bias, kept)
        scale, shift = self.norm_out(time)
        return self.proj_out(modulate(hidden, scale, shift, self.proj_out.in_features)).transpose(1, 2)


def modulate(hidden: Tensor, scale: Tensor, shift: Tensor, dim: int) -> Tensor:
    return functional.layer_norm(hidden, (dim,), eps=1e-6) * (1 + scale) + shift


class _TimeEmbedding(nn.Module):
    frequencies: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        half = _TIME_FEATURES // 2
        # Angles reach 1000, where one ulp of a frequency shows in the output: compute them once, in torch.
        frequencies = torch.exp(torch.arange(half, device="cpu").float() * -(math.log(10000) / (half - 1)))
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.time_mlp = nn.Sequential(nn.Linear(_TIME_FEATURES, dim), nn.SiLU(), nn.Linear(dim, dim))

    def forward(self, t: Tensor) -> Tensor:
        angles = 1000 * t.unsqueeze(1) * self.frequencies
        return self.time_mlp(torch.cat([angles.sin(), angles.cos()], dim=1))


class _CausalPositions(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.conv1 = nn.Sequential(nn.Conv1d(dim, dim, CONV_KERNEL, groups=_CONV_GROUPS), nn.Mish())
        self.conv2 = nn.Sequential(nn.Conv1d(dim, dim, CONV_KERNEL, groups=_CONV_GROUPS), nn.Mish())

    def forward(self, hidden: Tensor) -> Tensor:
        channels = hidden.transpose(1, 2)
        for convolution in (self.conv1, self.conv2):
            channels = convolution(functional.pad(channels, (CONV_KERNEL - 1, 0)))
        return channels.transpose(1, 2)


class _InputEmbedding(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.proj = nn.Linear(4 * MELS, dim)
        self.conv_pos_embed = _CausalPositions(dim)

    def forward(self, x: Tensor, cond: Tensor, mu: Tensor, spks: Tensor) -> Tensor:
        hidden = self.project(x, cond, mu, spks)
        return hidden + self.conv_pos_embed(hidden)

    def project(self, x: Tensor, cond: Tensor, mu: Tensor, spks: Tensor) -> Tensor:
        return self.proj(torch.cat([x, cond, mu, spks.unsqueeze(2).expand_as(x)], dim=1).transpose(1, 2))


class _Rotary(nn.Module):
    inv_freq: Tensor

    def __init__(self, dim_head: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 10000.0 ** -(torch.arange(0, dim_head, 2, device="cpu") / dim_head))

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, [T, dim_head], for rotating adjacent pairs of channels."""
        angles = (
            torch.arange(hidden.shape[1], device=hidden.device).to(self.inv_freq.dtype).unsqueeze(1) * self.inv_freq
        )
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([cos, cos], dim=2).flatten(1), torch.stack([-sin, sin], dim=2).flatten(1)


class _Modulation(nn.Module):
    def __init__(self, dim: int, parts: int) -> None:
        super().__init__()
        self.dim = dim
        self.linear = nn.Linear(dim, parts * dim)

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:
        return self.linear(time).split(self.dim, dim=2)


class _Attention(nn.Module):
    partners: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads, self.dim_head = sizes.heads, sizes.dim_head
        inner = sizes.heads * sizes.dim_head
        self.to_q, self.to_k, self.to_v = (nn.Linear(sizes.dim, inner) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(inner, sizes.dim))
        self.register_buffer("partners", torch.arange(sizes.dim_head, device="cpu") ^ 1, persistent=False)

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], key_bias: Tensor, past: Past | None) -> Tensor:
        query, key = self._rotate(self.to_q(hidden), rotation), self._rotate(self.to_k(hidden), rotation)
        value = self.to_v(hidden)
        if past:
            key, value = past(key), past(value)
        query, key, value = (self._split_heads(part) for part in (query, key, value))
        attended = functional.scaled_dot_product_attention(query, key, value, key_bias, scale=self.dim_head**-0.5)
        return self.to_out(attended.transpose(1, 2).flatten(2))

    def _rotate(self, channels: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        # CosyVoice rotates before it splits the heads, so only head 0 turns. Its weights were trained that way.
        cos, sin = rotation
        first, rest = channels[..., : self.dim_head], channels[..., self.dim_head :]
        turned = first * cos + first.index_select(2, self.partners) * sin
        return torch.cat([turned, rest], dim=2) if self.heads > 1 else turned

    def _split_heads(self, channels: Tensor) -> Tensor:
        return channels.reshape(channels.shape[0], -1, self.heads, self.dim_head).transpose(1, 2)


class _FeedForward(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        widen = nn.Sequential(nn.Linear(sizes.dim, sizes.ff_dim), nn.GELU(approximate="tanh"))
        self.ff = nn.Sequential(widen, nn.Identity(), nn.Linear(sizes.ff_dim, sizes.dim))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.ff(hidden)


class _Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.dim = sizes.dim
        self.attn_norm = _Modulation(sizes.dim, parts=6)
        self.attn = _Attention(sizes)
        self.ff = _FeedForward(sizes)

    def forward(
        self,
        hidden: Tensor,
        time: Tensor,
        rotation: tuple[Tensor, Tensor],
        key_bias: Tensor,
        kept: Tensor | None = None,
        past: Past | None = None,
    ) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = self.attn_norm(time)
        attended = self.attn(modulate(hidden, scale, shift, self.dim), rotation, key_bias, past)
        hidden = hidden + gate * (attended if kept is None else attended * kept)
        return hidden + ff_gate * self.ff(modulate(hidden, ff_scale, ff_shift, self.dim))
