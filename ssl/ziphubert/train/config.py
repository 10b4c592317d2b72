"""The settings of the training loop. The defaults are those of the published `base` run."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from ziphubert.data.batching import BatchConfig, CropConfig, MaskConfig
from ziphubert.data.mask_config import VariedMaskConfig
from ziphubert.errors import require
from ziphubert.model.config import EncoderConfig, PredictionConfig
from ziphubert.settings import preset_names, read_preset, section, setting


@dataclass(frozen=True)
class Eden:
    """The learning-rate schedule of the Zipformer paper."""

    base_lr: float = setting(0.045, "ScaledAdam's learning rate before decay", above=0)
    lr_batches: float = setting(7500.0, "steps after which the rate starts to decay", above=0)
    lr_epochs: float = setting(10.5, "epochs after which the rate starts to decay", above=0)
    lr_hours: float | None = setting(None, "hours of audio, in place of --lr-epochs", above=0)
    warmup_batches: float = setting(5000.0, "steps of linear warm-up", low=0)
    warmup_start: float = setting(0.0, "share of the rate that warm-up starts from", low=0, high=1)

    def rate(self, step: int, epochs: float, hours: float = 0.0) -> float:
        """For step number `step` (from 1), after that many whole epochs and nominal hours."""
        age = epochs / self.lr_epochs if self.lr_hours is None else hours / self.lr_hours
        decay = ((1 + (step / self.lr_batches) ** 2) * (1 + age**2)) ** -0.25
        warmed = min(1.0, step / self.warmup_batches) if self.warmup_batches else 1.0
        return self.base_lr * decay * (self.warmup_start + (1 - self.warmup_start) * warmed)


@dataclass(frozen=True)
class PrecisionConfig:
    use_fp16: bool | None = setting(
        None, "float16 with loss scaling (with neither this nor --use-bf16, the hardware decides)"
    )
    use_bf16: bool | None = setting(None, "bfloat16")

    def __post_init__(self) -> None:
        require(not (self.use_fp16 and self.use_bf16), "choose --use-fp16 or --use-bf16, not both")


@dataclass(frozen=True)
class CheckpointConfig:
    start_epoch: int = setting(1, "N goes back to epoch-(N-1).pt, once", low=1)
    start_batch: int = setting(0, "N goes back to checkpoint-N.pt, once", low=0)
    save_every_n: int = setting(100000, "steps between step checkpoints", low=1)
    save_every_minutes: float = setting(30.0, "minutes between timed checkpoints", above=0)
    keep_last_k: int = setting(30, "step checkpoints to keep", low=1)
    keep_last_epochs: int | None = setting(None, "epoch checkpoints to keep (default: all)", low=2)
    average_period: int = setting(
        200, "steps between snapshots for the running average", low=1, change="never"
    )

    @property
    def start_name(self) -> str:
        """The checkpoint to go back to, if any."""
        if self.start_batch:
            return f"checkpoint-{self.start_batch}.pt"
        return f"epoch-{self.start_epoch - 1}.pt" if self.start_epoch > 1 else ""


@dataclass(frozen=True)
class GuardConfig:
    max_bad_steps: int = setting(5, "non-finite steps in a row that cause a roll-back", low=1)
    max_rollbacks: int = setting(3, "roll-backs to one checkpoint before the run stops", low=0)
    max_dumps: int = setting(3, "bad steps to keep for `ziphubert replay`", low=0)
    stall_timeout: float = setting(1800.0, "seconds without progress that end a rank", low=1)
    sanity_check: bool = setting(True, "try the largest batch before training")
    inf_check: bool = setting(False, "name modules with non-finite outputs or gradients (slow)")
    print_diagnostics: bool = setting(False, "print statistics of every module, and exit")


@dataclass(frozen=True)
class LogConfig:
    log_interval: int = setting(50, "steps between log lines", low=1)
    valid_interval: int = setting(3000, "steps between validations, besides epoch ends", low=1)
    tensorboard: bool = setting(True, "write TensorBoard events")


def compile_setting() -> bool:
    return setting(False, "fuse kernels with torch.compile, and on a GPU replay CUDA graphs")


@dataclass(frozen=True)
class LoopConfig:
    exp_dir: Path = setting(MISSING, "folder for checkpoints, logs and metrics")
    num_epochs: int = setting(400, "last epoch", low=1)
    max_steps: int | None = setting(None, "last step (default: no limit)", low=1)
    accum_grad: int = setting(4, "micro-batches per step and rank", low=1)
    ref_duration: float = setting(600.0, "seconds of audio per unit of batch_count", above=0)
    schedule_offset: float = setting(0.0, "batch_count that the schedules start from", low=0)
    seed: int = setting(42, "seed of all randomness", low=0, high=2**32, change="never")
    num_workers: int = setting(2, "loader processes per rank", low=0)
    compile: bool = compile_setting()
    batches: BatchConfig = section(BatchConfig)
    learning_rate: Eden = section(Eden)
    precision: PrecisionConfig = section(PrecisionConfig)
    checkpoints: CheckpointConfig = section(CheckpointConfig)
    guard: GuardConfig = section(GuardConfig)
    logging: LogConfig = section(LogConfig)


def preset_setting() -> str:
    return setting("base", f"defaults to start from: {', '.join(preset_names())}")


@dataclass(frozen=True, kw_only=True)
class PretrainConfig:
    preset: str = preset_setting()
    manifest_dir: Path = setting(MISSING, "folder of cut manifests")
    label_dir: Path | None = setting(
        None, "folder of labels (default: MANIFEST_DIR/labels, or else the cuts' custom.kmeans)"
    )
    label_rate: float | None = setting(
        None,
        "labels per second in custom.kmeans (default: 50; a label folder knows its own)",
        low=1,
        high=1000,
        change="never",
    )
    pretrained_dir: str | None = setting(
        None, "model whose weights and architecture to start from", change="never"
    )
    full_libri: bool = setting(
        True, "of LibriSpeech, use all 960 hours and not only train-clean-100", change="epoch"
    )
    training: LoopConfig = section(LoopConfig)
    model: EncoderConfig = section(EncoderConfig)
    prediction: PredictionConfig = section(PredictionConfig)
    crops: CropConfig = section(CropConfig)
    masks: VariedMaskConfig = section(VariedMaskConfig)

    def __post_init__(self) -> None:
        require(self.masks.mask_prob > 0, "--mask-prob must be above 0 for pretraining")

    @staticmethod
    def complete(given: dict[str, Any]) -> dict[str, Any]:
        """The given values over those of the pretrained model and of the preset."""
        from ziphubert.train.inherit import inherited_settings, inherits

        if not inherits(given, "pretrain"):
            return read_preset(given.get("preset", "base")) | given
        values = inherited_settings(given, "pretrain")
        # Trained weights meet the regularisers where the preset's fine-tuning does.
        offset = read_preset(values["preset"], ["finetune"]).get("schedule_offset", 0)
        return values | {"schedule_offset": given.get("schedule_offset", offset)}


@dataclass(frozen=True)
class BenchConfig:
    preset: str = preset_setting()
    rows: int = setting(8, "utterances in the micro-batch", low=1)
    seconds: float = setting(8.0, "length of each utterance", above=0)
    warmup: int = setting(1, "steps that are not timed", low=0)
    repeats: int = setting(5, "timed steps; the median is reported", low=1)
    json: bool = setting(False, "print the result as JSON")
    compile: bool = compile_setting()
    precision: PrecisionConfig = section(PrecisionConfig)
    model: EncoderConfig = section(EncoderConfig)
    prediction: PredictionConfig = section(PredictionConfig)
    masks: MaskConfig = section(MaskConfig)
