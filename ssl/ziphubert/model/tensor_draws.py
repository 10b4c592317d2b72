"""A micro-batch's draws as a few tensors, which one compiled graph can take at every step.

Every gradient site computes its adjustment, and a flag on the device says whether it counts. A
backward pass can return only gradients, so a site's metric leaves as the gradient of a probe.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ziphubert.model.draws import HostDraws
from ziphubert.model.layer import Layer
from ziphubert.model.regularisers import to_device
from ziphubert.model.sites import Context, Drop, Firing, GradientSite, Whiten

BOUNDS = 4  # the most that a site has


class Tables(NamedTuple):
    """The draws of a model's sites, or of one layer's."""

    keep: Tensor  # [rows, 1, the widths of the drops]
    numbers: Tensor  # [gates, 1 + BOUNDS]: 1 if the site fires, and its bounds
    probes: Tensor  # [gates]
    loss_factor: Tensor

    def multiplier(self, site: Drop) -> Tensor:
        return self.keep.narrow(2, site.slot, site.width)

    def gate(self, site: GradientSite, x: Tensor, valid: Tensor | None) -> Tensor:
        probe, numbers = self.probes[site.slot], self.numbers[site.slot]
        return _Gate.apply(x, probe, numbers, self.loss_factor, valid, site)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        probe: Tensor,
        numbers: Tensor,
        loss_factor: Tensor,
        valid: Tensor | None,
        site: GradientSite,
    ) -> Tensor:
        ctx.site = site
        ctx.save_for_backward(x, numbers, loss_factor, valid)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, numbers, loss_factor, valid = ctx.saved_tensors
        fires, *bounds = numbers.unbind()
        # The compiler traces a backward pass within the forward pass's autocast.
        with torch.autocast(x.device.type, enabled=False):
            adjusted, metric = ctx.site.adjust(Firing(x, grad, valid, tuple(bounds), loss_factor))
        return torch.where(fires > 0, adjusted.to(grad.dtype), grad), metric, None, None, None, None


def run_layer(
    layer: nn.Module, x: Tensor, table: Tensor, valid: Tensor | None, tables: Tables
) -> Tensor:
    return layer(x, table, Context(tables, valid))


class Layout:
    """Gives each site its `slot` in the tables.

    Within a layer slots count from the layer's first site, so that the compiler finds nothing to
    tell the layers of a stack apart.
    """

    def __init__(self, model: nn.Module) -> None:
        self.drops, self.gates = _number_sites(model)
        self.spans: dict[nn.Module, tuple[slice, slice]] = {}  # in `keep` and in `numbers`
        for layer in (module for module in model.modules() if isinstance(module, Layer)):
            drop, gate = (_sites(layer, kind)[0].slot for kind in (Drop, GradientSite))
            drops, gates = _number_sites(layer)
            width = sum(site.width for site in drops)
            self.spans[layer] = slice(drop, drop + width), slice(gate, gate + len(gates))


def _sites(module: nn.Module, kind: type) -> list[Any]:
    return [site for site in module.modules() if isinstance(site, kind)]


def _number_sites(module: nn.Module) -> tuple[list[Drop], list[GradientSite]]:
    drops, gates = _sites(module, Drop), _sites(module, GradientSite)
    for drop, slot in zip(drops, accumulate((d.width for d in drops), initial=0), strict=False):
        drop.slot = slot
    for slot, gate in enumerate(gates):
        gate.slot = slot
    return drops, gates


class TensorDraws:
    """The same draws as `host`. `run` stands in for `run_layer`, as its compiled form."""

    def __init__(
        self, host: HostDraws, layout: Layout, run: Callable[..., Tensor] = run_layer
    ) -> None:
        self.host, self.layout, self.run = host, layout, run
        self.dropout, self.steps_done = host.dropout, host.steps_done
        keep = torch.cat([host.keep[drop] for drop in layout.drops], dim=2)
        numbers = [
            (site in host.firing, *site.bounds(host.batch_count), *[0.0] * BOUNDS)[: 1 + BOUNDS]
            for site in layout.gates
        ]
        probes = keep.new_zeros(len(numbers), requires_grad=True)
        loss_factor = keep.new_ones(()) * host.loss_factor
        self.tables = Tables(keep, to_device(numbers, keep.device), probes, loss_factor)

    def multiplier(self, site: Drop) -> Tensor:
        return self.tables.multiplier(site)

    def gate(self, site: GradientSite, x: Tensor, valid: Tensor | None) -> Tensor:
        return self.tables.gate(site, x, valid)

    def through(self, layer: nn.Module, x: Tensor, table: Tensor, valid: Tensor | None) -> Tensor:
        (drops, gates), (keep, numbers, probes, loss_factor) = self.layout.spans[layer], self.tables
        own = Tables(keep[:, :, drops], numbers[gates], probes[gates], loss_factor)
        return self.run(layer, x, table, valid, own)

    def report(self) -> None:
        """After the backward pass, give `host` the metrics of the sites that fired."""
        metrics = self.tables.probes.grad
        assert metrics is not None
        for row, site in enumerate(self.layout.gates):
            if isinstance(site, Whiten) and site in self.host.firing:
                self.host.metrics[site] = metrics[row]
