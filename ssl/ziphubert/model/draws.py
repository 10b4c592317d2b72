"""All random choices and schedule values of one micro-batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from ziphubert.model.gradients import Number
from ziphubert.model.sites import Drop, Firing, GradientSite, SiteDraws

Dropout = Callable[[Tensor, float], Tensor]  # of a tensor and a rate
StandIn = Callable[..., tuple[Tensor, list[Tensor]]]


class Draws(SiteDraws, Protocol):
    """What a model asks for, besides what its sites do."""

    steps_done: float

    @property
    def dropout(self) -> Dropout: ...

    @property
    def zipformer(self) -> StandIn | None: ...


def uniform(seed: Tensor, size: Sequence[int], device: torch.device) -> Tensor:
    return torch.rand(size, generator=torch.Generator(device).manual_seed(int(seed)), device=device)


# The compiler cannot trace a generator, so it gets this function as an operator. `seed` stays on
# the host, where reading it waits for nothing.
torch.library.define("ziphubert::uniform", "(Tensor seed, SymInt[] size, Device device) -> Tensor")
torch.library.impl("ziphubert::uniform", "CompositeExplicitAutograd", uniform)
torch.library.register_fake(
    "ziphubert::uniform", lambda seed, size, device: torch.empty(size, device=device)
)


class SeededDropout:
    """Elementwise dropout. Each call takes the next seed, so keep it out of recomputed layers."""

    def __init__(self, seed: int) -> None:
        self.seed = torch.tensor(seed, device="cpu")

    def __call__(self, x: Tensor, rate: float) -> Tensor:
        if not rate:
            return x
        self.seed = self.seed + 1
        return x * (torch.ops.ziphubert.uniform(self.seed, x.shape, x.device) >= rate) / (1 - rate)


@dataclass
class HostDraws:
    """The host knows which sites fire, so the others cost nothing."""

    batch_count: float
    firing: set[GradientSite]
    keep: dict[Drop, Tensor]
    dropout: Dropout
    loss_factor: Number  # what the summed loss is multiplied by before `backward`
    metrics: dict[GradientSite, Tensor] = field(default_factory=dict)  # from the backward pass
    steps_done: float = math.inf  # outside the training loop, every warm-up is over
    zipformer: StandIn | None = None  # runs in place of the model's own

    def multiplier(self, site: Drop) -> Tensor:
        return self.keep[site]

    def gate(self, site: GradientSite, x: Tensor, valid: Tensor | None) -> Tensor:
        return _Gate.apply(x, site, self, valid)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, site: GradientSite, draws: HostDraws, valid: Tensor | None
    ) -> Tensor:
        ctx.site, ctx.draws, ctx.valid = site, draws, valid
        # The graph is the same whatever the draw; only a site that will read x keeps it alive.
        ctx.save_for_backward(x if site in draws.firing else None)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (x,), site, draws = ctx.saved_tensors, ctx.site, ctx.draws
        if x is None:
            return grad, None, None, None
        bounds = site.bounds(draws.batch_count)
        adjusted, metric = site.adjust(Firing(x, grad, ctx.valid, bounds, draws.loss_factor))
        if metric is not None:
            draws.metrics[site] = metric
        return adjusted.to(grad.dtype), None, None, None
