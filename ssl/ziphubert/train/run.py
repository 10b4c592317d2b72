"""A run from start to end: set up, resume, train, and roll back when needed."""

import itertools
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ziphubert.data.audio import SAMPLE_RATE
from ziphubert.data.plan import generator
from ziphubert.errors import UserError, if_out_of_memory, require
from ziphubert.files import write_text
from ziphubert.settings import flatten
from ziphubert.train import archive
from ziphubert.train.changes import check_changes
from ziphubert.train.config import LoopConfig
from ziphubert.train.experiment import Experiment, Saved
from ziphubert.train.guard import Guard, RollBack
from ziphubert.train.loader import Loader
from ziphubert.train.logs import logging_to
from ziphubert.train.loop import Loop, Run
from ziphubert.train.precision import dtype_name
from ziphubert.train.probes import Statistics, observing
from ziphubert.train.ranks import Ranks, join_ranks
from ziphubert.train.rewind import Rewind
from ziphubert.train.signals import StopRequest, Watchdog
from ziphubert.train.state import TrainingState
from ziphubert.train.task import Task

log = logging.getLogger(__name__)
DIAGNOSTIC_BATCHES = 5
ATTENTION_PARITY = 30 * SAMPLE_RATE  # roughly the length at which attention doubles the memory


def train(task: Task, config: LoopConfig) -> int:
    """Returns 0 when training is complete, or the number of the signal that stopped it."""
    with ExitStack() as stack:
        # The watchdog says more than a collective's time-out, so it gets to speak first.
        ranks = stack.enter_context(join_ranks(config.guard.stall_timeout + 120))
        _require_a_step(task, config, ranks)
        if config.guard.print_diagnostics:
            _print_diagnostics(task, config, ranks)
            return 0
        experiment = Experiment(config.exp_dir)
        ranks.on_leader(lambda: stack.enter_context(experiment.locked()))
        stack.enter_context(logging_to(config.exp_dir / "log", ranks))
        stack.enter_context(_memory_hint(config))

        state = TrainingState(task, config, ranks)
        _introduce(task, state)
        rewind = Rewind(experiment, config.checkpoints, flatten(task.settings))
        start, monitor_state = _resume(state, rewind, config)
        _rehearse(task, config, state)
        ranks.on_leader(lambda: rewind.commit(start))
        ranks.on_leader(lambda: _write_reports(task, config))

        guard = Guard(config.guard, state.stepper, config.exp_dir, state.description)
        watchdog = stack.enter_context(Watchdog(config.guard.stall_timeout))
        state.stepper.after_micro_batch = watchdog.renew
        stop = stack.enter_context(StopRequest())
        run = Run(task, config, ranks, state, experiment, guard, watchdog, stop)
        return _train_through_faults(run, monitor_state, saved=start is not None)


def _train_through_faults(run: Run, monitor_state: dict[str, Any] | None, *, saved: bool) -> int:
    undone_epochs = range(0)  # whose checkpoints a roll-back has set aside
    while True:
        with closing(Loop(run, monitor_state)) as loop:
            try:
                for epoch in undone_epochs:
                    loop.save("epoch", epoch)
                if not saved:
                    loop.save("recovery")  # there is always something to roll back to
                loop.train()
                break
            except RollBack as fault:
                (monitor_state, undone_epochs), saved = _roll_back(run, str(fault)), False
    step = run.state.progress.step
    if loop.stop_signal:
        name = signal.Signals(loop.stop_signal).name
        log.info("Stopped by %s after step %d; the same command resumes", name, step)
    else:
        log.info("Done after %d steps; a higher --num-epochs or --max-steps continues", step)
    return loop.stop_signal


def _require_a_step(task: Task, config: LoopConfig, ranks: Ranks) -> None:
    require(
        len(task.train.planner) >= config.accum_grad * ranks.world,
        f"an epoch would make no update: a step takes {config.accum_grad * ranks.world} "
        f"micro-batches (--accum-grad × ranks), and the training data has {task.train.describe()}. "
        "Lower --accum-grad or --max-duration, or use more cuts",
    )


def _introduce(task: Task, state: TrainingState) -> None:
    stepper = state.stepper
    log.info("Settings: %s", flatten(task.settings))
    log.info("Train: %s", task.train.describe())
    log.info("Dev: %s", task.dev.describe())
    if not len(task.dev.planner) and state.ranks.leader:
        log.warning("There is no usable dev cut, so this run is not validated")
    log.info(
        "Number of model parameters: %d; %s on %d × %s (process %d)",
        sum(parameter.numel() for parameter in stepper.model.parameters()),
        dtype_name(stepper.dtype),
        state.ranks.world,
        state.ranks.device.type,
        os.getpid(),
    )


def _write_reports(task: Task, config: LoopConfig) -> None:
    for name, text in task.reports().items():
        write_text(config.exp_dir / name, text)


