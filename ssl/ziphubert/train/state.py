"""Everything that a run must carry over a restart to continue exactly."""

from dataclasses import asdict
from typing import Any

import torch

from ziphubert.train.averaging import RunningAverage
from ziphubert.train.changes import describe_run
from ziphubert.train.config import LoopConfig
from ziphubert.train.precision import choose_dtype
from ziphubert.train.progress import Progress
from ziphubert.train.ranks import Ranks
from ziphubert.train.step import Stepper
from ziphubert.train.task import Task


class TrainingState:
    """No random state is part of it: every draw follows from the seed and the position."""

    def __init__(self, task: Task, config: LoopConfig, ranks: Ranks) -> None:
        self.task, self.ranks = task, ranks
        self.description = describe_run(task) | {"assets": task.assets()}
        torch.manual_seed(config.seed)
        self.stepper = Stepper(
            task.build_model(), ranks, choose_dtype(config.precision, ranks.device)
        )
        if config.compile and not config.guard.inf_check:
            self.stepper.compile()
        self.weights = self.stepper.model.state_dict()  # views of the live parameters
        period = config.checkpoints.average_period
        self.average = RunningAverage(self.weights if ranks.leader else {}, period)
        self.progress = Progress()

    def is_finite(self) -> bool:
        """All ranks must call this together."""
        optimizer = self.stepper.optimizer
        buffers = optimizer.weights, optimizer.exp_avg_sq, optimizer.delta
        # A sum of finite values overflows only if some of them are beyond any use.
        return all(self.ranks.gather(all(bool(buffer.sum().isfinite()) for buffer in buffers)))

    def model_dict(self) -> dict[str, Any]:
        """A model that describes itself, without what only training needs."""
        return self.description | {"model": self.weights, "progress": asdict(self.progress)}

    def state_dict(self) -> dict[str, Any]:
        """Whole on rank 0. All ranks must call this together."""
        return self.model_dict() | {
            "model_avg": self.average.state_dict(),
            "optimizer": self.stepper.optimizer.state_dict(),
            "loss_scale": self.stepper.loss_scale.state_dict(),
            "regularisers": self.ranks.gather(self.stepper.regularisers.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stepper.model.load_state_dict(state["model"])
        self.average.load_state_dict(state["model_avg"])
        self.stepper.optimizer.load_state_dict(state["optimizer"])
        self.stepper.loss_scale.load_state_dict(state["loss_scale"])
        per_rank = state["regularisers"]
        self.stepper.regularisers.load_state_dict(per_rank[self.ranks.rank % len(per_rank)])
        # Checkpoints of icefall and of 0.1.0 have one clock for both.
        seconds = state["progress"]["batch_count"] * state["settings"]["ref_duration"]
        self.progress = Progress(**{"full_batch_seconds": seconds} | state["progress"])
