"""The order of an epoch: one sequence of micro-batches, whatever the number of ranks."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ziphubert.data.audio import SAMPLE_RATE
from ziphubert.data.batching import BatchConfig

_STREAMS = ("order", "train", "dev")
_BUCKET_RESOLUTION = 160  # samples


def generator(
    seed: int, stream: Literal["order", "train", "dev"], epoch: int, number: int = 0
) -> np.random.Generator:
    """Randomness that depends on where in the run it is used, never on what was drawn before."""
    return np.random.default_rng([seed, _STREAMS.index(stream), epoch, number])


@dataclass(frozen=True)
class Epoch:
    cuts: np.ndarray  # cut numbers, batch after batch
    bounds: np.ndarray  # [batches + 1] places in `cuts`
    order: np.ndarray  # the batches in the order of use

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, number: int) -> np.ndarray:
        batch = self.order[number]
        return self.cuts[self.bounds[batch] : self.bounds[batch + 1]]


class Planner:
    """Batches of cuts of similar length, whose rows times longest row stay within the budget.

    `sizes` are the samples that each of `cuts` takes up in a batch. Buckets hold equal shares of
    the audio. Cuts are shuffled within them, and what does not fill a batch joins the next bucket,
    so every epoch has the same number of batches and uses each cut once.

    With `few_sizes` each size is a bucket, the longest first. What is left of one is then cropped
    to the next, so all batches but the incomplete one have one of as many shapes.
    """

    def __init__(
        self,
        cuts: np.ndarray,
        sizes: np.ndarray,
        config: BatchConfig,
        seed: int,
        *,
        few_sizes: bool = False,
    ) -> None:
        self.config, self.seed = config, seed
        if few_sizes:
            bucket = np.searchsorted(-np.unique(sizes)[::-1], -sizes).astype(np.int16)
        else:
            bucket = _buckets(sizes, config.num_buckets if config.bucketing_sampler else 1)
        by_bucket = np.argsort(bucket, kind="stable")
        self._cuts = cuts.astype(np.int32)[by_bucket]
        counts = np.bincount(bucket)
        self._ends = np.cumsum(counts[counts > 0])
        longest = np.maximum.reduceat(sizes[by_bucket], self._ends - counts[counts > 0])

        bounds = [np.zeros(1, dtype=np.int64)]
        done = 0
        for end, size in zip(self._ends, longest, strict=True):
            rows = self.rows(int(size))
            bounds.append(np.arange(done + rows, end + 1, rows))
            done += rows * len(bounds[-1])
        if done < len(cuts) and not config.drop_last:
            bounds.append(np.array([len(cuts)]))
        self._bounds = np.concatenate(bounds)

    def rows(self, size: int) -> int:
        """Of a full batch."""
        return max(1, int(self.config.max_duration * SAMPLE_RATE) // size)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def epoch(self, epoch: int) -> Epoch:
        cuts, order = self._cuts.copy(), np.arange(len(self))
        if self.config.shuffle:
            rng = generator(self.seed, "order", epoch)
            for bucket in np.split(cuts, self._ends[:-1]):
                rng.shuffle(bucket)
            rng.shuffle(order)
        return Epoch(cuts[: self._bounds[-1]], self._bounds, order)


def _buckets(sizes: np.ndarray, count: int) -> np.ndarray:
    """Each cut's bucket, from a histogram: there may be too many cuts to sort by length."""
    steps = sizes // _BUCKET_RESOLUTION
    audio = np.bincount(steps, weights=sizes)
    shorter = np.cumsum(audio) - audio
    return (shorter * count // max(audio.sum(), 1)).astype(np.int16)[steps]


def batch_lengths(
    epoch: Epoch, sizes: np.ndarray, reduce: np.ufunc
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and row length of each batch in order of use: `np.minimum` crops, `np.maximum` pads."""
    lengths = reduce.reduceat(sizes[epoch.cuts], epoch.bounds[:-1]).astype(np.int64)
    return np.diff(epoch.bounds)[epoch.order], lengths[epoch.order]
