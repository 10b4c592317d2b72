"""The whole network: waveform to encoder output, and the masked prediction loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ziphubert.model.config import EncoderConfig, PredictionConfig
from ziphubert.model.draws import Draws
from ziphubert.model.front_end import EPSILON, FrontEnd, standardise
from ziphubert.model.mel import MelFrontEnd, log_mel
from ziphubert.model.packing import Packing, Selection
from ziphubert.model.primitives import masked
from ziphubert.model.zipformer import Zipformer


class Masking(NamedTuple):
    frames: Tensor  # [rows, frames], true where masked; it may stop short of the audio's end
    selection: Selection  # the frames to compute: at least the visible ones
    channels: Tensor | None = None  # [rows, channels], true where zeroed


class Encoded(NamedTuple):
    output: Tensor  # [rows, frames, width]
    lengths: Tensor | None  # [rows] frames, 0 for a clip shorter than one; None without padding
    stacks: list[Tensor]
    features: Tensor  # [computed frames, channels] from the front end


class SpeechEncoder(nn.Module):
    """Front end and Zipformer. In a padded batch each row gets the output it would get alone."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        channels, width = config.front_end.channels, config.zipformer.encoder_dim[0]
        self.mask_emb = nn.Parameter(torch.rand(width))
        self.feature_extractor = (MelFrontEnd if config.front_end.is_mel else FrontEnd)(
            config.front_end
        )
        self.post_extract_proj = nn.Identity() if channels == width else nn.Linear(channels, width)
        self.encoder = Zipformer(config.zipformer)
        self.layer_norm = nn.LayerNorm(channels, EPSILON)

    def encode(
        self,
        wave: Tensor,
        samples: Tensor | None = None,
        masking: Masking | None = None,
        draws: Draws | None = None,
        *,
        normalised: bool = False,
    ) -> Encoded:
        """Encode `[rows, samples]` of 16 kHz audio, of which `samples` are real in each row.

        `normalised` says that `do_normalize` has been applied already, as it must be to a crop.
        """
        front_end = self.config.front_end
        if front_end.is_mel:
            return self.encode_fbank(*log_mel(wave, samples), masking, draws)
        if front_end.do_normalize and not normalised:
            wave = standardise(wave, samples)
        rows = wave.shape[0]
        if masking is None:
            frames = front_end.frames(wave.shape[1])
            selection = Packing.of(front_end).select_all(rows, frames, wave.device)
        else:
            frames, selection = masking.frames.shape[1], masking.selection

        features = self.feature_extractor(wave, samples, frames, selection)
        lengths = None if samples is None else front_end.frames(samples)
        return self._encode_features(features, rows, frames, lengths, masking, draws)

    def encode_fbank(
        self,
        fbank: Tensor,
        steps: Tensor | None = None,
        masking: Masking | None = None,
        draws: Draws | None = None,
    ) -> Encoded:
        """For a mel model: encode the result of `log_mel`."""
        if masking is None:
            frames, features = (fbank.shape[1] - 1) // 2, self.feature_extractor(fbank, steps)
        else:
            frames = masking.frames.shape[1]
            features = self.feature_extractor(
                fbank, steps, masking.frames, masking.selection.frames
            )
        lengths = None if steps is None else (steps - 1).clamp(min=0) // 2
        return self._encode_features(features, fbank.shape[0], frames, lengths, masking, draws)

    def _encode_features(
        self,
        features: Tensor,
        rows: int,
        frames: int,
        lengths: Tensor | None,
        masking: Masking | None,
        draws: Draws | None,
    ) -> Encoded:
        x = self.post_extract_proj(self.layer_norm(features)).float()
        if draws is not None:
            x = draws.dropout(x, self.config.dropout_input)
        x = x.view(rows, frames, -1) if masking is None else self._mask(x, masking)

        lengths = None if lengths is None else lengths.clamp(0, frames)
        # A row without a frame still needs a key to attend to, or its softmax would be NaN.
        zipformer = self.encoder if draws is None or draws.zipformer is None else draws.zipformer
        output, stacks = zipformer(x, None if lengths is None else lengths.clamp(min=1), draws)
        return Encoded(output, lengths, stacks, features)

    def _mask(self, computed: Tensor, masking: Masking) -> Tensor:
        everywhere = self.mask_emb.expand(masking.frames.numel(), -1)
        x = everywhere.index_copy(0, masking.selection.frames, computed)
        x = torch.where(
            masking.frames[:, :, None], self.mask_emb, x.view(*masking.frames.shape, -1)
        )
        return masked(x, None if masking.channels is None else ~masking.channels[:, None])


class PretrainModel(SpeechEncoder):
    """HuBERT's objective: predict the cluster of each masked frame."""

    def __init__(self, config: EncoderConfig, prediction: PredictionConfig) -> None:
        super().__init__(config)
        if prediction.num_classes is None:
            raise ValueError("num_classes must be known before the model is built")
        self.prediction = prediction
        self.final_proj = nn.Linear(config.zipformer.output_dim, prediction.num_classes)

    def logits(self, output: Tensor) -> Tensor:
        return self.final_proj(output).float() / self.prediction.logit_temp

    def forward(
        self, batch: dict[str, Tensor], draws: Draws | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The summed loss of a cropped batch, and sums to report under icefall's names.

        `batch` has `wave` (after `do_normalize`), `labels`, `mask`, the fields of a `Selection`
        and, optionally, `channel_mask`.
        """
        selection = Selection(*(batch[name] for name in Selection._fields))
        masking = Masking(batch["mask"], selection, batch.get("channel_mask"))
        encoded = self.encode(batch["wave"], None, masking, draws, normalised=True)
        logits = self.logits(encoded.output).flatten(0, 1)
        labels, mask = batch["labels"].flatten(), batch["mask"].flatten().float()
        groups = torch.stack([mask, 1 - mask])  # masked and unmasked frames

        loss_m, loss_u = (groups * F.cross_entropy(logits, labels, reduction="none")).sum(1)
        count_m, count_u = groups.sum(1)
        weight_m, weight_u = self.prediction.pred_masked_weight, self.prediction.pred_nomask_weight
        frames = count_m * (weight_m > 0) + count_u * (weight_u > 0)
        penalty = self.prediction.loss_weights[0] * frames * encoded.features.square().mean()
        loss = weight_m * loss_m + weight_u * loss_u + penalty

        with torch.no_grad():
            best, guesses = logits.max(dim=1)
            correct = (guesses == labels) & (best > logits.amin(dim=1))  # constant logits are wrong
            correct_m, correct_u = (groups * correct).sum(1)
            classes = logits.new_zeros(logits.shape[1])
            sums = {
                "frames": frames,
                "loss": loss,
                "loss_m_0": loss_m,
                "loss_u_0": loss_u,
                "loss_features_pen": penalty,
                "correct_m_0": correct_m,
                "count_m_0": count_m,
                "correct_u_0": correct_u,
                "count_u_0": count_u,
                "labels": classes.index_add(0, labels, mask),
                "guesses": classes.index_add(0, guesses, mask),
            }
        return loss, {name: value.detach() for name, value in sums.items()}
