"""The convolutional front end, from waveform to frames.

A block's output here is the input of its GELU, which the next block applies.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ziphubert.model.config import FrontEndConfig
from ziphubert.model.packing import Packing, Selection
from ziphubert.model.primitives import masked, scale_gradient, valid_frames
from ziphubert.model.strided import gelu_conv, product_dtype, rows_of_product

EPSILON = 1e-5


def standardise(wave: Tensor, samples: Tensor | None = None) -> Tensor:
    """Zero mean and unit variance over the first `samples` of each row."""
    valid = None if samples is None else valid_frames(samples, wave.shape[1])[:, :, 0]
    count = wave.shape[1] if samples is None else samples.clamp(min=1)[:, None]
    centred = masked(wave - masked(wave, valid).sum(1, keepdim=True) / count, valid)
    return centred * (centred.square().sum(1, keepdim=True) / count + EPSILON).rsqrt()


class _Block(nn.ModuleDict):
    """Holds its parameters under icefall's names: "0" is the convolution, "2" the normalisation."""

    def __init__(self, config: FrontEndConfig, number: int) -> None:
        inputs = config.conv_feature_layers[number - 1][0] if number else 1
        channels, kernel, stride = config.conv_feature_layers[number]
        conv = nn.Conv1d(inputs, channels, kernel, stride, bias=config.conv_bias)
        nn.init.kaiming_normal_(conv.weight)
        super().__init__({"0": conv})
        self.kernel, self.stride = kernel, stride
        self.normalises_channels = config.extractor_mode == "layer_norm"
        if self.normalises_channels:
            self["2"] = nn.ModuleDict({"1": nn.LayerNorm(channels, EPSILON)})
        elif number == 0:
            self["2"] = nn.GroupNorm(channels, channels, EPSILON)

    @property
    def conv(self) -> nn.Conv1d:
        return self["0"]  # type: ignore[return-value]

    def normalised(self, x: Tensor) -> Tensor:
        return self.get_submodule("2.1")(x.float()) if self.normalises_channels else x


class InnerBlock(_Block):
    def forward(self, x: Tensor, factors: Sequence[Tensor] = ()) -> Tensor:
        x = gelu_conv(x, self.conv.weight, self.stride, factors)
        return self.normalised(x if self.conv.bias is None else x + self.conv.bias)


class FirstBlock(_Block):
    def forward(self, patches: Tensor, weights: Tensor) -> Tensor:
        dtype = torch.bfloat16 if product_dtype(patches) == torch.bfloat16 else torch.float32
        if self.normalises_channels:
            return self.normalised(rows_of_product(patches, weights, torch.float32)).to(dtype)
        return rows_of_product(patches, weights, dtype)

    def factors(
        self, wave: Tensor, samples: Tensor | None, pieces: Tensor, row_pieces: int, size: int
    ) -> tuple[Tensor, Tensor]:
        """For the packed `pieces`, where a wave has `row_pieces` pieces of `size` patches."""
        with torch.autocast(wave.device.type, enabled=False):
            weights = self._affine_maps(wave, samples).index_select(0, pieces[:, 0] // row_pieces)
            needed = (row_pieces * size - 1) * self.stride + self.kernel
            patches = self._patches(F.pad(wave, (0, needed - wave.shape[1])))
            patches = patches.reshape(-1, size * self.kernel).index_select(0, pieces.flatten())
            patches = F.pad(patches.view(len(pieces), -1, self.kernel), (0, 1), value=1.0)
        return patches, weights

    def _patches(self, wave: Tensor) -> Tensor:
        return wave.unfold(1, self.kernel, self.stride)

    def _affine_maps(self, wave: Tensor, samples: Tensor | None) -> Tensor:
        """`[rows, kernel + 1, channels]`: each utterance's weights, with the bias as last row.

        The block is linear in its patches, so GroupNorm's mean and variance follow from the
        patches' mean and covariance, and the widest tensor of the network is never normalised.
        """
        weight = self.conv.weight[:, 0].T
        bias = weight.new_zeros(weight.shape[1]) if self.conv.bias is None else self.conv.bias
        if self.normalises_channels:
            return torch.cat([weight, bias[None]]).expand(wave.shape[0], -1, -1)

        # Speech is low-pass: for a high-pass filter the variance is a small difference of sums.
        patches, weight = self._patches(wave.double()), weight.double()
        if samples is None:
            valid, count = None, patches.shape[1]
        else:
            lengths = ((samples - self.kernel) // self.stride + 1).clamp(min=1)
            valid, count = valid_frames(lengths, patches.shape[1]), lengths[:, None, None]  # type: ignore[assignment]
        patches = masked(patches, valid).contiguous()
        mean = patches.sum(1, keepdim=True) / count
        covariance = patches.mT @ patches / count - mean.mT @ mean
        variance = (weight * (covariance @ weight)).sum(1, keepdim=True)
        gain = self.get_parameter("2.weight") * (variance + EPSILON).rsqrt()
        # GroupNorm cancels the bias. It stays in the graph so that it gets its gradient of 0.
        shift = self.get_parameter("2.bias") - (mean @ weight + 0 * bias) * gain
        return torch.cat([weight * gain, shift], dim=1).float()


class FrontEnd(nn.Module):
    def __init__(self, config: FrontEndConfig) -> None:
        super().__init__()
        self.config, self.packing = config, Packing.of(config)
        self.conv_layers = nn.ModuleList(
            (InnerBlock if number else FirstBlock)(config, number)
            for number in range(len(config.conv_feature_layers))
        )
        self.requires_grad_(config.feature_grad_mult > 0)

    def forward(
        self, wave: Tensor, samples: Tensor | None, frames: int, selection: Selection
    ) -> Tensor:
        """Float32 `[chosen frames, channels]`, for a selection among `frames` frames per row."""
        packing, (first, *inner) = self.packing, self.conv_layers
        factors = cast(FirstBlock, first).factors(
            wave, samples, selection.pieces, packing.pieces(frames), packing.patches_per_piece
        )
        x = first(*factors)
        # The network's widest tensor is cheaper to compute again than to keep.
        recomputes = not first.normalises_channels
        for number, block in enumerate(inner[: packing.overlapping_blocks - 1]):
            x = block(x, factors if recomputes and number == 0 else ())
        x = x.index_select(0, selection.kept)
        for block in inner[packing.overlapping_blocks - 1 :]:
            x = block(x)
        return scale_gradient(F.gelu(x.float()), self.config.feature_grad_mult)
