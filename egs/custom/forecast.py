"""The time and disk that a training command will need."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from egs.custom.sizing import Device

from ziphubert.data.summary import length
from ziphubert.errors import require
from ziphubert.train.config import LoopConfig
from ziphubert.train.experiment import KEPT_FOR_RECOVERY

_BYTES_PER_PARAMETER = 20  # weights, two optimiser buffers and a float64 average


@dataclass(frozen=True)
class Forecast:
    title: str
    folder: Path
    steps: int
    step_seconds: float  # of audio
    seconds: float
    checkpoints: int
    checkpoint_bytes: int

    @classmethod
    def of(
        cls, title: str, config: LoopConfig, audio: float, processes: int, device: Device
    ) -> "Forecast":
        """`audio` is the seconds in an epoch."""
        step = min(audio, config.batches.max_duration * config.accum_grad * processes)
        per_epoch = audio / step
        steps = round(min(config.num_epochs * per_epoch, config.max_steps or float("inf")))
        saving, epochs = config.checkpoints, int(steps / per_epoch + 0.5)
        kept = min(epochs, saving.keep_last_epochs or epochs)
        kept += min(steps // saving.save_every_n, saving.keep_last_k)
        kept += KEPT_FOR_RECOVERY + 2  # and the best, and the one being written
        seconds = steps * step / (device.speed * processes)
        size = _BYTES_PER_PARAMETER * device.parameters
        return cls(title, config.exp_dir, steps, step, seconds, kept, size)

    @property
    def disk(self) -> int:
        return self.checkpoints * self.checkpoint_bytes

    def __str__(self) -> str:
        return (
            f"{self.title:<10} about {self.steps} steps of {self.step_seconds:.0f} s: "
            f"{length(self.seconds)}, and up to {_size(self.disk)} for "
            f"{self.checkpoints} checkpoints of {_size(self.checkpoint_bytes)}"
        )


def check_disk(forecasts: Sequence[Forecast], work: Path) -> str:
    """Refuses a run that would fill the disk. Returns the line of totals."""
    needed, free = sum(forecast.disk for forecast in forecasts), shutil.disk_usage(work).free
    written = sum(
        min(forecast.disk, sum(path.stat().st_size for path in forecast.folder.glob("*.pt")))
        for forecast in forecasts
    )
    require(
        needed - written <= free,
        f"the checkpoints need up to {_size(needed - written)}, and {work} has {_size(free)} free. "
        "Use another --work-dir, or put a smaller --keep-last-epochs in --pretrain-flags "
        "and --finetune-flags",
    )
    seconds = sum(forecast.seconds for forecast in forecasts)
    return f"{'total':<11}about {length(seconds)} and {_size(needed)}, with {_size(free)} free"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
