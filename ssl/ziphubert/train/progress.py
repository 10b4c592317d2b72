"""How far a run has come."""

from dataclasses import dataclass


@dataclass
class Progress:
    step: int = 0  # steps taken, skipped ones included
    epoch: int = 1  # the one in progress
    offset: int = 0  # micro-batches of it that are used up, over all ranks
    batch_count: float = 0.0  # the schedules' clock
    full_batch_seconds: float = 0.0  # as if every micro-batch were full; the clock of --lr-hours
    audio_seconds: float = 0.0  # trained on, over all ranks
    elapsed: float = 0.0  # seconds, over all resumptions
    epoch_updates: int = 0
    skipped_steps: int = 0
    left_out: int = 0  # readings of a cut that failed
    best_valid_loss: float = float("inf")
    validation_due: int = 0  # the epoch of a validation that a stop cut short, or 0

    bad_steps: int = 0  # in a row
    empty_steps: int = 0  # in a row, without any readable audio
    proven_step: int = 0  # a clean update has been made from the weights of this step
    rollbacks: int = 0
    last_rollback_step: int = 0
    repeated_rollbacks: int = 0  # to `last_rollback_step`
