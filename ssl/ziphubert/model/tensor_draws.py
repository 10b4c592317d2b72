"""A micro-batch's draws as a few tensors, so that one graph can serve every step.

Every gradient site is in that graph. A backward pass can return only gradients, so a site's metric
leaves as the gradient of a probe.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ziphubert.model.draws import HostDraws
from ziphubert.model.regularisers import Regularisers, to_device
from ziphubert.model.sites import Drop, Firing, GradientSite, Whiten

BOUNDS = 4  # the most that a site has

Section = Callable[[GradientSite], AbstractContextManager[Any]]


class Tables(NamedTuple):
    keep: Tensor  # [rows, 1, the widths of the drops]
    numbers: Tensor  # [gates, 1 + BOUNDS]: 1 and its bounds if the site fires, else zeros
    loss_factor: Tensor

    @classmethod
    def of(cls, host: HostDraws, sites: Regularisers) -> "Tables":
        keep = torch.cat([host.keep[drop] for drop in sites.drops], dim=2)
        numbers = [[0.0] * (1 + BOUNDS) for _ in sites.gates]
        for site in host.firing:
            bounds = site.bounds(host.batch_count)
            numbers[site.slot][: 1 + len(bounds)] = 1.0, *bounds
        return cls(keep, to_device(numbers, keep.device), keep.new_ones(()) * host.loss_factor)


class TensorDraws:
    """Answers the sites from `tables`.

    Under torch.compile a flag on the device says whether a site's adjustment counts. Otherwise
    each one is made in place within its `section`, which a recording can leave out.
    """

    def __init__(self, tables: Tables, section: Section = nullcontext) -> None:
        self.tables, self.section = tables, section
        self.probes = tables.keep.new_zeros(len(tables.numbers), requires_grad=True)
        self._probes = self.probes.unbind()

    def multiplier(self, site: Drop) -> Tensor:
        return self.tables.keep.narrow(2, site.slot, site.width).contiguous()

    def gate(self, site: GradientSite, x: Tensor, valid: Tensor | None) -> Tensor:
        probe = self._probes[site.slot] if isinstance(site, Whiten) else None
        numbers = self.tables.numbers[site.slot]
        return _Gate.apply(x, probe, numbers, self.tables.loss_factor, valid, site, self.section)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        probe: Tensor | None,
        numbers: Tensor,
        loss_factor: Tensor,
        valid: Tensor | None,
        site: GradientSite,
        section: Section,
    ) -> Tensor:
        ctx.site, ctx.section = site, section
        ctx.save_for_backward(x, numbers, loss_factor, valid)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, numbers, loss_factor, valid = ctx.saved_tensors
        fires, *bounds = numbers.unbind()
        firing = Firing(x, grad, valid, tuple(bounds), loss_factor)
        if torch.compiler.is_compiling():
            # The compiler traces a backward pass within the forward pass's autocast.
            with torch.autocast(x.device.type, enabled=False):
                adjusted, metric = ctx.site.adjust(firing)
            grad = torch.where(fires > 0, adjusted.to(grad.dtype), grad)
        else:
            # No site's gradient is still needed elsewhere; the tests of recordings would show it.
            with ctx.section(ctx.site):
                adjusted, metric = ctx.site.adjust(firing)
                grad.copy_(adjusted)
        return grad, metric, None, None, None, None, None


def report_metrics(host: HostDraws, metrics: Tensor) -> None:
    """Give `host` those of the sites that fired, from the gradient of the probes."""
    host.metrics |= {site: metrics[site.slot] for site in host.firing if isinstance(site, Whiten)}
