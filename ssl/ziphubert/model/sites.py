"""The places in the network where training-only randomness acts.

A site holds constants only. What happens at it in one micro-batch is decided by the draws, and
without them (at inference) every site is the identity.
"""

from typing import NamedTuple, Protocol

from torch import Tensor, nn

from ziphubert.model import gradients
from ziphubert.model.gradients import Number
from ziphubert.model.schedules import BALANCER_PROBABILITY, Scheduled, value_at


class SiteDraws(Protocol):
    """The random choices and schedule values that sites ask for."""

    def multiplier(self, site: "Drop") -> Tensor:
        """`[rows, 1, width]`"""

    def gate(self, site: "GradientSite", x: Tensor, valid: Tensor | None) -> Tensor:
        """`x`, with the site's adjustment in its backward pass if the site fires."""


class Context(NamedTuple):
    """What every module needs to know about the batch besides its input."""

    draws: SiteDraws | None = None
    valid: Tensor | None = None  # [rows, frames, 1], false in padding; None without padding


class Drop(nn.Module):
    """A multiplier that is 0 with probability `rate`, drawn per utterance and channel."""

    slot: int  # its first column in `Tables.keep`

    def __init__(self, rate: Scheduled, width: int = 1, *, rescale: bool = False) -> None:
        super().__init__()
        self.rate, self.width, self.rescale = rate, width, rescale

    def forward(self, context: Context) -> Tensor | None:
        return None if context.draws is None else context.draws.multiplier(self)


class Firing(NamedTuple):
    """What a gradient site knows in the backward pass."""

    x: Tensor
    grad: Tensor
    valid: Tensor | None
    bounds: tuple[Number, ...]  # starts with the result of the site's `bounds`
    loss_factor: Number  # what the summed loss is multiplied by before `backward`

    def pooled(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Statistics pool the frames of all utterances."""
        valid = None if self.valid is None else self.valid.flatten(0, -2)
        return self.x.flatten(0, -2), self.grad.flatten(0, -2), valid


class GradientSite(nn.Module):
    """The identity, whose backward pass changes the gradient when the site fires."""

    prob: Scheduled
    slot: int  # its row in `Tables.numbers`

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if context.draws is None or not x.requires_grad:
            return x
        return context.draws.gate(self, x, context.valid)

    def bounds(self, batch_count: float) -> tuple[float, ...]:
        """All the numbers that change as training goes on."""
        return ()

    def adjust(self, firing: Firing) -> tuple[Tensor, Tensor | None]:
        """The new gradient, and a metric if the site has one."""
        raise NotImplementedError


class Balancer(GradientSite):
    def __init__(
        self,
        positive: tuple[Scheduled, Scheduled],
        magnitude: tuple[Scheduled, Scheduled],
        prob: Scheduled = BALANCER_PROBABILITY,
    ) -> None:
        super().__init__()
        self.min_positive, self.max_positive = positive
        self.min_abs, self.max_abs = magnitude
        self.prob = prob

    def bounds(self, batch_count: float) -> tuple[float, ...]:
        schedules = self.min_positive, self.max_positive, self.min_abs, self.max_abs
        return gradients.balancer_bounds(*(value_at(each, batch_count) for each in schedules))

    def adjust(self, firing: Firing) -> tuple[Tensor, None]:
        return gradients.balance(*firing.pooled(), firing.bounds).view_as(firing.grad), None


class Whiten(GradientSite):
    """Fires with `prob` while its metric is over the limit, and with `idle_prob` otherwise."""

    prob = 0.25
    idle_prob = 0.025

    def __init__(self, limit: Scheduled, groups: int = 1, strength: float = 0.01) -> None:
        super().__init__()
        self.whitening_limit, self.groups, self.strength = limit, groups, strength

    def bounds(self, batch_count: float) -> tuple[float, ...]:
        return (value_at(self.whitening_limit, batch_count),)

    def adjust(self, firing: Firing) -> tuple[Tensor, Tensor]:
        bounds = firing.bounds[:1]
        adjusted, metric = gradients.whiten(*firing.pooled(), self.groups, bounds, self.strength)
        return adjusted.reshape_as(firing.grad), metric


class ScorePenalty(GradientSite):
    prob = 0.1

    def adjust(self, firing: Firing) -> tuple[Tensor, None]:
        x, grad, valid, _, loss_factor = firing
        return gradients.penalise_scores(x, grad, valid, loss_factor), None


class Limiter(GradientSite):
    prob = 0.6

    def __init__(self, low: Scheduled, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def bounds(self, batch_count: float) -> tuple[float, ...]:
        return value_at(self.low, batch_count), self.high

    def adjust(self, firing: Firing) -> tuple[Tensor, None]:
        return gradients.limit(firing.x, firing.grad, *firing.bounds[:2]), None
