"""The settings of `embed`."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

from ziphubert.errors import require
from ziphubert.settings import section, setting
from ziphubert.train.selection_config import SelectionConfig

Pooling = Literal["mean", "mean-std"]


@dataclass(frozen=True, kw_only=True)
class EmbedConfig:
    model: str = setting(
        MISSING, "experiment folder, checkpoint, exported folder or hub repository", positional=True
    )
    audio: tuple[Path, ...] = setting(MISSING, "audio files, and folders of them", positional=True)
    out: Path = setting(MISSING, "folder for one .npy file per recording")
    layer: int | None = setting(None, "encoder stack, from 1 (default: the encoder's output)")
    pool: Pooling | None = setting(None, "mean or mean-std: one vector per recording")
    codebook: Path | None = setting(
        None, "write cluster ids, by the labels that `ziphubert label --teacher MODEL` made here"
    )
    channel: int | None = setting(None, "use this channel, from 1 (default: the mean)", low=1)
    overwrite: bool = setting(False, "replace files that --out has already")
    skip_existing: bool = setting(False, "keep those files and do the rest, as after a kill")
    max_duration: float | None = setting(
        None, "seconds of audio at once (default: 60 on a CPU, 400 on a GPU)", above=0
    )
    use_bf16: bool = setting(False, "compute in bfloat16: faster where that is native, less exact")
    checkpoints: SelectionConfig = section(SelectionConfig)

    def __post_init__(self) -> None:
        require(not (self.pool and self.codebook), "choose --pool or --codebook, not both")
        require(
            not (self.overwrite and self.skip_existing),
            "choose --overwrite or --skip-existing, not both",
        )
