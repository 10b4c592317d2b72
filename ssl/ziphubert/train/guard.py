"""What the host does about steps that the device skipped."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from ziphubert.errors import UserError, require
from ziphubert.train.config import GuardConfig
from ziphubert.train.experiment import DUMPS
from ziphubert.train.progress import Progress
from ziphubert.train.replay import first_failure, write_dump
from ziphubert.train.status import Status, StepInput
from ziphubert.train.step import Stepper
from ziphubert.train.task import Batch, Sums

log = logging.getLogger(__name__)
MAX_EMPTY_STEPS = 20
MAX_NAMED_CUTS = 1000  # beyond these, unreadable cuts are only counted


class RollBack(Exception):
    """Raised by all ranks at the same step."""


class Guard:
    def __init__(
        self, config: GuardConfig, stepper: Stepper, folder: Path, run: dict[str, Any]
    ) -> None:
        self.config, self.stepper, self.dumps, self.run = config, stepper, folder / DUMPS, run
        self._named: set[str] = set()
        self._last_bad: Status | None = None

    def name_unreadable(self, batch: Batch) -> None:
        for line in batch.left_out:
            self._warn_once(f"Leaving out cut {line}")

    def finite_sums(self, batch: Batch, sums: Sums) -> Sums:
        """The sums of a dev batch, or none if it would spoil the total."""
        if not math.isfinite(sums["loss"]):
            self._warn_once(
                f"Leaving out a dev batch with a non-finite loss: {_listed(batch.cut_ids)}"
            )
            return {}
        return sums if batch.cut_ids else {}

    def _warn_once(self, line: str) -> None:
        if line not in self._named and len(self._named) < MAX_NAMED_CUTS:
            self._named.add(line)
            log.warning("%s", line)

    def review(self, status: Status, progress: Progress) -> None:
        """Count the step, and raise if the run cannot go on as it is."""
        progress.left_out += status.left_out
        progress.empty_steps = 0 if status.seconds else progress.empty_steps + 1
        if status.applied:
            progress.audio_seconds += status.seconds
            progress.epoch_updates += 1
            progress.bad_steps, progress.proven_step = 0, status.input.step - 1
            self._last_bad = None
            return
        progress.skipped_steps += 1
        require(
            progress.empty_steps < MAX_EMPTY_STEPS,
            f"no audio could be read for {MAX_EMPTY_STEPS} steps; the log names the files. "
            "Once they are back, the same command resumes",
        )
        if status.bad:
            progress.bad_steps += 1
            self._last_bad = status
            self._report(status)
            if progress.bad_steps >= self.config.max_bad_steps:
                raise RollBack(f"{progress.bad_steps} steps in a row were not finite")

    def _report(self, status: Status) -> None:
        ranks, input = self.stepper.ranks, status.input
        if ranks.leader and 0 not in status.culprits:
            log.warning(
                "Step %d skipped on all ranks: not finite on rank %s",
                input.step,
                _listed(status.culprits),
            )
        if ranks.rank in status.culprits:
            what = "loss" if status.bad_losses.any() else "gradient"
            log.warning(
                "Step %d skipped on all ranks: the %s is not finite on rank %d, with cuts %s",
                input.step,
                what,
                ranks.rank,
                _cuts(input),
            )
        if ranks.rank == status.culprits[0]:
            self._dump(input, status, fatal=False)

    def dump_crash(self, input: StepInput) -> None:
        self._dump(input, None, fatal=True)

    def _dump(self, input: StepInput, status: Status | None, *, fatal: bool) -> None:
        """The step that ends a run is always kept, in place of the oldest dump if need be."""
        path = self.dumps / f"step-{input.step}-rank-{self.stepper.ranks.rank}.pt"
        others = set(self.dumps.glob("step-*.pt")) - {path}
        full = len(others) >= self.config.max_dumps
        if full and not (fatal and self.config.max_dumps):
            return
        try:
            if full:
                with suppress(FileNotFoundError):  # other ranks may be crashing too
                    min(others, key=lambda other: other.stat().st_mtime).unlink()
            write_dump(path, self.run, self.stepper, input, status)
        except UserError as error:  # a missing dump is no reason to stop training
            log.warning("No dump: %s", error)
        else:
            log.warning("To see why, run: ziphubert replay %s", path)

    def give_up(self, reason: str) -> UserError:
        """The error that ends the run, with a diagnosis. All ranks must call this together."""
        status, finding = self._last_bad, ""
        if status is not None and self.stepper.ranks.rank == status.culprits[0]:
            self._dump(status.input, status, fatal=True)
            trace = first_failure(self.stepper, status.input)
            place = trace.culprit if trace else "a place that a second run did not reproduce"
            finding = (
                f". In step {status.input.step} on rank {status.culprits[0]} the first non-finite "
                f"value was in {place}, with cuts {_cuts(status.input)}. The last good checkpoint "
                f"is kept; `ziphubert replay` on its dump in {self.dumps} says what to do"
            )
        return UserError(reason + "".join(self.stepper.ranks.gather(finding)))


def _listed(items: list[Any]) -> str:
    return ", ".join(map(str, items))


def _cuts(input: StepInput) -> str:
    return _listed([cut for batch in input.batches for cut in batch.cut_ids])
