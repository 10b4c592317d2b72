"""The features that are clustered: one vector for each frame of the model."""

import warnings
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from ziphubert.data.audio import FRAME_HOP, FRAME_RATE, FRAME_WIDTH

_MFCC_HOP = FRAME_HOP // 2
_FULL_SCALE = 32768
_CEPSTRA, _LIFTER = 13, 22
_MEAN_REACH = 150  # frames on each side
_ORDER_WEIGHTS = (1.0, 3.0, 6.0)  # of cepstra, deltas and delta-deltas, for about equal spreads
_SILENCE = -60.0  # cepstrum 0 of digital silence: four deviations below the mean of speech

BALANCED = "balanced-mfcc"


class Features(Protocol):
    """A source of frame vectors."""

    description: dict[str, Any]  # plain values that identify the features, stored in the codebook
    teacher: str | None  # where to find the model again; a teacher spreads over the cores itself
    device: torch.device  # of the vectors
    width: int
    context: int  # frames of audio to add on each side of a piece of a cut
    label_piece: int  # frames; bounds the memory that a long recording takes
    sample_piece: int  # frames; short pieces spread a sample over many recordings

    def __call__(self, audio: np.ndarray) -> torch.Tensor:
        """[samples] at 16 kHz to [frames, width]."""


class Mfcc:
    """HuBERT's features: 13 Kaldi MFCCs with deltas and delta-deltas, every second 10 ms frame.

    Each frame loses its mean, so DC does not count. Kaldi's dither, one step of 16-bit audio, keeps
    digital silence next to the quietest real frames. Ours repeats every 10 ms instead of being
    random, so equal audio gets equal labels and all digital silence is a single point.
    """

    teacher: str | None = None
    device = torch.device("cpu")
    width = 39
    context = 2
    label_piece = 3000
    sample_piece = 250

    def __init__(self) -> None:
        from lhotse.features.kaldi.layers import Wav2MFCC

        self.description = {"features": "mfcc", "dither": 1.0, "rate": FRAME_RATE}
        with warnings.catch_warnings():
            # lhotse warns that whole frames differ from its own frame counts. They are the model's.
            warnings.filterwarnings("ignore", message=".*snip_edges")
            warnings.filterwarnings("ignore", message="__array_wrap__")  # from its mel filters
            self._cepstra = Wav2MFCC(snip_edges=True, high_freq=0.0)
        self._cepstra._to_spec = _power  # lhotse takes a square root first, which is slow
        # A sweep over all frequencies: a flat spectrum, and an RMS of 1.
        time = np.arange(_MFCC_HOP)
        self._dither = (np.sqrt(2) * np.cos(np.pi * time**2 / (2 * _MFCC_HOP))).astype(np.float32)

    def __call__(self, audio: np.ndarray) -> torch.Tensor:
        dither = np.tile(self._dither, len(audio) // _MFCC_HOP + 1)[: len(audio)]
        return with_deltas(self._cepstra(torch.from_numpy(audio * _FULL_SCALE + dither)[None])[0])


class BalancedMfcc(Mfcc):
    """MFCCs whose distances follow the phones more, and the voice and the microphone less.

    In HuBERT's, the deltas have too little spread to count, and Kaldi's lifter gives the noisy
    high cepstra as much as the low ones. Here half of the lifter is undone, the deltas are scaled
    up, and the cepstra lose their mean over the six seconds around them.
    """

    context = Mfcc.context + _MEAN_REACH

    def __init__(self) -> None:
        super().__init__()
        self.description["features"] = BALANCED
        lifter = 1 + _LIFTER / 2 * torch.sin(torch.pi * torch.arange(_CEPSTRA) / _LIFTER)
        self._weights = torch.outer(torch.tensor(_ORDER_WEIGHTS), lifter.rsqrt()).flatten()

    def __call__(self, audio: np.ndarray) -> torch.Tensor:
        features = super().__call__(audio)
        cepstra = features[:, :_CEPSTRA]
        heard = torch.from_numpy(audio != 0).unfold(0, FRAME_WIDTH, FRAME_HOP).any(1, keepdim=True)
        counted = F.pad(cepstra, (0, 1), value=1.0) * heard
        sums = F.avg_pool1d(counted.T, 2 * _MEAN_REACH + 1, 1, _MEAN_REACH).T
        silence = F.pad(torch.tensor([_SILENCE]), (0, _CEPSTRA - 1))
        cepstra.copy_(torch.where(heard, cepstra - sums[:, :-1] / sums[:, -1:], silence))
        return features * self._weights


def with_deltas(cepstra: torch.Tensor) -> torch.Tensor:
    """[frames at 100 Hz, n] to [frames at 50 Hz, 3 n]."""
    deltas = _deltas(cepstra)
    return torch.cat([cepstra[::2], deltas[::2], _deltas(deltas)[::2]], dim=1)


def _power(spectrum: torch.Tensor) -> torch.Tensor:
    return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)


def _deltas(values: torch.Tensor) -> torch.Tensor:
    """The slope of a line through five frames, with the first and last frame repeated."""
    padded = torch.cat([values[:1], values[:1], values, values[-1:], values[-1:]])
    return (padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])) / 10