def _resume(
    state: TrainingState, rewind: Rewind, config: LoopConfig
) -> tuple[Saved | None, dict[str, Any] | None]:
    start = state.ranks.on_leader(rewind.starting_point)
    if start is None or (start.step, start.epoch, start.offset) == (0, 1, 0):
        return None, None  # nothing has been trained, so any setting may change
    checkpoint = archive.load(start.path, "checkpoint")
    for change in check_changes(state.task, start, checkpoint):
        log.info("Changed %s", change)
    before = checkpoint["settings"]
    ranks = len(checkpoint["regularisers"]), state.ranks.world
    old = ranks[0] * before["accum_grad"] * before["max_duration"]
    new = ranks[1] * config.accum_grad * config.batches.max_duration
    if old != new or ranks[0] != ranks[1]:
        log.info(
            "Effective batch: was %g s on %d ranks, is now %g s on %d", old, ranks[0], new, ranks[1]
        )
    state.load_state_dict(checkpoint)
    if start.foreign:
        log.info("Taking over from icefall; its files stay as they are")
    log.info(
        "Resuming from %s: step %d, epoch %d, micro-batch %d",
        start.path,
        start.step,
        start.epoch,
        start.offset,
    )
    return start, checkpoint["monitor"]


def _roll_back(run: Run, fault: str) -> tuple[dict[str, Any], range]:
    """Take the last good weights, and keep the position in the data."""
    state, now = run.state, run.state.progress
    good = run.ranks.on_leader(lambda: run.experiment.newest(now.proven_step))
    if good is None:
        raise run.guard.give_up(f"{fault}, and no earlier checkpoint is intact")
    repeats = now.repeated_rollbacks if good.step == now.last_rollback_step else 0
    if repeats >= run.config.guard.max_rollbacks:
        raise run.guard.give_up(f"{fault}, after {repeats} roll-backs to {good.path}")
    if run.ranks.leader:
        log.warning("%s: rolling back to %s, to go on with other data", fault, good.path)
    checkpoint = archive.load(good.path, "checkpoint")
    state.load_state_dict(checkpoint)
    then = state.progress
    state.progress = replace(
        now,
        step=then.step,
        batch_count=then.batch_count,
        full_batch_seconds=then.full_batch_seconds,
        audio_seconds=then.audio_seconds,
        best_valid_loss=then.best_valid_loss,
        validation_due=0,
        bad_steps=0,
        proven_step=then.step,
        rollbacks=now.rollbacks + 1,
        last_rollback_step=then.step,
        repeated_rollbacks=repeats + 1,
    )
    run.ranks.on_leader(lambda: run.experiment.set_aside_after(good))
    return checkpoint["monitor"], range(then.epoch, now.epoch)


def _rehearse(task: Task, config: LoopConfig, state: TrainingState) -> None:
    rows, lengths = task.train.shapes()
    cost = rows * lengths * (1 + lengths / ATTENTION_PARITY)
    number = int(np.argmax(cost) if config.guard.sanity_check else np.argmin(cost))
    if config.guard.sanity_check:
        log.info(
            "Trying the largest batch, %d × %.1f s. If the process is killed now, memory ran out: "
            "lower --max-duration",
            rows[number],
            lengths[number] / SAMPLE_RATE,
        )
    elif state.ranks.world == 1:
        return
    cuts = task.train.planner.epoch(1)[number]
    state.stepper.rehearse(task.train.load(cuts, generator(config.seed, "train", 1, number)))


@contextmanager
def _memory_hint(config: LoopConfig) -> Iterator[None]:
    advice = (
        f"out of memory. --max-duration {config.batches.max_duration / 2:g} --accum-grad "
        f"{config.accum_grad * 2} halves the activations and keeps the step's size; "
        "in the middle of epoch N, add --start-epoch N. --checkpoint-activations 1 trades time "
        "for memory, and may be turned on at any step"
    )
    with if_out_of_memory(advice):
        try:
            yield
        except RuntimeError as error:
            if "DataLoader worker" not in str(error):
                raise
            raise UserError(
                f"a loader process died, perhaps out of memory; try a lower --num-workers ({error})"
            ) from error


def _print_diagnostics(task: Task, config: LoopConfig, ranks: Ranks) -> None:
    """Of the weights that the run would continue from. Nothing is written."""
    state = TrainingState(task, config, ranks)
    rewind = Rewind(Experiment(config.exp_dir), config.checkpoints, flatten(task.settings))
    _resume(state, rewind, config)
    progress, stepper, statistics = state.progress, state.stepper, Statistics()
    batches = Loader(ranks, config.seed, workers=0).training(task.train, progress.epoch, 0, 1)
    batch_count = progress.batch_count + config.schedule_offset
    with observing(stepper.model, statistics):
        for batch in itertools.islice(batches, DIAGNOSTIC_BATCHES):
            stepper.backward(batch, stepper.draw(batch, batch_count, 1), eager=True)
    if ranks.leader:
        print(statistics.table())
