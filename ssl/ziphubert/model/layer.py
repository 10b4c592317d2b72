"""One Zipformer layer. Activations are `[rows, frames, channels]`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ziphubert.model.attention import AttentionWeights, NonlinAttention, SelfAttention
from ziphubert.model.config import StackConfig
from ziphubert.model.fusion import fusable
from ziphubert.model.primitives import SWOOSH_L, SWOOSH_R, BiasNorm, Bypass, SwooshLinear, masked
from ziphubert.model.schedules import (
    FEED_FORWARD_DROPOUT,
    FEED_FORWARD_SKIP,
    MODULE_SKIP,
    Scheduled,
    ramp,
)
from ziphubert.model.sites import Balancer, Context, Drop, Whiten


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, hidden)
        self.hidden_balancer = Balancer((0.3, 1.0), (0.75, 5.0))
        self.out_proj = SwooshLinear(hidden, width, 0.1, SWOOSH_L, FEED_FORWARD_DROPOUT)
        self.out_whiten = Whiten(ramp(7.5, 15))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        hidden = self.hidden_balancer(self.in_proj(x), context)
        return self.out_whiten(self.out_proj(hidden, context), context)


class DepthwiseConv(nn.Conv1d):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__(width, width, kernel, padding=kernel // 2, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        # Seen as a channels-last image, the input and the output need no transposition. Time is
        # its height, because oneDNN has no fast backward pass for a wide kernel.
        image, weight = x.unsqueeze(2).permute(0, 3, 1, 2), self.weight.unsqueeze(3)
        padding = (self.kernel_size[0] // 2, 0)
        mixed = F.conv2d(image, weight, self.bias, padding=padding, groups=self.groups)
        return mixed.permute(0, 2, 3, 1).squeeze(2)


class Convolution(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 2 * width)
        self.balancer1 = Balancer((ramp(0.05, 0.025, 8000), 1.0), (1.5, ramp(5, 10, 8000)))
        self.depthwise_conv = DepthwiseConv(width, kernel)
        self.balancer2 = Balancer((ramp(0.1, 0.05, 8000), 1.0), (ramp(0.2, 0.5), 10.0))
        self.whiten = Whiten(ramp(7.5, 15))
        self.out_proj = SwooshLinear(width, width, 0.05, SWOOSH_R)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        value, gate = self.in_proj(x).chunk(2, dim=2)
        gated = _gated(value, self.balancer1(gate, context), context.valid)
        mixed = self.whiten(self.balancer2(self.depthwise_conv(gated), context), context)
        return self.out_proj(mixed, context)


@fusable
def _gated(value: Tensor, gate: Tensor, valid: Tensor | None) -> Tensor:
    return masked(value * gate.sigmoid(), valid)


@fusable
def _add(x: Tensor, term: Tensor, keep: Tensor | None) -> Tensor:
    return x + term if keep is None else torch.addcmul(x, term, keep)


class Layer(nn.Module):
    def __init__(self, stack: StackConfig, pos_dim: int, layer_drop: Scheduled) -> None:
        super().__init__()
        width, hidden = stack.encoder_dim, stack.feedforward_dim
        # Modules with parameters are declared in the order of icefall's checkpoints.
        self.bypass = Bypass(width, skip=layer_drop)
        self.bypass_mid = Bypass(width)
        self.self_attn_weights = AttentionWeights(stack, pos_dim)
        self.self_attn1 = SelfAttention(stack)
        self.self_attn2 = SelfAttention(stack)
        self.feed_forward1 = FeedForward(width, 3 * hidden // 4)
        self.feed_forward2 = FeedForward(width, hidden)
        self.feed_forward3 = FeedForward(width, 5 * hidden // 4)
        self.nonlin_attention = NonlinAttention(width)
        self.conv_module1 = Convolution(width, stack.cnn_module_kernel)
        self.conv_module2 = Convolution(width, stack.cnn_module_kernel)
        self.norm = BiasNorm(width)

        self.attention_skip_rate = Drop(MODULE_SKIP)
        self.conv_skip_rate = Drop(MODULE_SKIP, width=2)  # a draw for each convolution module
        self.ff2_skip_rate = Drop(FEED_FORWARD_SKIP)
        self.ff3_skip_rate = Drop(FEED_FORWARD_SKIP)
        self.balancer_na = Balancer((0.3, 0.7), (ramp(0.004, 0.02, 4000), 100.0), prob=0.05)
        self.balancer_ff2 = Balancer((0.3, 0.7), (ramp(0, 0.1, 4000), 2.0), prob=0.05)
        self.balancer_ff3 = Balancer((0.3, 0.7), (ramp(0, 0.2, 4000), 4.0), prob=0.05)
        self.balancer1 = Balancer((0.45, 0.55), (0.2, 4.0))
        self.balancer2 = Balancer((0.45, 0.55), (0.1, 4.0))
        self.whiten = Whiten(ramp(4, 12))

    def forward(self, source: Tensor, table: Tensor, context: Context) -> Tensor:
        attend, convolve = self.attention_skip_rate(context), self.conv_skip_rate(context)
        convolve1, convolve2 = (None, None) if convolve is None else convolve.chunk(2, dim=2)
        weights = self.self_attn_weights(source, table, context)

        x = source + self.feed_forward1(source, context)
        term = self.nonlin_attention(x, weights[:, 0], context)
        x = _add(x, self.balancer_na(term, context), attend)
        x = _add(x, self.self_attn1(x, weights, context), attend)
        x = _add(x, self.conv_module1(x, context), convolve1)
        term = self.feed_forward2(x, context)
        x = _add(x, self.balancer_ff2(term, context), self.ff2_skip_rate(context))
        x = self.bypass_mid(source, x, context)

        x = _add(x, self.self_attn2(x, weights, context), attend)
        x = _add(x, self.conv_module2(x, context), convolve2)
        term = self.feed_forward3(x, context)
        x = _add(x, self.balancer_ff3(term, context), self.ff3_skip_rate(context))
        x = self.bypass(source, self.norm(self.balancer1(x, context), context), context)
        return self.whiten(self.balancer2(x, context), context)
