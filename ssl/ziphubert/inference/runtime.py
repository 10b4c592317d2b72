"""Any model's encoder, on the runtime that its files are made for."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ziphubert.inference.cpu_front_end import use_chunks
from ziphubert.inference.onnx_graphs import OnnxEncoder
from ziphubert.model.config import EncoderConfig
from ziphubert.model.heads import Recogniser
from ziphubert.model.hubert import SpeechEncoder
from ziphubert.train.models import StoredModel
from ziphubert.train.precision import autocast
from ziphubert.train.ranks import local_device

Layers = Sequence[int | None]  # stacks, counted from 1; None is the encoder's output


class Encoder(Protocol):
    config: EncoderConfig
    device: torch.device  # of the results; the inputs may be anywhere

    def __call__(
        self, wave: Tensor, samples: Tensor, layers: Layers = (None,)
    ) -> tuple[list[Tensor], Tensor]:
        """`[rows, frames, width]` for each of `layers`, and the frames that are real in each row.

        `wave` is float32 `[rows, samples]` at 16 kHz, of which the first `samples` of a row are
        real. The caller checks `layers` against `config`.
        """


class TorchEncoder:
    """It records gradients unless the caller turns that off."""

    def __init__(self, model: torch.nn.Module) -> None:
        encoder = model.encoder if isinstance(model, Recogniser) else model
        assert isinstance(encoder, SpeechEncoder)
        self.model, self._encoder, self.config = model, encoder, encoder.config
        self.device = next(model.parameters()).device
        self._in_bfloat16 = False

    def use_bfloat16(self) -> None:
        """For the matrix products. The features stay float32."""
        self._in_bfloat16 = True
        for module in self._encoder.modules():
            if isinstance(module, torch.nn.Linear):  # or autocast would convert it for every batch
                module.bfloat16()

    def __call__(
        self, wave: Tensor, samples: Tensor, layers: Layers = (None,)
    ) -> tuple[list[Tensor], Tensor]:
        wave = F.pad(wave, (0, max(0, self.config.front_end.window - wave.shape[1])))
        # In float32 a caller's own autocast holds.
        with autocast(self.device, torch.bfloat16) if self._in_bfloat16 else nullcontext():
            encoded = self._encoder.encode(wave.to(self.device), samples.to(self.device))
        assert encoded.lengths is not None
        outputs = [encoded.output if n is None else encoded.stacks[n - 1] for n in layers]
        return outputs, encoded.lengths


def open_encoder(stored: StoredModel, device: torch.device | None = None) -> Encoder:
    """In float32, on `device` or else on the GPU if there is one. ONNX runs on the CPU."""
    if stored.graphs:
        return OnnxEncoder(stored.graphs, stored.settings)
    model = stored.build().to(device or local_device()).eval()
    use_chunks(model)
    return TorchEncoder(model)
