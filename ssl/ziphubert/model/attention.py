"""Attention weights with relative positions, and the two modules that use them."""

import math

import torch
from torch import Tensor, nn

from ziphubert.model.config import StackConfig
from ziphubert.model.fusion import fusable
from ziphubert.model.primitives import ScaledLinear, masked
from ziphubert.model.schedules import POSITION_SKIP, ramp
from ziphubert.model.sites import Balancer, Context, Drop, ScorePenalty, Whiten


def position_table(offsets: Tensor, width: int) -> Tensor:
    """`[offsets, width]` encodings of key index − query index."""
    root = math.sqrt(width)
    compressed = offsets.sign() * root * torch.log1p(offsets.abs() / root)
    angle = torch.atan(compressed * (2 * math.pi / width))[:, None]
    phases = angle * torch.arange(1, width // 2 + 1, device=offsets.device)
    waves = torch.stack([phases.cos(), phases.sin()], dim=2).flatten(1)
    return torch.cat([waves[:, :-1], torch.ones_like(angle)], dim=1)


def position_offsets(frames: int, device: torch.device) -> Tensor:
    """The offsets that `_by_key` expects. The last is never read; it makes the rows fold evenly."""
    return torch.arange(1 - frames, frames + 1, device=device).float()


def _by_key(by_offset: Tensor) -> Tensor:
    """View `[..., L, 2L]` scores, indexed by offset, as `[..., L, L]`, indexed by key."""
    frames = by_offset.shape[-2]
    shifted = by_offset.flatten(-2).narrow(-1, frames - 1, frames * (2 * frames - 1))
    return shifted.unflatten(-1, (frames, 2 * frames - 1))[..., :frames]


@fusable
def _add_by_key(scores: Tensor, by_offset: Tensor) -> Tensor:
    return scores + _by_key(by_offset)


@fusable
def _softmax(scores: Tensor, valid: Tensor | None) -> Tensor:
    if valid is not None:
        scores = torch.where(valid.mT[:, None], scores, -math.inf)
    # Naming the type stops autocast from widening the largest tensor of the layer.
    return scores.softmax(dim=-1, dtype=scores.dtype)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """`[rows, frames, heads × size]` to `[rows, heads, frames, size]`."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


class AttentionWeights(nn.Module):
    def __init__(self, stack: StackConfig, pos_dim: int) -> None:
        super().__init__()
        self.heads = stack.num_heads
        query, position = self.heads * stack.query_head_dim, self.heads * stack.pos_head_dim
        self.widths = [query, query, position]
        # The small start stands in for the usual division of the scores by √size.
        self.in_proj = ScaledLinear(
            stack.encoder_dim, sum(self.widths), stack.query_head_dim**-0.25
        )
        self.linear_pos = ScaledLinear(pos_dim, position, 0.05, bias=False)
        self.balance_keys = Balancer((0.4, 0.6), (0.0, 100.0), prob=0.025)
        self.whiten_keys = Whiten(ramp(3, 6), groups=self.heads, strength=0.025)
        self.pos_emb_skip_rate = Drop(POSITION_SKIP)
        self.score_penalty = ScorePenalty()

    def forward(self, x: Tensor, table: Tensor, context: Context) -> Tensor:
        """`[rows, heads, queries, keys]` weights; padded keys get 0."""
        query, key, position = self.in_proj(x).split(self.widths, dim=2)
        key = self.whiten_keys(self.balance_keys(key, context), context)
        keep = self.pos_emb_skip_rate(context)  # the first row's draw serves the whole batch
        offsets = masked(self.linear_pos(table)[None], None if keep is None else keep[:1])
        query, key, position, offsets = (
            _split_heads(part, self.heads) for part in (query, key, position, offsets)
        )
        scores = _add_by_key(query @ key.mT, position @ offsets.mT)
        return _softmax(self.score_penalty(scores, context), context.valid)


class SelfAttention(nn.Module):
    def __init__(self, stack: StackConfig) -> None:
        super().__init__()
        values = stack.num_heads * stack.value_head_dim
        self.in_proj = nn.Linear(stack.encoder_dim, values)
        self.out_proj = ScaledLinear(values, stack.encoder_dim, 0.05)
        self.whiten = Whiten(ramp(7.5, 22.5))

    def forward(self, x: Tensor, weights: Tensor, context: Context) -> Tensor:
        mixed = weights @ _split_heads(self.in_proj(x), weights.shape[1])
        return self.whiten(self.out_proj(mixed.transpose(1, 2).flatten(2)), context)


class NonlinAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 3 * width // 4
        self.in_proj = nn.Linear(width, 3 * hidden)
        self.out_proj = ScaledLinear(hidden, width, 0.05)
        self.balancer = Balancer((ramp(0.25, 0.05), ramp(0.75, 0.95)), (0.5, 5.0))
        self.whiten1 = Whiten(ramp(5, 10))
        self.whiten2 = Whiten(ramp(5, 15))

    def forward(self, x: Tensor, weights: Tensor, context: Context) -> Tensor:
        """`weights` are those of one head, `[rows, queries, keys]`."""
        gate, value, multiplier = self.in_proj(x).chunk(3, dim=2)
        gated = self.balancer(gate, context).tanh() * self.whiten1(value, context)
        return self.whiten2(self.out_proj(multiplier * (weights @ gated)), context)
