"""Choosing a model, a batch and a schedule from the amount of audio and from the device."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ziphubert.data.audio import FRAME_RATE, SAMPLE_RATE
from ziphubert.settings import leaves, read_preset
from ziphubert.train.config import PretrainConfig

Settings = dict[str, Any]

_PRETRAIN_STEP_SECONDS = {"tiny": 24, "small": 240, "base": 4800, "large": 11200}
_MOST_STEPS = {"tiny": 20_000, "small": 200_000, "base": 300_000, "large": 400_000}
_MOST_FINETUNE_STEPS = 80_000
_STEPS_PER_EPOCH = 50  # a smaller corpus gets a smaller batch, down to:
_SMALLEST_BATCH = 8.0  # seconds
_SCHEDULES_END = 30_000  # the batch_count by which the regularisers have eased off
_LONGEST_TRANSCRIBED = 30.0  # seconds; `finetune` leaves longer cuts out
_KEPT_EPOCHS = 10


@dataclass(frozen=True)
class Device:
    """What one process has, and what a preset does with it."""

    name: str
    processes: int
    memory: int  # bytes
    parameters: int
    bytes_per_second: float  # of activations, for a second of audio
    speed: float  # audio seconds per second

    @property
    def largest_batch(self) -> float:
        """In seconds. Twice the measured activations allow for long rows and gradients."""
        state = 32 * self.parameters  # weights, gradients, optimiser, average and their copies
        return max(1.0, (0.85 * self.memory - state) / (2 * self.bytes_per_second))


def choose_preset(hours: float, gpus: int) -> str:
    """With little audio or compute, the mel front end learns more in the same time."""
    if not gpus or hours < 2:
        return "tiny-mel"
    if hours < 200:
        return "small-mel"
    return "large" if hours >= 10_000 and gpus >= 8 else "base"


def is_small(preset: str) -> bool:
    """Smaller than the published models."""
    return _family(preset) in ("tiny", "small")


def count_clusters(seconds: float, *, taught: bool) -> int:
    """HuBERT's 100 and then 500, unless that would leave a cluster under 100 frames."""
    return max(2, min(500 if taught else 100, int(seconds * FRAME_RATE / 100)))


def size_pretraining(seconds: np.ndarray, preset: str, device: Device) -> tuple[Settings, int]:
    """Settings and the number of processes, for training cuts of these lengths."""
    defaults = _defaults(preset, "pretrain")
    # Leave out at most a twentieth of the audio for being short.
    ordered = np.sort(seconds)
    shortest = ordered[np.searchsorted(np.cumsum(ordered), 0.05 * ordered.sum())]
    keep = min(defaults["min_keep_size"], int(shortest * SAMPLE_RATE))
    used = seconds[seconds * SAMPLE_RATE >= keep]
    total = float(np.minimum(used, defaults["max_sample_size"] / SAMPLE_RATE).sum())
    family = _family(preset)
    smallest = min(_SMALLEST_BATCH, max(1.0, total / 4))
    settings, processes = _batch(total, _PRETRAIN_STEP_SECONDS[family], smallest, defaults, device)
    settings |= _length(total, settings, processes, defaults, _MOST_STEPS[family])
    # A span of 200 ms would hide most of a clip of one word.
    short = {"mask_length": 5} if np.median(used) < 1 else {}
    return settings | short | {"min_keep_size": keep, "keep_last_epochs": _KEPT_EPOCHS}, processes


def size_finetuning(seconds: np.ndarray, preset: str, device: Device) -> tuple[Settings, int]:
    """Every cut must fit a batch whole, and slowed down."""
    defaults = _defaults(preset, "finetune")
    usable = seconds[seconds <= _LONGEST_TRANSCRIBED]
    settings: Settings = {}
    if usable.sum() < 0.5 * seconds.sum():  # such as voice messages of a minute each
        usable = seconds
        settings["max_keep_size"] = math.ceil(seconds.max() * SAMPLE_RATE)
    total, longest = float(usable.sum()), float(usable.max()) / 0.9
    step = defaults["max_duration"] * (1 if _family(preset) == "tiny" else device.processes)
    smallest = max(longest, min(_SMALLEST_BATCH, total / 4))
    batch, processes = _batch(total, step, smallest, defaults, device)
    most = min(_MOST_STEPS[_family(preset)], _MOST_FINETUNE_STEPS)
    settings |= batch | _length(total, batch, processes, defaults, most)
    # `decode` averages the last fifth of the run.
    settings["keep_last_epochs"] = max(_KEPT_EPOCHS, settings["num_epochs"] // 5 + 2)
    return settings, processes


def _batch(
    total: float, wanted: float, smallest: float, defaults: Settings, device: Device
) -> tuple[Settings, int]:
    """`wanted` and `smallest` are seconds of audio: in a step, and in a micro-batch."""
    step = max(smallest, min(wanted, total / _STEPS_PER_EPOCH))
    processes = max(1, min(device.processes, int(step / smallest)))
    largest = max(smallest, min(defaults["max_duration"], device.largest_batch))
    accumulated = math.ceil(step / processes / largest)
    micro_batch = math.ceil(max(smallest, step / processes / accumulated))
    return {"max_duration": micro_batch, "accum_grad": accumulated}, processes


def _length(
    total: float, batch: Settings, processes: int, defaults: Settings, most: int
) -> Settings:
    per_epoch = max(1.0, total / (batch["max_duration"] * batch["accum_grad"] * processes))
    epochs = max(1, min(defaults["num_epochs"], round(most / per_epoch)))
    steps = epochs * per_epoch
    return {
        "num_epochs": epochs,
        "ref_duration": _rounded(min(defaults["ref_duration"], total * epochs / _SCHEDULES_END)),
        "warmup_batches": int(min(defaults["warmup_batches"], steps / 10)),
        "average_period": max(1, int(min(defaults["average_period"], per_epoch))),
    }


def _defaults(preset: str, command: str) -> Settings:
    fields = {field.name: field.default for field in leaves(PretrainConfig)}
    return fields | read_preset(preset, [command])


def _family(preset: str) -> str:
    return name if (name := preset.split("-")[0]) in _MOST_STEPS else "base"


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
