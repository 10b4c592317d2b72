"""Means of a model's weights over training, in float64."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ziphubert.errors import require
from ziphubert.train.host_copy import HostCopy

Weights = Mapping[str, Tensor]


class RunningAverage:
    """The plain mean of the snapshots taken at every `period`-th step. It lives on the host."""

    def __init__(self, weights: Weights, period: int) -> None:
        self.period = period
        self._snapshot: tuple[int, HostCopy] | None = None  # and the step that it is of
        self._mean = {
            name: value.detach().to("cpu", torch.float64, copy=True)
            for name, value in weights.items()
        }

    def update(self, weights: Weights, step: int) -> None:
        """Call after every step, skipped ones too: `interval_average` counts on each snapshot."""
        self._add_snapshot()
        if step % self.period == 0 and self._mean:  # only rank 0 keeps one
            values = [weights[name] for name in self._mean]
            self._snapshot = step, HostCopy(values, values[0].device)
            if values[0].is_cpu:  # a GPU's snapshot is added once its next step is queued
                self._add_snapshot()

    def _add_snapshot(self) -> None:
        if self._snapshot is not None:
            (step, copy), self._snapshot = self._snapshot, None
            for mean, value in zip(self._mean.values(), copy.wait(), strict=True):
                mean.lerp_(value.double(), self.period / step)

    def state_dict(self) -> dict[str, Tensor]:
        self._add_snapshot()
        return self._mean

    def load_state_dict(self, state: Weights) -> None:
        for name, mean in self.state_dict().items():
            mean.copy_(state[name])


def interval_average(
    first: Weights, first_step: int, last: Weights, last_step: int, period: int
) -> dict[str, Tensor]:
    """The mean of the snapshots between two checkpoints, from their running averages."""
    start, end = first_step // period, last_step // period
    require(
        start < end,
        f"no snapshot lies between steps {first_step} and {last_step}: "
        f"one is taken every {period} steps (--average-period)",
    )
    return {
        name: (end * last[name].double() - start * first[name].double()) / (end - start)
        for name in last
    }


def plain_mean(models: Sequence[Weights]) -> dict[str, Tensor]:
    return {
        name: sum((model[name].double() for model in models[1:]), value.double()) / len(models)
        for name, value in models[0].items()
    }
