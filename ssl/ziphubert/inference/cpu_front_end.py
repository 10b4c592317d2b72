"""The waveform front end for a CPU when no gradient is wanted.

It works through two seconds of audio at a time, so its activations stay in the processor's
cache, touch no new pages and never include padding.
"""

import platform
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ziphubert.model.front_end import FirstBlock, FrontEnd, InnerBlock
from ziphubert.model.packing import Selection

CHUNK_FRAMES = 100
MIN_CHANNELS = 256  # of block 0; a narrower front end loses more to the many calls than it gains
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_gelu_ = torch.ops.aten.gelu_


def use_chunks(model: nn.Module) -> None:
    """Its parameters, and its behaviour in training and on a GPU, stay as they are."""
    for module in model.modules():
        if type(module) is FrontEnd and module.config.conv_feature_layers[0][0] >= MIN_CHANNELS:
            module.__class__ = ChunkedFrontEnd


class ChunkedFrontEnd(FrontEnd):
    def forward(
        self, wave: Tensor, samples: Tensor | None, frames: int, selection: Selection
    ) -> Tensor:
        if (
            torch.is_grad_enabled()
            or torch.is_autocast_enabled("cpu")
            or not wave.is_cpu
            or samples is None
            or len(selection.frames) < len(wave) * frames
        ):
            return super().forward(wave, samples, frames, selection)
        config, (first, *inner) = self.config, self.conv_layers
        assert isinstance(first, FirstBlock)
        convolutions = [_Convolution(cast(InnerBlock, block)) for block in inner]
        features = wave.new_zeros(len(wave), frames, config.channels)
        for row, count in enumerate(samples.tolist()):
            if (length := min(config.frames(count), frames)) < 1:
                continue
            (affine,) = first._affine_maps(wave[row : row + 1, :count], None)
            widen, start = _Product(affine.T), 0
            # Of equal lengths, since a short remainder would make inefficient products.
            for chunk in features[row, :length].tensor_split(-(-length // CHUNK_FRAMES)):
                audio = wave[row, start : start + (len(chunk) - 1) * config.hop + config.window]
                patches = F.pad(audio.unfold(0, first.kernel, first.stride), (0, 1), value=1.0)
                if first.normalises_channels:
                    x = _gelu_(first.normalised(widen(patches)))
                else:
                    x = widen(patches, gelu=True)
                for convolution in convolutions:
                    x = _gelu_(convolution(x))
                chunk.copy_(x)
                start += len(chunk) * config.hop
        return features.flatten(0, 1)


class _Rows:
    """Memory that every chunk uses again."""

    def __init__(self, width: int) -> None:
        self._memory = torch.empty(0, width, dtype=torch.float32, device="cpu")

    def __call__(self, count: int) -> Tensor:
        if count > len(self._memory):  # with room to spare: a page costs only once it is touched
            self._memory = self._memory.new_empty(2 * count, self._memory.shape[1])
        return self._memory[:count]


class _Product:
    """`x @ weight.T`. On AMD's processors oneDNN is a fifth faster than MKL, torch's choice."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.flatten(1).contiguous()
        if HAS_ONEDNN:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 256)

    def __call__(self, x: Tensor, *, gelu: bool = False) -> Tensor:
        if HAS_ONEDNN:
            after, approximation = ("gelu", "none") if gelu else ("none", "")
            return torch.ops.mkldnn._linear_pointwise(
                x, self._weight, None, after, [], approximation
            )
        y = F.linear(x, self._weight)
        return _gelu_(y) if gelu else y


class _Convolution:
    """A block on `[rows, channels]`."""

    def __init__(self, block: InnerBlock) -> None:
        self._block, self._in_pairs = block, (block.kernel, block.stride) == (3, 2)
        taps = block.conv.weight.mT  # [outputs, kernel, inputs]
        parts = (taps[:, :2], taps[:, 1:], taps[:, 0] + taps[:, 2]) if self._in_pairs else (taps,)
        self._products = [_Product(part) for part in parts]
        self._input, self._output = _Rows(2 * taps.shape[2]), _Rows(len(taps))

    def __call__(self, x: Tensor) -> Tensor:
        block = self._block
        if self._in_pairs:
            y = self._pairs(x)
        else:
            y = self._products[0](x.unfold(0, block.kernel, block.stride).mT.flatten(1))
        return block.normalised(y if block.conv.bias is None else y.add_(block.conv.bias))

    def _pairs(self, x: Tensor) -> Tensor:
        """Two outputs from five products instead of six, as in Winograd's minimal filters.

        Inputs a b c d e, of which e is the next pair's a, give
        (a − c) W₀ + b W₁ + c (W₀ + W₂) and d W₁ + (e − c) W₂ + c (W₀ + W₂).
        """
        early, late, outer = self._products
        y, width = self._output((len(x) - 1) // 2), x.shape[1]
        a, b, c, d, e = (x[n::4][: (len(y) + (n < 3)) // 2] for n in range(5))
        shared, both = outer(c), self._input(len(c))
        torch.sub(a, c, out=both[:, :width])
        both[:, width:] = b
        torch.add(early(both), shared, out=y[0::2])
        if count := len(d):
            both[:count, :width] = d
            torch.sub(e, c[:count], out=both[:count, width:])
            torch.add(late(both[:count]), shared[:count], out=y[1::2])
        return y
