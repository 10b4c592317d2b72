"""Drawing all sites of a model at once, from a seed."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from ziphubert.model.draws import HostDraws, SeededDropout
from ziphubert.model.schedules import ScheduledFloat, value_at
from ziphubert.model.sites import Balancer, Drop, GradientSite, Whiten


def to_device(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    """From pinned memory, a copy does not wait for the work that is queued."""
    table = torch.tensor(rows, dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)


class Regularisers:
    """Supplies each micro-batch's draws, and holds the only state that sites have.

    That state, which Whiten sites are idle, belongs to one rank: it is saved, never broadcast.
    """

    def __init__(self, model: nn.Module) -> None:
        self.device = next(model.parameters()).device
        self.names = {
            module: name
            for name, module in model.named_modules()
            if isinstance(module, Drop | GradientSite)
        }
        self.drops = [site for site in self.names if isinstance(site, Drop)]
        self.gates = [site for site in self.names if isinstance(site, GradientSite)]
        self.whitens = [site for site in self.gates if isinstance(site, Whiten)]
        self.idle: set[Whiten] = set()
        self.metrics: dict[str, float] = {}  # the latest of each Whiten site, for logging
        self._widths = [drop.width for drop in self.drops]
        for drop, column in zip(self.drops, accumulate(self._widths, initial=0), strict=False):
            drop.slot = column
        for row, gate in enumerate(self.gates):
            gate.slot = row
        self._drop_of_column = torch.repeat_interleave(torch.tensor(self._widths)).to(self.device)

    def draw(
        self, seed: int, batch_count: float, rows: int, loss_factor: Tensor | float = 1.0
    ) -> HostDraws:
        host = torch.Generator().manual_seed(seed)
        coins = torch.rand(len(self.gates), generator=host).tolist()
        firing = {
            site
            for site, coin in zip(self.gates, coins, strict=True)
            if coin < (Whiten.idle_prob if site in self.idle else value_at(site.prob, batch_count))
        }
        generator = torch.Generator(self.device).manual_seed(seed + 1)
        keep = self._draw_drops(generator, batch_count, rows)
        return HostDraws(batch_count, firing, keep, SeededDropout(seed + 1), loss_factor)

    def _draw_drops(
        self, generator: torch.Generator, batch_count: float, rows: int
    ) -> dict[Drop, Tensor]:
        rates = [value_at(drop.rate, batch_count) for drop in self.drops]
        gains = [1 / (1 - r) if d.rescale else 1.0 for d, r in zip(self.drops, rates, strict=True)]
        rate, gain = to_device([rates, gains], self.device)[:, self._drop_of_column]
        coins = torch.rand(rows, 1, len(rate), generator=generator, device=self.device)
        table = coins.ge_(rate).mul_(gain)
        return dict(zip(self.drops, table.split(self._widths, dim=2), strict=True))

    def stack_metrics(self, latest: dict[GradientSite, Tensor]) -> Tensor:
        """The input of `adapt`: each Whiten site's metric, or NaN where it did not fire."""
        missing = torch.full((), math.nan, device=self.device)
        return torch.stack([latest.get(site, missing) for site in self.whitens])

    def adapt(self, whitening: Iterable[float], batch_count: float) -> None:
        for site, metric in zip(self.whitens, whitening, strict=True):
            if math.isfinite(metric):
                self.metrics[self.names[site]] = metric
                white = metric < value_at(site.whitening_limit, batch_count)
                (self.idle.add if white else self.idle.discard)(site)

    def schedule_values(self, batch_count: float) -> dict[str, float]:
        """Every schedule, under the name that icefall logs it by."""
        return {
            f"{name}.{key}" if isinstance(site, Balancer | Whiten) else name: value(batch_count)
            for site, name in self.names.items()
            for key, value in vars(site).items()
            if isinstance(value, ScheduledFloat)
        }

    def state_dict(self) -> dict[str, list[str]]:
        return {"idle": sorted(self.names[site] for site in self.idle)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self.idle = {site for site in self.whitens if self.names[site] in state["idle"]}
