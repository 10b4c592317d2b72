"""The settings of `decode` and `transcribe`."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

from ziphubert.inference.search_config import SearchConfig
from ziphubert.settings import section, setting
from ziphubert.train.selection_config import SelectionConfig

Format = Literal["text", "json", "srt"]


def _max_duration() -> float | None:
    return setting(None, "seconds of audio per batch (default: 20 on a CPU, 400 on a GPU)", above=0)


def _max_window(default: float) -> float:
    return setting(default, "seconds above which audio is cut at its pauses", low=0.5, high=300)


@dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    exp_dir: Path = setting(MISSING, "folder of a fine-tuning run, or one checkpoint")
    manifest_dir: Path = setting(
        MISSING, "folder of cut manifests; all dev and test sets are scored"
    )
    res_dir: Path | None = setting(None, "folder for the results (default: EXP_DIR)")
    bpe_model: Path | None = setting(None, "vocabulary of an icefall model; ours have their own")
    max_duration: float | None = _max_duration()
    max_window: float = _max_window(60.0)
    checkpoints: SelectionConfig = section(SelectionConfig)
    search: SearchConfig = section(SearchConfig)


@dataclass(frozen=True, kw_only=True)
class TranscribeConfig:
    model: str = setting(
        MISSING,
        "recogniser: a run's folder, a checkpoint, an export or a hub name",
        positional=True,
    )
    audio: tuple[Path, ...] = setting(MISSING, "audio files, and folders of them", positional=True)
    format: Format = setting("text", "text, json (one line per file, with word times) or srt")
    out: Path | None = setting(None, "folder for one file per recording (default: standard output)")
    channel: int | None = setting(None, "use this channel, from 1 (default: the mean)", low=1)
    overwrite: bool = setting(False, "replace files that --out has already")
    max_duration: float | None = _max_duration()
    max_window: float = _max_window(30.0)
    checkpoints: SelectionConfig = section(SelectionConfig)
    search: SearchConfig = section(SearchConfig)
