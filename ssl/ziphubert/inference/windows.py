"""Running a model over recordings of any number and length, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ziphubert.data.audio import FRAME_WIDTH, SAMPLE_RATE, AudioError
from ziphubert.data.segments import split_at_pauses
from ziphubert.inference.lanes import count_lanes, in_lanes

Key = TypeVar("Key")
Result = TypeVar("Result")
Window = tuple[int, np.ndarray]  # its first sample in the recording, and its audio

POOLED_BATCHES = 8  # windows wait until so many can be made, and are sorted by length
MIN_FILL = 0.75  # of a batch's width, by its shortest row


@dataclass
class Processed(Generic[Key, Result]):
    key: Key
    results: list[tuple[int, Result]] = field(default_factory=list)  # by first sample, in order
    error: AudioError | None = None  # reading stopped here, so the results are incomplete


class _Waiting(NamedTuple):
    owner: Processed
    first: int
    audio: np.ndarray


@dataclass(frozen=True)
class Unabridged:
    """Blocks of audio whose silences must reach the model too, as when it is scored."""

    blocks: Iterable[np.ndarray]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.blocks)


def windows_of(blocks: Iterable[np.ndarray], max_seconds: float) -> Iterator[Window]:
    """Whatever its length, a recording is cut at its silences, and loses them unless `Unabridged`.

    What is then still longer than `max_seconds` is cut at pauses.
    """
    if isinstance(blocks, Unabridged):
        return split_at_pauses(blocks, max_seconds, keep_quiet=True)
    return (window for window in split_at_pauses(blocks, max_seconds) if window[1].any())


def process_recordings(
    recordings: Iterable[tuple[Key, Iterable[Window]]],
    process: Callable[[Tensor, Tensor], Sequence[Result]],
    batch_seconds: float,
    *,
    with_lanes: bool = False,
) -> Iterator[Processed[Key, Result]]:
    """Yield the recordings in the order given, as each is finished.

    `process` takes zero-padded `[rows, samples]` and the rows' lengths, and returns one result per
    row. Its batches mix the windows of neighbouring recordings. `with_lanes`, several of them share
    `batch_seconds`, and run at once.
    """
    budget = batch_seconds * SAMPLE_RATE
    unfinished: list[Processed[Key, Result]] = []
    pool: list[_Waiting] = []
    pooled = 0
    for key, windows in recordings:
        current: Processed[Key, Result] = Processed(key)
        unfinished.append(current)
        for first, audio in _until_error(windows, current):
            pool.append(_Waiting(current, first, audio))
            pooled += max(len(audio), FRAME_WIDTH)
            if pooled >= POOLED_BATCHES * budget:
                _process_pool(pool, process, budget, with_lanes)
                yield from unfinished[:-1]
                unfinished, pool, pooled = [current], [], 0
    _process_pool(pool, process, budget, with_lanes)
    yield from unfinished


def _until_error(windows: Iterable[Window], owner: Processed) -> Iterator[Window]:
    try:
        yield from windows
    except AudioError as error:
        owner.error = error.with_traceback(None)


def _process_pool(
    pool: list[_Waiting],
    process: Callable[[Tensor, Tensor], Sequence[Result]],
    budget: float,
    with_lanes: bool,
) -> None:
    def run(batch: list[int]) -> dict[int, Result]:
        return dict(zip(batch, process(*_padded([pool[n].audio for n in batch])), strict=True))

    lengths = [len(waiting.audio) for waiting in pool]
    longest = max(lengths, default=0) / SAMPLE_RATE
    lanes = count_lanes(budget / SAMPLE_RATE, longest) if with_lanes else 1
    batches = _batches(lengths, budget / lanes)
    # The largest first, so that the lanes end together.
    batches.sort(key=lambda batch: -len(batch) * lengths[batch[0]])
    results = {n: result for part in in_lanes(run, batches, lanes) for n, result in part.items()}
    for number, waiting in enumerate(pool):
        waiting.owner.results.append((waiting.first, results[number]))


def _batches(lengths: list[int], budget: float) -> list[list[int]]:
    batches: list[list[int]] = []
    width = 0
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        length = max(lengths[number], FRAME_WIDTH)
        if not batches or (len(batches[-1]) + 1) * width > budget or length < MIN_FILL * width:
            batches.append([])
            width = length
        batches[-1].append(number)
    return batches


def _padded(rows: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    lengths = [len(row) for row in rows]
    wave = np.zeros((len(rows), max(FRAME_WIDTH, *lengths)), np.float32)
    for padded, row in zip(wave, rows, strict=True):
        padded[: len(row)] = row
    return torch.from_numpy(wave), torch.tensor(lengths)
