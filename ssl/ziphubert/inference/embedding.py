"""The features of recordings of any number and length, in bounded memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ziphubert.data.audio import AudioError
from ziphubert.inference.runtime import Encoder, Layers, TorchEncoder
from ziphubert.inference.windows import Window, process_recordings
from ziphubert.labels.windowing import Windowing

# The deepest stack sees an eighth of the frames, and needs many to keep its products efficient.
BATCH_SECONDS = {"cpu": 60.0, "cuda": 400.0}

Stretch = list[Tensor]  # [frames, width] for each layer asked for


class _Piece(NamedTuple):
    recording: int
    own: slice
    error: AudioError | None = None


def embed_recordings(
    encoder: Encoder,
    recordings: Iterable[Iterable[np.ndarray]],
    layers: Layers,
    batch_seconds: float | None = None,
) -> Iterator[Iterator[Stretch]]:
    """For each recording, given as blocks of 16 kHz mono, at least one stretch of its frames.

    Read a recording's stretches before asking for the next. If its audio cannot be read they raise
    AudioError, and the other recordings go on.
    """

    @torch.no_grad()  # the tensors of inference mode could not be the input of a trained layer
    def encode(wave: Tensor, samples: Tensor) -> list[tuple[Tensor, ...]]:
        return list(zip(*encoder(wave, samples, layers)[0], strict=True))

    # Each piece goes through as a recording of its own, so no result waits for a recording's end.
    pieces = _pieces(_windowing(encoder), recordings)
    seconds = batch_seconds or BATCH_SECONDS[encoder.device.type]
    on_torchs_threads = isinstance(encoder, TorchEncoder) and encoder.device.type == "cpu"
    done = process_recordings(pieces, encode, seconds, with_lanes=on_torchs_threads)
    for _, group in itertools.groupby(done, lambda each: each.key.recording):
        yield (_own_frames(each.key, each.results) for each in group)


def embed_waves(encoder: Encoder, waves: Sequence[Tensor], layers: Layers) -> list[list[Stretch]]:
    """The same stretches from one batch, through which gradients can flow."""
    views = [list(_windowing(encoder).views(len(wave))) for wave in waves]
    seen = [wave[view.audio] for wave, some in zip(waves, views, strict=True) for view in some]
    samples = torch.tensor([len(audio) for audio in seen])
    rows = zip(*encoder(pad_sequence(seen, batch_first=True), samples, layers)[0], strict=True)
    return [[[layer[view.own] for layer in next(rows)] for view in some] for some in views]


def _windowing(encoder: Encoder) -> Windowing:
    return Windowing.of_model(encoder.config.front_end.hop, encoder.config.front_end.window)


def _pieces(
    windowing: Windowing, recordings: Iterable[Iterable[np.ndarray]]
) -> Iterator[tuple[_Piece, list[Window]]]:
    for number, blocks in enumerate(recordings):
        try:
            for audio, own in windowing.stream(blocks):
                yield _Piece(number, own), [(0, audio)]
        except AudioError as error:
            yield _Piece(number, slice(0), error.with_traceback(None)), []


def _own_frames(piece: _Piece, results: list[tuple[int, tuple[Tensor, ...]]]) -> Stretch:
    if piece.error:
        raise piece.error
    ((_, layers),) = results
    return [layer[piece.own] for layer in layers]
