"""How each regulariser changes a gradient, in closed form.

`x` and `grad` are `[frames, channels]`, in any precision. `valid` is `[frames, 1]`, 1 at real
frames and 0 in padding, or None when there is no padding. Nothing here waits for a GPU.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ziphubert.model.fusion import fusable

TINY = 1e-20
BALANCER_STRENGTH = 0.04
RMS_OVER_MAGNITUDE = 1.25331413732
SCORE_LIMIT = 25.0
SCORE_PENALTY = 1e-4

Number = Tensor | float  # the numbers of one call are all of one kind


def _frame_mean(x: Tensor, valid: Tensor | None) -> Tensor:
    return x.mean(0) if valid is None else (x * valid).sum(0) / valid.sum()


def _mean_over_deviation(positive: float) -> float:
    """The mean/deviation of a Gaussian that is positive this often, approximately."""
    return 0.8139535143 * 0.5 * math.log((2 * positive + 1e-10) / (2 - 2 * positive + 1e-10))


def _side(x: Tensor, low: Any, high: Any) -> Tensor:
    """−1 below the interval, 0 within it and +1 above."""
    return (x - x.clamp(low, high)).sign()


def balancer_bounds(
    min_positive: float, max_positive: float, min_abs: float, max_abs: float
) -> tuple[float, ...]:
    """The same bounds for a Gaussian's mean/deviation, and for its RMS."""
    ratios = map(_mean_over_deviation, (min_positive, max_positive))
    return *ratios, RMS_OVER_MAGNITUDE * min_abs, RMS_OVER_MAGNITUDE * max_abs


@fusable
def balance(x: Tensor, grad: Tensor, valid: Tensor | None, bounds: Sequence[Number]) -> Tensor:
    """Push each channel's share of positive values and mean magnitude into their bounds."""
    x, dtype, grad = x.float(), grad.dtype, grad.float()
    mean = _frame_mean(x, valid)
    centred = x - mean
    variance = _frame_mean(centred.square(), valid)
    square = variance + mean.square()
    deviation = variance.clamp(min=TINY).sqrt()
    ratio = mean / deviation
    ratio_side, rms_side = _side(ratio, *bounds[:2]), _side(square.sqrt(), *bounds[2:])

    # The push is affine in x, so its size follows from the moments, with no further pass.
    # It is written in x/deviation, which keeps every term within float32 for a flat channel.
    rms_term = rms_side * torch.where(square > TINY, 1 / square, 0)
    offset = ratio_side / deviation + rms_term * mean
    slope = rms_term * deviation - ratio_side * torch.where(variance > TINY, ratio / deviation, 0)
    size = torch.hypot(offset, slope * variance.sqrt() / deviation)
    gain = BALANCER_STRENGTH / size.clamp(min=TINY)
    push = centred.mul_(slope * gain / deviation).add_(offset * gain)
    return push.mul_(grad.abs()).add_(grad).to(dtype)


@fusable
def whiten(
    x: Tensor,
    grad: Tensor,
    valid: Tensor | None,
    groups: int,
    bounds: Sequence[Number],
    strength: float,
) -> tuple[Tensor, Tensor]:
    """Push the covariance towards the identity if it is too far off; also return that metric."""
    product_dtype = x.dtype if x.dtype == torch.bfloat16 else torch.float32  # float16 overflows
    x, limit = x.float(), bounds[0]
    centred = x - _frame_mean(x, valid)
    if valid is not None:
        centred *= valid
    # [groups, frames, size]
    grouped = centred.to(product_dtype).unflatten(1, (groups, -1)).transpose(0, 1)
    covariance = (grouped.mT @ grouped).float()
    trace = covariance.diagonal(dim1=1, dim2=2).mean()
    covariance /= (trace.square() + TINY).sqrt()
    metric = covariance.square().sum() / x.shape[1]
    if not torch.compiler.is_compiling() and x.is_cpu and metric < limit:
        return grad, metric

    covariance.diagonal(dim1=1, dim2=2).sub_(metric)
    push = (grouped @ covariance.to(product_dtype)).transpose(0, 1).flatten(1).float()
    dtype, grad = grad.dtype, grad.float()
    gain = torch.where(metric < limit, 0, strength * grad.norm() / (push.norm() + TINY))
    return push.mul_(gain).add_(grad).to(dtype), metric


@fusable
def penalise_scores(
    scores: Tensor, grad: Tensor, valid: Tensor | None, loss_factor: Number
) -> Tensor:
    """Pull large attention scores back. The pull is absolute, so it carries the loss's factor."""
    if valid is not None:  # here `[rows, frames, 1]`, beside `[rows, heads, queries, keys]`
        scores = scores * (valid & valid.mT)[:, None]
    pull = _side(scores, -SCORE_LIMIT, SCORE_LIMIT).float() * (SCORE_PENALTY * loss_factor)
    return (grad + pull).to(grad.dtype)


def limit(parameter: Tensor, grad: Tensor, low: Number, high: Number) -> Tensor:
    """Reverse the gradient where it would move a parameter further out of its bounds."""
    return torch.where(_side(parameter, low, high) * grad < 0, -grad, grad)
