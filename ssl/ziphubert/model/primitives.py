"""Zipformer's elementary parts."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ziphubert.model.fusion import fusable
from ziphubert.model.schedules import BYPASS_MINIMUM, Scheduled
from ziphubert.model.sites import Context, Drop, Limiter


class Swoosh(NamedTuple):
    """softplus(x − shift) − 0.08·x − offset"""

    shift: float
    offset: float

    def value(self, x: Tensor) -> Tensor:
        return self._value(x, x - self.shift)

    def value_and_derivative(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shifted = x - self.shift
        return self._value(x, shifted), shifted.sigmoid_().sub_(0.08)

    def _value(self, x: Tensor, shifted: Tensor) -> Tensor:
        return F.softplus(shifted).sub_(x, alpha=0.08).sub_(self.offset)


SWOOSH_L = Swoosh(4.0, 0.035)
SWOOSH_R = Swoosh(1.0, 0.313261687)


class ScaledLinear(nn.Linear):
    """A linear map that starts `scale` times smaller than usual."""

    def __init__(self, inputs: int, outputs: int, scale: float, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias=bias)
        with torch.no_grad():
            self.weight *= scale
            if bias:
                self.bias.uniform_(-0.1 * scale, 0.1 * scale)


class SwooshLinear(ScaledLinear):
    """Swoosh, channel dropout and a linear map, keeping only the input for the backward pass."""

    def __init__(
        self, inputs: int, outputs: int, scale: float, swoosh: Swoosh, dropout: Scheduled = 0.0
    ) -> None:
        super().__init__(inputs, outputs, scale)
        self.swoosh = swoosh
        self.dropout_p = Drop(dropout, inputs, rescale=True) if dropout else None

    def forward(self, x: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        keep = None if self.dropout_p is None else self.dropout_p(context)
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return _SwooshLinear.apply(x, weight, bias, keep, self.swoosh)


def _dropped(x: Tensor, keep: Tensor | None, dtype: torch.dtype) -> Tensor:
    """It overwrites `x`."""
    return (x if keep is None else x.mul_(keep)).to(dtype)


@fusable
def _activate(x: Tensor, keep: Tensor | None, swoosh: Swoosh) -> Tensor:
    return _dropped(swoosh.value(x.float()), keep, x.dtype)


@fusable
def _activate_again(
    x: Tensor, grad: Tensor, keep: Tensor | None, swoosh: Swoosh
) -> tuple[Tensor, Tensor]:
    """The result of `_activate`, and from its gradient that of `x`."""
    hidden, slope = (
        _dropped(part, keep, x.dtype) for part in swoosh.value_and_derivative(x.float())
    )
    return hidden, slope.mul_(grad)


class _SwooshLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, keep: Tensor | None, swoosh: Swoosh
    ) -> Tensor:
        ctx.save_for_backward(x, weight, keep)
        ctx.swoosh = swoosh
        return F.linear(_activate(x, keep, swoosh), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, weight, keep = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        hidden, grad_x = _activate_again(x, (rows @ weight).view_as(x), keep, ctx.swoosh)
        return grad_x, rows.T @ hidden.flatten(0, -2), rows.sum(0), None, None


class BiasNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.randn(width) * 1e-4)
        self.limiter = Limiter(-1.5, 1.5)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        gain = self.limiter(self.log_scale, context).exp() * x.shape[-1] ** 0.5
        return _normalise(x, self.bias, gain)


@fusable
def _normalise(x: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    return x * (gain / torch.linalg.vector_norm(x - bias, dim=-1, keepdim=True))


class Bypass(nn.Module):
    """A learnt mix of a module's input and output; `skip` drops the module for some utterances."""

    def __init__(self, width: int, skip: Scheduled = 0.0) -> None:
        super().__init__()
        self.bypass_scale = nn.Parameter(torch.full((width,), 0.5))
        self.scale_min = Limiter(BYPASS_MINIMUM, 1.0)
        self.skip_rate = Drop(skip) if skip else None

    def forward(self, before: Tensor, after: Tensor, context: Context) -> Tensor:
        scale = self.scale_min(self.bypass_scale, context)
        if self.skip_rate is not None:
            scale = masked(scale, self.skip_rate(context))
        return _mix(before, after, scale)


@fusable
def _mix(before: Tensor, after: Tensor, scale: Tensor) -> Tensor:
    return torch.lerp(before, after, scale)


def masked(x: Tensor, keep: Tensor | None) -> Tensor:
    return x if keep is None else x * keep


def valid_frames(lengths: Tensor, frames: int) -> Tensor:
    """`[rows, frames, 1]`, true for the first `lengths` frames of each row."""
    return (torch.arange(frames, device=lengths.device) < lengths[:, None])[:, :, None]


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    return _ScaleGradient.apply(x, factor) if x.requires_grad else x


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
