"""The arms of the experiment, and the settings of each run."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ziphubert.cli.arguments import check_flags
from ziphubert.errors import UserError, require
from ziphubert.settings import as_flags

SETTINGS = "experiment.toml"
MEL, WAVEFORM = "tiny-mel", "tiny"
DECAY_FROM = 1 / 5  # of a run, in both of Eden's factors: the rate ends at a fifth of its peak
FROZEN_SHARE = 1 / 20  # of fine-tuning, in which a new head catches up with its encoder


@dataclass(frozen=True)
class Arm:
    name: str
    title: str
    preset: str
    pretrained: bool = False
    teacher: str | None = None  # the arm whose first recogniser makes the labels, and trains on
    long: bool = False  # it spends pretraining's time on the transcribed audio as well
    all_text: bool = False  # it gets the transcripts of all the audio, to show what they are worth


# In the order in which they start, which puts the central comparison first.
ARMS = (
    Arm("mel-mfcc", "pretrained on MFCC labels", MEL, pretrained=True),
    Arm("mel-scratch", "no pretraining", MEL),
    Arm("mel-scratch-long", "no pretraining, same total compute", MEL, long=True),
    Arm("mel-second", "second iteration", MEL, pretrained=True, teacher="mel-mfcc"),
    Arm("waveform-mfcc", "pretrained on MFCC labels", WAVEFORM, pretrained=True),
    Arm("mel-all-text", "no pretraining, all audio transcribed", MEL, long=True, all_text=True),
)


class Design:
    def __init__(self, amendments: Path) -> None:
        self.values = _read(Path(__file__).with_name(SETTINGS))
        for key, value in (_read(amendments) if amendments.exists() else {}).items():
            require(key in self.values, f"{amendments}: {key} is none of {', '.join(self.values)}")
            is_table = isinstance(self.values[key], dict)
            require(
                isinstance(value, dict) == is_table,
                f"{amendments}: {key} must be {'a table' if is_table else 'a value'}",
            )
            self.values[key] = self.values[key] | value if is_table else value
        self.scale, self.seeds = self.values["scale"], self.values["seeds"]
        try:
            self._check()
        except UserError as error:
            raise UserError(f"{amendments}: {error}") from None

    def _check(self) -> None:
        steps, seeds = self.values["steps"], self.seeds
        require(len(steps) == 5, "[steps] has only pretrain, second, finetune, long and waveform")
        numbers = {"scale": self.scale} | {f"steps.{name}": steps[name] for name in steps}
        for table in ("pretrain", "second", "finetune", "scratch", "long"):
            settings = self.values[table]
            numbers[f"{table}.max_duration"] = settings.get("max_duration", 1)
            require(
                not settings.keys() & {"max_steps", "num_epochs"},
                f"[{table}] takes its length from [steps] and scale",
            )
        for name, value in numbers.items():
            require(
                isinstance(value, int | float) and 0 < value < math.inf,
                f"{name} must be a number above 0, not {value!r}",
            )
        require(
            isinstance(seeds, list)
            and 0 < len(seeds) == len({seed for seed in seeds if isinstance(seed, int)}),
            "seeds must be a list of different whole numbers",
        )
        check_flags("decode", as_flags(self.values["decode"]))
        for arm in ARMS:
            check_flags("finetune", as_flags(self.finetuning(arm, seeds[0])))
            if arm.pretrained:
                check_flags("label", as_flags(self.labelling(arm)))
                check_flags("pretrain", as_flags(self.pretraining(arm)))

    def seeds_of(self, arm: Arm) -> list[int]:
        return self.seeds[:1] if arm.all_text else self.seeds

    def labelling(self, arm: Arm) -> dict[str, Any]:
        return self.values["relabel" if arm.teacher else "label"]

    def pretraining(self, arm: Arm) -> dict[str, Any]:
        settings = {"preset": arm.preset} | self.values["model"] | self.values["pretrain"]
        settings |= self.values["second"] if arm.teacher else {}
        return _lasting(self._steps(arm, "second" if arm.teacher else "pretrain"), settings)

    def finetuning(self, arm: Arm, seed: int) -> dict[str, Any]:
        steps = self._steps(arm, "long" if arm.long else "finetune")
        settings = self.values["finetune"] | {"seed": seed}
        if arm.pretrained:
            return _lasting(steps, {"freeze_encoder_steps": int(steps * FROZEN_SHARE)} | settings)
        model = {"preset": arm.preset} | self.values["model"]
        settings |= self.values["scratch"]
        settings |= self.values["long"] if arm.long and not arm.all_text else {}
        return _lasting(steps, model | settings)

    def _steps(self, arm: Arm, command: str) -> int:
        steps = self.values["steps"]
        share = steps["waveform"] if arm.preset == WAVEFORM else 1
        return max(1, round(steps[command] * share * self.scale))


def _lasting(steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    """With a schedule stretched over `steps`, so that long and short runs anneal alike."""
    return {
        "max_steps": steps,
        "num_epochs": steps,  # never the limit
        "lr_batches": f"{steps * DECAY_FROM:g}",
        "lr_hours": f"{steps * DECAY_FROM * settings['max_duration'] / 3600:g}",
        "save_every_n": steps * 4 // 5 + 1,  # where decoding's average starts
        "keep_last_epochs": 2,
        "save_every_minutes": 5,
        "num_workers": 0,  # a run keeps to one core
        "tensorboard": False,
    } | settings


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
