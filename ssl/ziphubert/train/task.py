"""What the loop needs from a task such as pretraining."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ziphubert.data.plan import Planner

Sums = dict[str, np.ndarray]  # added over frames, batches and ranks; has "loss" and "frames"


@dataclass(frozen=True)
class Batch:
    """A micro-batch. If none of its audio could be read, it holds silence and has no cuts."""

    tensors: dict[str, Tensor]  # the model's input; "wave" is [rows, samples]
    cut_ids: list[str]
    seconds: float
    seed: int  # of the regularisers' draws
    left_out: list[str] = field(default_factory=list)  # a line for each unreadable cut

    def pin_memory(self) -> "Batch":
        return replace(self, tensors={k: v.pin_memory() for k, v in self.tensors.items()})

    def on(self, device: torch.device) -> dict[str, Tensor]:
        return {name: value.to(device, non_blocking=True) for name, value in self.tensors.items()}


class Source(Protocol):
    """One split of the data. `load` runs in loader processes."""

    planner: Planner
    fingerprint: str  # of the cuts

    def load(self, cuts: np.ndarray, rng: np.random.Generator) -> Batch: ...

    def shapes(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and samples per row of each batch of epoch 1."""

    def describe(self) -> str: ...


class Task(Protocol):
    name: str
    settings: Any  # the dataclass of all settings of the command
    train: Source
    dev: Source

    def build_model(self) -> nn.Module:
        """A module that maps `(batch tensors, draws)` to the summed loss and the sums to log."""

    def assets(self) -> dict[str, Any]:
        """What a checkpoint needs besides settings and weights, such as the codebook."""

    def identity(self) -> dict[str, str]:
        """Fingerprints of what must stay the same for a run to continue."""

    def reports(self) -> dict[str, str]:
        """Text files for the experiment folder, by name."""

    def summarise(self, sums: Sums) -> dict[str, float]:
        """The task's own figures, such as accuracy."""


def add_sums(total: Sums, more: Sums, decay: float = 1.0) -> Sums:
    return total | {name: total.get(name, 0.0) * decay + value for name, value in more.items()}
