"""The settings of fine-tuning. Where they differ from pretraining's, the presets say so."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from ziphubert.asr.token_config import TokenConfig
from ziphubert.data.mask_config import VariedMaskConfig
from ziphubert.errors import require
from ziphubert.model.config import EncoderConfig
from ziphubert.model.head_config import HeadConfig
from ziphubert.settings import preset_names, read_preset, section, setting
from ziphubert.train.config import LoopConfig


@dataclass(frozen=True)
class LossConfig:
    prune_range: int = setting(5, "tokens that the pruned loss keeps at each frame", low=2)
    lm_scale: float = setting(0.25, "decoder-only share of the simple loss", low=0, high=1)
    am_scale: float = setting(0.0, "encoder-only share of the simple loss", low=0, high=1)
    simple_loss_scale: float = setting(0.5, "weight of the simple loss after --warm-step", low=0)
    ctc_loss_scale: float = setting(0.2, "weight of CTC beside a transducer", above=0)
    warm_step: int = setting(2000, "steps in which the pruned loss takes over", low=0)

    def __post_init__(self) -> None:
        require(self.lm_scale + self.am_scale <= 1, "--lm-scale and --am-scale add up to over 1")


@dataclass(frozen=True)
class RecogniserConfig:
    """The network and how it learns."""

    freeze_encoder_steps: int = setting(0, "first steps, in which only the heads learn", low=0)
    heads: HeadConfig = section(HeadConfig)
    losses: LossConfig = section(LossConfig)
    encoder: EncoderConfig = section(EncoderConfig)


@dataclass(frozen=True)
class UtteranceConfig:
    min_keep_size: int = setting(0, "shortest cut to use, in samples", low=0, change="epoch")
    max_keep_size: int | None = setting(
        480000, "longest cut to use, in samples, or none", low=1, change="epoch"
    )
    speed_factors: tuple[float, ...] = setting(
        (0.9, 1.0, 1.1), "speeds to draw from; 1 turns it off", low=0.5, high=2, change="epoch"
    )

    def __post_init__(self) -> None:
        require(
            self.speed_factors and all(round(f, 2) == f for f in self.speed_factors),
            "--speed-factors needs one or more numbers with at most two decimals",
        )


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig:
    preset_tables = ("finetune",)

    pretrained_dir: str | None = setting(
        None, "start from a run's folder, a checkpoint, an export or a hub name", change="never"
    )
    preset: str | None = setting(
        None, f"defaults to start from: {', '.join(preset_names())} (default: the model's)"
    )
    manifest_dir: Path = setting(MISSING, "folder of cut manifests with transcripts")
    full_libri: bool = setting(
        True, "of LibriSpeech, use all 960 hours and not only train-clean-100", change="epoch"
    )
    tokens: TokenConfig = section(TokenConfig)
    utterances: UtteranceConfig = section(UtteranceConfig)
    masks: VariedMaskConfig = section(VariedMaskConfig)
    model: RecogniserConfig = section(RecogniserConfig)
    training: LoopConfig = section(LoopConfig)

    @staticmethod
    def complete(given: dict[str, Any]) -> dict[str, Any]:
        """The given values over those of the pretrained model and of the preset."""
        from ziphubert.train.inherit import inherited_settings, inherits

        if inherits(given, "finetune"):
            return inherited_settings(given, "finetune")
        require(
            given.get("preset"),
            "give --pretrained-dir MODEL, or --preset NAME to train from scratch",
        )
        return read_preset(given["preset"], ("finetune", "scratch")) | given
