"""Cropped, masked batches with a cluster label for each frame."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ziphubert.data.audio import FRAME_RATE, FRAME_WIDTH, SAMPLE_RATE, AudioError
from ziphubert.data.batching import MaskConfig
from ziphubert.data.crops import crop_starts, frame_labels
from ziphubert.data.index import CutIndex
from ziphubert.data.masks import channel_mask, frame_mask
from ziphubert.data.plan import Planner, batch_lengths
from ziphubert.data.shapes import choose_lengths, round_down
from ziphubert.errors import require
from ziphubert.labels.frames import FrameLabels, has_inline_labels, label_slack, open_inline_labels
from ziphubert.labels.store import has_labels, open_labels
from ziphubert.model.config import EncoderConfig
from ziphubert.model.front_end import EPSILON, standardise
from ziphubert.model.packing import Packing
from ziphubert.train.config import PretrainConfig
from ziphubert.train.takeover import icefall_run
from ziphubert.train.task import Batch

# A longer cut is a recording, not an utterance: it gives an epoch as many crops as fit in it.
# Where its level is not stored, each is normalised by this much audio around it.
LONGEST_UTTERANCE = 60 * SAMPLE_RATE


def masked_batch(
    wave: Tensor, labels: Tensor, rng: np.random.Generator, model: EncoderConfig, masks: MaskConfig
) -> dict[str, Tensor]:
    """The input of `PretrainModel`, with fresh masks and only the visible frames selected."""
    rows, frames = labels.shape
    mask = torch.from_numpy(frame_mask(rng, np.full(rows, frames), masks))
    tensors = {"wave": wave, "labels": labels, "mask": mask}
    if masks.mask_channel_prob:
        width = model.zipformer.encoder_dim[0]
        tensors["channel_mask"] = torch.from_numpy(channel_mask(rng, rows, width, masks))
    return tensors | Packing.of(model.front_end).select(~mask)._asdict()


class CroppedSource:
    """Every cut of a batch is cropped to the shortest, so that nothing is padded."""

    def __init__(
        self, index: CutIndex, labels: FrameLabels, config: PretrainConfig, *, training: bool = True
    ) -> None:
        self.index, self.labels, self.config = index, labels, config
        self.fingerprint = index.fingerprint
        if labels.codebook["features"] == "inline":  # no codebook would show that they changed
            self.fingerprint += index.table.meta["labels"]
        self.front_end, crops = config.model.front_end, config.crops
        batches, hop = config.training.batches, self.front_end.hop
        self.per_frame = labels.rate * hop / SAMPLE_RATE  # labels
        # A masked frame, a visible one, and those whose labels may be missing.
        missing = math.ceil(
            (label_slack(labels.rate) + max(self.per_frame - 1, 0)) / self.per_frame
        )
        shortest = max(self.front_end.window, FRAME_WIDTH) + (1 + missing) * hop
        self.longest = min(crops.max_sample_size, int(batches.max_duration * SAMPLE_RATE))
        require(
            self.longest >= shortest,
            f"--max-sample-size and --max-duration must allow at least {shortest} samples",
        )
        usable = index.samples >= max(crops.min_keep_size, shortest)
        if crops.max_keep_size is not None:
            usable &= index.samples <= crops.max_keep_size
        self.unread = int((usable & (labels.counts == 0)).sum())
        self.cuts = np.flatnonzero(usable & (labels.counts > 0)).astype(np.int32)

        samples = index.samples[self.cuts]
        long = np.flatnonzero((samples > LONGEST_UTTERANCE) & crops.random_crop)
        again = np.repeat(self.cuts[long], (samples[long] // self.longest - 1).clip(min=0))
        visits = np.concatenate([self.cuts, again])
        sizes = np.minimum(index.samples[visits], self.longest)
        self.lengths = np.zeros(0, dtype=np.int64)  # of all crops, with --batch-shapes
        if training and crops.batch_shapes and len(sizes):
            self.lengths = choose_lengths(sizes, crops.batch_shapes)
        batches = batches if training else replace(batches, drop_last=False)
        seed, few = config.training.seed, bool(len(self.lengths))
        self.planner = Planner(visits, self._cropped(sizes), batches, seed, few_sizes=few)

    def _cropped(self, samples: np.ndarray) -> np.ndarray:
        if len(self.lengths):
            return round_down(samples, self.lengths)
        return np.minimum(samples, self.longest)

    def shapes(self) -> tuple[np.ndarray, np.ndarray]:
        rows, lengths = batch_lengths(self.planner.epoch(1), self.index.samples, np.minimum)
        return rows, self._cropped(lengths)

    def describe(self) -> str:
        rows, lengths = self.shapes()
        kept = int(self.index.samples[self.cuts].sum())
        hours, kept_hours = (n / SAMPLE_RATE / 3600 for n in (self.index.samples.sum(), kept))
        text = (
            f"{len(self.cuts)} cuts, {kept_hours:.2f} h, {len(rows)} micro-batches; "
            f"cropping loses {1 - (rows * lengths).sum() / max(kept, 1):.1%} of it in an epoch"
        )
        causes = {
            "--min-keep-size and --max-keep-size": len(self.index) - len(self.cuts) - self.unread,
            "recordings that `label` could not read": self.unread,
        }
        if left_out := [f"{cause} leave out {n} cuts" for cause, n in causes.items() if n]:
            text += f"; {' and '.join(left_out)}, {hours - kept_hours:.2f} h"
        book = self.labels.codebook
        return (
            f"{text}; {book['features']} labels at {self.labels.rate:g} Hz, "
            f"{self.labels.num_clusters} clusters"
        )

    def load(self, cuts: np.ndarray, rng: np.random.Generator) -> Batch:
        seed, hop = int(rng.integers(2**62)), self.front_end.hop
        samples = self.index.samples[cuts].astype(np.int64)
        length = int(self._cropped(samples.min()))
        frames = self.front_end.frames(length)
        starts = crop_starts(rng, samples, length, hop) * self.config.crops.random_crop

        waves, labels, cut_ids, left_out = [], [], [], []
        for cut, start in zip(cuts.tolist(), starts.tolist(), strict=True):
            try:
                waves.append(self._read(cut, start * hop, length))
            except AudioError as error:
                left_out.append(f"{self.index.cut_id(cut)}: {error}")
                continue
            labels.append(frame_labels(self.labels[cut], start, frames, self.per_frame))
            cut_ids.append(self.index.cut_id(cut))
        if not waves:
            waves, labels = [torch.zeros(length)], [np.zeros(frames)]

        frames = min(map(len, labels))
        targets = torch.from_numpy(np.stack([row[:frames] for row in labels]).astype(np.int64))
        config = self.config
        tensors = masked_batch(torch.stack(waves), targets, rng, config.model, config.masks)
        return Batch(tensors, cut_ids, len(cut_ids) * length / SAMPLE_RATE, seed, left_out)

    def _read(self, cut: int, start: int, length: int) -> Tensor:
        if not self.front_end.do_normalize:
            return torch.from_numpy(self.index.read(cut, start, length))
        if level := self.labels.level(cut):  # then only the crop has to be decoded
            mean, variance = level
            crop = torch.from_numpy(self.index.read(cut, start, length))
            return (crop - mean) / math.sqrt(variance + EPSILON)
        samples = int(self.index.samples[cut])
        size = min(samples, max(LONGEST_UTTERANCE, length))
        first = min(max(start - (size - length) // 2, 0), samples - size)
        around = standardise(torch.from_numpy(self.index.read(cut, first, size))[None])
        return around[0, start - first : start - first + length]


def labels_for(config: PretrainConfig, train: CutIndex, dev: CutIndex) -> list[FrameLabels]:
    """Of both splits, checked against the audio and the settings."""
    folder = config.label_dir or config.manifest_dir / "labels"
    rate, classes = config.label_rate, config.prediction.num_classes
    # A model that icefall trained knows the clusters in the cuts, whatever else has been made.
    begun = icefall_run(config.training.exp_dir, config.training.checkpoints, "pretrain")
    if not config.label_dir and (begun or not has_labels(folder)) and has_inline_labels(train):
        return open_inline_labels(train, dev, rate or FRAME_RATE, classes, config.manifest_dir)
    require(
        not begun,
        f"the run in {config.training.exp_dir} learnt the clusters of its cuts' custom.kmeans, and "
        f"those of {folder} are others. Give icefall's --manifest-dir and no --label-dir, or start "
        "a new prediction head: give the run as --pretrained-dir, with another --exp-dir",
    )
    labels = open_labels(train, folder)
    longest = int(train.samples.argmax())
    require(
        rate in (None, labels.rate),
        f"--label-rate is {rate or 0:g}, but {folder} has labels at {labels.rate:g} Hz: "
        f"cut {train.cut_id(longest)} has {labels.counts[longest]} for "
        f"{train.samples[longest] / SAMPLE_RATE:.2f} s",
    )
    require(
        classes is None or classes >= labels.num_clusters,
        f"--num-classes is {classes}, but {folder} has {labels.num_clusters} clusters",
    )
    return [labels, open_labels(dev, folder)]
