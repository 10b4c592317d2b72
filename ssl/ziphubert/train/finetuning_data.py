"""Padded batches of transcribed cuts, and the account of the cuts that cannot be used."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ziphubert.asr.tokens import Tokens
from ziphubert.asr.vocabulary import check_coverage
from ziphubert.data.audio import SAMPLE_RATE, AudioError, resample
from ziphubert.data.index import CutIndex
from ziphubert.data.masks import channel_mask, frame_mask
from ziphubert.data.plan import Planner, batch_lengths
from ziphubert.errors import require
from ziphubert.model.packing import Packing
from ziphubert.train.finetuning_config import FinetuneConfig
from ziphubert.train.task import Batch

UNUSED_CUTS = "unused-cuts.jsonl"
# A cut's reason is the first that applies; 0 is for those in use.
REASONS = (
    "",
    "no transcript",
    "longer than --max-keep-size",
    "longer than --max-duration",
    "shorter than --min-keep-size",
    "too short for its transcript",
)


class Utterance(NamedTuple):
    wave: np.ndarray
    text: str


def _padded(rows: Sequence[np.ndarray], dtype: type) -> Tensor:
    """At least one column wide: not every kernel takes an empty tensor."""
    table: np.ndarray = np.zeros((len(rows), max(1, *map(len, rows))), dtype)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table)


def _amount(samples: np.ndarray) -> str:
    return f"{len(samples)} cuts, {samples.sum() / SAMPLE_RATE / 3600:.3g} h"


def transcribed_fingerprint(index: CutIndex, tokens: Tokens) -> str:
    """Of the cuts, their audio as far as the manifests tell, and their normalised transcripts."""
    digest = hashlib.sha256(index.fingerprint.encode() + index.digests.tobytes())
    for text in map(index.text, range(len(index))):
        digest.update(json.dumps(text and tokens.normalise(text)).encode())
    return digest.hexdigest()[:16]


class PaddedSource:
    """Training batches are sped up or slowed down and masked; dev batches carry their text."""

    def __init__(
        self, index: CutIndex, tokens: Tokens, config: FinetuneConfig, *, training: bool
    ) -> None:
        self.index, self.tokens, self.config, self.training = index, tokens, config, training
        self.fingerprint = transcribed_fingerprint(index, tokens)
        self.front_end = config.model.encoder.front_end
        self.budget = int(config.training.batches.max_duration * SAMPLE_RATE)
        speeds = config.utterances.speed_factors if training else (1.0,)
        self.rates = [round(speed * SAMPLE_RATE) for speed in speeds]  # that the audio is taken for
        self.characters: Counter[str] = Counter()  # of the normalised transcripts
        self.reasons = np.fromiter(map(self._examine, range(len(index))), np.int8, len(index))
        limit = config.tokens.max_unknown_share if training else 1.0
        self.coverage = check_coverage(tokens, self.characters, limit)
        self.cuts = np.flatnonzero(self.reasons == 0).astype(np.int32)
        require(
            len(self.cuts) or not training,
            f"{config.manifest_dir}: no training cut can be used; {self._left_out()}",
        )
        batches, seed = config.training.batches, config.training.seed
        batches = batches if training else replace(batches, drop_last=False)
        self.planner = Planner(self.cuts, self._room(index.samples[self.cuts]), batches, seed)

    def _examine(self, cut: int) -> int:
        text, samples = self.index.text(cut), int(self.index.samples[cut])
        if text is None:
            return 1
        self.characters.update(self.tokens.normalise(text))
        limits = self.config.utterances
        faults = (
            samples > (limits.max_keep_size or samples),
            samples > self.budget,
            samples < limits.min_keep_size,
            not self._fits(samples, self.tokens.encode(text)),
        )
        return 2 + faults.index(True) if any(faults) else 0

    def _fits(self, samples: int, tokens: list[int]) -> bool:
        """Each token needs a frame, and CTC a blank between equal ones."""
        needed = len(tokens)
        if self.config.model.heads.use_ctc:
            needed += sum(a == b for a, b in itertools.pairwise(tokens))
        return self.front_end.frames(samples) >= max(needed, 1)

    def _room(self, samples: np.ndarray) -> np.ndarray:
        """The most that cuts take up in a batch, at any speed."""
        return np.minimum(_length_at(samples, min(SAMPLE_RATE, *self.rates)), self.budget)

    def shapes(self) -> tuple[np.ndarray, np.ndarray]:
        return batch_lengths(self.planner.epoch(1), self._room(self.index.samples), np.maximum)

    def describe(self) -> str:
        used = f"{_amount(self.index.samples[self.cuts])}, {len(self.planner)} micro-batches"
        left_out = [f"{self._left_out()} (see {UNUSED_CUTS})"] if self.reasons.any() else []
        return "; ".join([used, *left_out, f"{len(self.tokens)} tokens", self.coverage])

    def _left_out(self) -> str:
        return "; ".join(
            f"left out {_amount(self.index.samples[self.reasons == number])}: {REASONS[number]}"
            for number in np.unique(self.reasons[self.reasons > 0])
        )

    def unused(self) -> Iterator[dict[str, Any]]:
        """The id, seconds and reason of each cut that is left out."""
        for cut in np.flatnonzero(self.reasons).tolist():
            seconds, reason = self.index.samples[cut] / SAMPLE_RATE, REASONS[self.reasons[cut]]
            yield {"cut": self.index.cut_id(cut), "seconds": seconds, "reason": reason}

    def load(self, cuts: np.ndarray, rng: np.random.Generator) -> Batch:
        # One speed for the whole batch, so that perturbation adds no padding.
        seed, rate = int(rng.integers(2**62)), int(rng.choice(self.rates))
        utterances, cut_ids, left_out = [], [], []
        for cut in cuts.tolist():
            try:
                utterances.append(self._read(cut, rate))
            except AudioError as error:
                left_out.append(f"{self.index.cut_id(cut)}: {error}")
                continue
            cut_ids.append(self.index.cut_id(cut))
        seconds = sum(len(utterance.wave) for utterance in utterances) / SAMPLE_RATE
        silence = Utterance(np.zeros(self.front_end.window, np.float32), "")
        return Batch(self._tensors(utterances or [silence], rng), cut_ids, seconds, seed, left_out)

    def _read(self, cut: int, rate: int) -> Utterance:
        """A cut keeps its speed if the new one would break the budget or crowd its tokens."""
        wave, text = self.index.read(cut), self.index.text(cut) or ""
        length = int(_length_at(len(wave), rate))
        if length <= self.budget and self._fits(length, self.tokens.encode(text)):
            wave = resample(wave, rate)[:length]
        return Utterance(wave, text)

    def _tensors(self, utterances: list[Utterance], rng: np.random.Generator) -> dict[str, Tensor]:
        samples = np.array([len(wave) for wave, _ in utterances])
        tokens = [np.array(self.tokens.encode(text)) for _, text in utterances]
        tensors = {
            "wave": _padded([wave for wave, _ in utterances], np.float32),
            "samples": torch.from_numpy(samples),
            "tokens": _padded(tokens, np.int64),
            "token_lens": torch.tensor([len(row) for row in tokens]),
        }
        if not self.training:
            texts = [self.tokens.normalise(text).encode() for _, text in utterances]
            tensors["references"] = _padded([np.frombuffer(t, np.uint8) for t in texts], np.uint8)
        return tensors | self._masks(self.front_end.frames(samples), rng)

    def _masks(self, frames: np.ndarray, rng: np.random.Generator) -> dict[str, Tensor]:
        """The front end is spared both the masked frames and the padding."""
        masks, tensors = self.config.masks, {}
        valid = np.arange(frames.max()) < frames[:, None]
        mask = frame_mask(rng, frames, masks, least=0) if self.training else np.zeros_like(valid)
        if self.training and masks.mask_channel_prob:
            width = self.config.model.encoder.zipformer.encoder_dim[0]
            tensors["channel_mask"] = torch.from_numpy(channel_mask(rng, len(frames), width, masks))
        selection = Packing.of(self.front_end).select(torch.from_numpy(valid & ~mask))
        return tensors | {"mask": torch.from_numpy(mask)} | selection._asdict()


def _length_at(samples: np.ndarray | int, rate: int) -> np.ndarray:
    return np.asarray(samples) * SAMPLE_RATE // rate
