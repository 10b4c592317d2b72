"""`ziphubert pretrain` on tones made in memory, for machines without data or audio libraries."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ziphubert.cli.arguments import parse
from ziphubert.cli.ending import skipping_finalisation
from ziphubert.cli.main import tune_allocator
from ziphubert.data.audio import FRAME_HOP, SAMPLE_RATE
from ziphubert.data.plan import Planner, batch_lengths
from ziphubert.model.hubert import PretrainModel
from ziphubert.train.config import PretrainConfig
from ziphubert.train.pretraining import Pretraining
from ziphubert.train.pretraining_data import masked_batch
from ziphubert.train.run import train
from ziphubert.train.task import Batch, Source

CUTS = 1_000_000
TONES = 4
TONE_FRAMES = 40


class Tones:
    """Tones in a fixed cycle, labelled by number. Cuts last 2 to 4 s, or 2 with --batch-shapes."""

    fingerprint = "tones"

    def __init__(self, cuts: int, config: PretrainConfig) -> None:
        frames = 100 + np.arange(cuts) % (1 if config.crops.batch_shapes else 100)
        self.config, self.samples = config, frames * FRAME_HOP
        self.planner = Planner(np.arange(cuts), self.samples, config.training.batches, seed=0)

    def shapes(self) -> tuple[np.ndarray, np.ndarray]:
        return batch_lengths(self.planner.epoch(1), self.samples, np.minimum)

    def describe(self) -> str:
        return f"{len(self.samples)} generated cuts, {len(self.planner)} micro-batches"

    def load(self, cuts: np.ndarray, rng: np.random.Generator) -> Batch:
        labels = (cuts[:, None] + np.arange(self.samples[cuts].min() // FRAME_HOP)) // TONE_FRAMES
        labels %= TONES
        hertz = 300 + 1200 * np.repeat(labels, FRAME_HOP, axis=1)
        wave = torch.from_numpy(np.sin(2 * np.pi * np.cumsum(hertz, axis=1) / SAMPLE_RATE)).float()
        targets = torch.from_numpy(labels[:, :-1])
        tensors = masked_batch(wave, targets, rng, self.config.model, self.config.masks)
        ids = [f"tones-{cut}" for cut in cuts]
        return Batch(tensors, ids, wave.numel() / SAMPLE_RATE, int(rng.integers(2**62)))


class GeneratedPretraining(Pretraining):
    def __init__(self, config: PretrainConfig) -> None:
        self.settings = replace(config, prediction=replace(config.prediction, num_classes=TONES))
        self.train: Source = Tones(CUTS, config)
        self.dev: Source = Tones(8, config)

    def build_model(self) -> PretrainModel:
        return PretrainModel(self.settings.model, self.settings.prediction)

    def assets(self) -> dict[str, Any]:
        return {}

    def identity(self) -> dict[str, str]:
        return {}


def arguments(exp_dir: str, *flags: str) -> list[str]:
    """They train `tiny` on small batches of tones."""
    run = ["--preset=tiny", "--max-duration=4", "--manifest-dir=unused", f"--exp-dir={exp_dir}"]
    return [*run, *flags]


def command(exp_dir: str, *flags: str) -> list[str]:
    """The same, as the arguments of Python."""
    return ["-m", "benchmarks.generated_run", *arguments(exp_dir, *flags)]


def main(argv: list[str]) -> int:
    config = parse(PretrainConfig, argv, prog="generated_run", description=__doc__)
    return train(GeneratedPretraining(config), config.training)


if __name__ == "__main__":
    tune_allocator()
    with skipping_finalisation():
        sys.exit(main(sys.argv[1:]))
