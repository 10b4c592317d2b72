"""The training loop that every task shares: steps, validation and checkpoints."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

from ziphubert.errors import is_out_of_memory
from ziphubert.train.config import LoopConfig
from ziphubert.train.experiment import BEST, Experiment, Reason
from ziphubert.train.guard import Guard, RollBack
from ziphubert.train.loader import Loader
from ziphubert.train.monitor import Monitor
from ziphubert.train.probes import InfCheck, observing
from ziphubert.train.ranks import Ranks, is_lost_contact
from ziphubert.train.signals import StopRequest, Watchdog
from ziphubert.train.state import TrainingState
from ziphubert.train.status import PendingStatus, StepInput
from ziphubert.train.task import Batch, Sums, Task, add_sums

log = logging.getLogger(__name__)

# Steps by which the host reads a status late, so that a GPU always has the next one queued.
STATUS_LAG = {"cpu": 0, "cuda": 1}


@dataclass(frozen=True)
class Run:
    """The parts of a run that outlive a roll-back."""

    task: Task
    config: LoopConfig
    ranks: Ranks
    state: TrainingState
    experiment: Experiment
    guard: Guard
    watchdog: Watchdog
    stop: StopRequest


class Loop:
    """Trains from the state's position until the end, a stop signal or a `RollBack`.

    Every decision rests on values that all ranks share, so they all take the same path.
    """

    def __init__(self, run: Run, monitor_state: dict[str, Any] | None) -> None:
        self.run, self.config, self.ranks = run, run.config, run.ranks
        self.stepper, self.progress = run.state.stepper, run.state.progress
        self.per_step = self.config.accum_grad * self.ranks.world
        self.last_step = self._last_step()
        self.loader = Loader(self.ranks, self.config.seed, self.config.num_workers)
        self.inf_check = InfCheck()
        self.monitor = None
        if self.ranks.leader:
            self.monitor = Monitor(
                run.task,
                self.config,
                self.stepper.regularisers,
                self.progress,
                self.last_step,
                monitor_state,
            )
        self.stop_signal = 0
        self._pending: deque[PendingStatus] = deque()
        self._save_due = False
        self._saved_at = time.monotonic()
        self._started_at = time.monotonic() - self.progress.elapsed

    def train(self) -> None:
        progress, config = self.progress, self.config
        if not self._has(BEST):
            progress.best_valid_loss = math.inf  # a rewind or a roll-back has set it aside
        if progress.validation_due:
            self._validate(progress.validation_due)
        batches = self.loader.training(
            self.run.task.train, progress.epoch, progress.offset, config.accum_grad
        )
        checking = (
            observing(self.stepper.model, self.inf_check)
            if config.guard.inf_check
            else nullcontext()
        )
        with closing(batches), checking:
            while not self.finished and not self.stop_signal:
                if self._steps_left():
                    self._step(batches)
                self._after_step()
        if progress.step == config.max_steps and not self._has(f"checkpoint-{progress.step}.pt"):
            self.save("final")  # a kill came between the epoch's checkpoint and this one

    def _has(self, name: str) -> bool:
        return self.ranks.on_leader(lambda: self.run.experiment.own_path(name).exists())

    @property
    def finished(self) -> bool:
        progress, limit = self.progress, self.config.max_steps
        return progress.epoch > self.config.num_epochs or (
            limit is not None and progress.step >= limit
        )

    def _steps_left(self) -> int:
        """In this epoch."""
        return max(0, len(self.run.task.train.planner) - self.progress.offset) // self.per_step

    def _last_step(self) -> int:
        later_epochs = self.config.num_epochs - self.progress.epoch
        per_epoch = len(self.run.task.train.planner) // self.per_step
        last = self.progress.step + max(0, self._steps_left() + later_epochs * per_epoch)
        return min(last, self.config.max_steps or last)

    def _step(self, source: Iterator[Batch]) -> None:
        input = self._next_input(source)
        self.inf_check.step = input.step
        minutes = (time.monotonic() - self._saved_at) / 60
        save_due = self.ranks.leader and minutes >= self.config.checkpoints.save_every_minutes
        self.run.watchdog.begin("computing a step or waiting for the other ranks")
        try:
            self._pending.append(self.stepper.step(input, lambda: self.run.stop.number, save_due))
        except Exception as error:
            if not is_lost_contact(error) and not is_out_of_memory(error):
                self.run.guard.dump_crash(input)
            raise
        progress, config = self.progress, self.config
        progress.step += 1
        progress.offset += self.per_step
        seconds = self.per_step * config.batches.max_duration
        progress.full_batch_seconds += seconds
        progress.batch_count += seconds / config.ref_duration
        self.run.state.average.update(self.run.state.weights, progress.step)
        self._read_statuses(leaving=STATUS_LAG[self.ranks.device.type])

    def _next_input(self, source: Iterator[Batch]) -> StepInput:
        progress, config, batches = self.progress, self.config, []
        start = time.monotonic()
        for _ in range(config.accum_grad):
            self.run.watchdog.begin("waiting for audio from the loader")
            batches.append(next(source))
            self.run.guard.name_unreadable(batches[-1])
        if self.monitor:
            self.monitor.waited += time.monotonic() - start
        step, hours = progress.step + 1, progress.full_batch_seconds / 3600
        return StepInput(
            step=step,
            epoch=progress.epoch,
            batch_in_epoch=progress.offset // self.per_step,
            lr=config.learning_rate.rate(step, progress.epoch - 1, hours),
            batch_count=progress.batch_count + config.schedule_offset,
            batches=batches,
            idle_whitens=self.stepper.regularisers.state_dict()["idle"],
            logged=step % config.logging.log_interval == 0 or step in (1, self.last_step),
        )

    def _read_statuses(self, leaving: int = 0) -> None:
        while len(self._pending) > leaving:
            status = self._pending.popleft().read()
            self.progress.elapsed = time.monotonic() - self._started_at
            self.stop_signal = self.stop_signal or status.stop_signal
            self._save_due |= status.save_due
            if status.applied:
                self.stepper.regularisers.adapt(status.whitening, status.input.batch_count)
            self.run.guard.review(status, self.progress)
            if self.monitor:
                self.monitor.step(status)

    def _after_step(self) -> None:
        progress, config = self.progress, self.config
        epoch, epoch_over, final = progress.epoch, not self._steps_left(), self.finished
        interval = progress.step % config.checkpoints.save_every_n == 0
        validating = epoch_over or final or progress.step % config.logging.valid_interval == 0
        if not (validating or interval or self._save_due or self.stop_signal):
            return
        self._read_statuses()
        if epoch_over and not progress.epoch_updates:
            raise self.run.guard.give_up(f"epoch {epoch} made no update: every step was skipped")
        if validating:
            self._validate(epoch)
        if epoch_over:
            progress.epoch, progress.offset, progress.epoch_updates = epoch + 1, 0, 0
            self.save("epoch", epoch)
        if final or interval:
            self.save("final" if final else "interval")
        elif not epoch_over and (self._save_due or self.stop_signal):
            self.save("recovery")

    def _validate(self, epoch: int) -> None:
        """A stop signal cuts it short; the resumed run then starts with it."""
        self.progress.validation_due = epoch
        own: Sums = {}
        with closing(self.loader.validation(self.run.task.dev)) as batches:
            for batch in batches:
                if self.stop_signal or self.run.stop.number:
                    break
                self.run.watchdog.begin("validating")
                self.run.guard.name_unreadable(batch)
                own = add_sums(own, self.run.guard.finite_sums(batch, self.stepper.evaluate(batch)))
        sums: Sums = {}
        for stop_signal, part in self.ranks.gather((self.run.stop.number, own)):
            self.stop_signal, sums = self.stop_signal or stop_signal, add_sums(sums, part)
        if self.stop_signal:
            return
        self.progress.validation_due = 0
        if not sums:
            return
        if self.monitor:
            self.monitor.validation(epoch, sums)
        loss = float(sums["loss"] / max(float(sums["frames"]), 1.0))
        if loss < self.progress.best_valid_loss:
            self.progress.best_valid_loss = loss
            self.save("best")

    def save(self, reason: Reason, epoch: int = 0) -> None:
        state, progress, experiment = self.run.state, self.progress, self.run.experiment
        self.run.watchdog.begin("saving a checkpoint")
        if not state.is_finite():
            raise RollBack("the weights or the optimiser's state are not finite")
        names = {"best": BEST, "epoch": f"epoch-{epoch}.pt"}
        name = names.get(reason, f"checkpoint-{progress.step}.pt")
        content = state.model_dict() if reason == "best" else state.state_dict()

        def write() -> None:
            monitor = self.monitor and self.monitor.state_dict()
            experiment.save(name, content | {"reason": reason, "monitor": monitor})
            experiment.prune(self.config.checkpoints, progress.proven_step)

        self.ranks.on_leader(write)
        log.info("Saved %s", experiment.path(name))
        if reason != "best":
            self._saved_at, self._save_due = time.monotonic(), False

    def close(self) -> None:
        if self.monitor:
            self.monitor.close()
