"""The flags of `run.sh`."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from ziphubert.cli.arguments import check_flags
from ziphubert.errors import UserError, require
from ziphubert.settings import flag, preset_names, setting

LAST_STAGE = 6


@dataclass(frozen=True)
class Options:
    recipe: str = setting("demo", "a folder of egs/; custom is for your own recordings")
    audio: Path | None = setting(None, "folder of recordings, or a corpus that you already have")
    transcripts: Path | None = setting(None, "transcripts for the custom recipe")
    librispeech: Path | None = setting(None, "LibriSpeech, for the librilight recipe")
    parts: tuple[str, ...] | None = setting(None, "parts of a corpus to use (default: all)")
    preset: str | None = setting(None, "model size (default: the recipe's)")
    stage: int = setting(
        0,
        "first stage: 0 get data, 1 prepare, 2 label, 3 pretrain, 4 fine-tune, 5 decode, 6 export",
        low=0,
        high=LAST_STAGE,
    )
    stop_stage: int = setting(LAST_STAGE, "last stage", low=0)
    iterations: int = setting(
        1, "rounds of stages 2 and 3, each labelled by the model before it", low=1, high=10
    )
    refine: int = setting(
        0, "rounds of stages 2 to 4, each taught by the recogniser before it", low=0, high=10
    )
    layer: int | None = setting(
        None, "encoder stack that later rounds cluster, from 1 (default: the middle one)", low=1
    )
    work_dir: Path | None = setting(None, "folder for all results (default: work/RECIPE)")
    nproc: int | None = setting(None, "training processes (default: one for each GPU)", low=1)
    prepare_flags: str = setting("", "more flags for `prepare`")
    label_flags: str = setting("", "more flags for `label`, in every round")
    pretrain_flags: str = setting("", "more flags for `pretrain`, as in '--max-steps 100'")
    finetune_flags: str = setting("", "more flags for `finetune`")
    decode_flags: str = setting("", "more flags for `decode`")
    export_flags: str = setting("", "more flags for `export`, as in '--format safetensors'")

    def __post_init__(self) -> None:
        require(self.stage <= self.stop_stage, "--stage is after --stop-stage")
        names = preset_names()
        require(self.preset in (None, *names), f"--preset must be one of {', '.join(names)}")
        require(
            not self.layer or self.iterations > 1 or self.refine,
            "--layer needs --refine, or --iterations 2 or more",
        )
        for command in ("prepare", "label", "pretrain", "finetune", "decode", "export"):
            try:
                words = shlex.split(getattr(self, f"{command}_flags"))
                check_flags(command, words)
            except (ValueError, UserError) as error:
                raise UserError(f"--{command}-flags: {error}") from None
            given = {word.partition("=")[0].replace("_", "-") for word in words}
            for name in map(flag, ("exp_dir", "manifest_dir", "label_dir", "out", "preset")):
                require(
                    name not in given,
                    f"--{command}-flags cannot hold {name}; run.sh has --work-dir and --preset",
                )
