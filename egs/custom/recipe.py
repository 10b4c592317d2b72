"""Your own recordings. The model, the batch and the schedule follow from them and the device."""

import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from egs.corpus import Split
from egs.custom import sizing
from egs.custom.device import count_gpus, measure_device
from egs.custom.forecast import Forecast, check_disk
from egs.custom.kept_cuts import kept_cuts
from egs.options import Options
from egs.recipe import LABELS, METRICS, Flags, Recipe
from egs.stages import Stage, identity

from ziphubert.cli.arguments import check_flags, parse
from ziphubert.data.summary import length
from ziphubert.errors import UserError, require
from ziphubert.export.config import ExportConfig
from ziphubert.files import write_text
from ziphubert.settings import as_flags
from ziphubert.train.config import PretrainConfig
from ziphubert.train.finetuning_config import FinetuneConfig

_VERSION = 1  # of the files in sizing/


class Custom(Recipe):
    takes = ("audio", "transcripts")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.audio is None:
            raise UserError("the custom recipe needs --audio FOLDER")
        require(options.audio.is_dir(), f"{options.audio}: no such folder")
        self.audio = options.audio.absolute()
        self.transcripts = options.transcripts and options.transcripts.absolute()
        self._sized: dict[int, tuple[sizing.Settings, int]] = {}  # and processes, by stage

    def prepare_stages(self) -> Iterator[Stage]:
        yield self.folder_stage(self.audio, self.transcripts)
        if self.options.stop_stage >= 2:
            begun = any(self.work.glob(f"*/pretrain/{METRICS}"))
            self._kept = kept_cuts(self.manifests, self.options.prepare_flags, in_use=begun)
            self.train = Split(self._kept, "train")
            require(len(self.train.index), "the transcripts hold every recording out of train")
            self._size()
            self._check_export_flags()

    def pretraining_manifests(self) -> Path:
        return self._kept

    def label_flags(self, *, taught: bool) -> Flags:
        given = check_flags("label", shlex.split(self.options.label_flags))
        if given.get("codebook") and not taught:
            return []
        taught = taught or bool(given.get("teacher"))
        clusters = sizing.count_clusters(self.train.seconds.sum(), taught=taught)
        return ["--num-clusters", clusters, *["--balanced", 1] * (not taught and self._balances())]

    def _balances(self) -> bool:
        """Labels keep their kind on any device, as new ones would start the training afresh."""
        from ziphubert.labels.features import BALANCED
        from ziphubert.labels.store import current_codebook

        if (self.manifests / "labels" / LABELS).exists():
            return current_codebook(self.manifests / "labels").get("features") == BALANCED
        return sizing.is_small(self.preset)

    def pretrain_flags(self) -> Flags:
        return as_flags(self._sized[3][0])

    def finetune_flags(self) -> Flags:
        return as_flags(self._sized[4][0])

    def processes_for(self, number: int) -> int:
        """A small corpus cannot keep every GPU busy."""
        available = super().processes_for(number)
        return min(available, self._sized[number][1]) if number in self._sized else available

    def _check_export_flags(self) -> None:
        """So that a mistake in them shows before any training."""
        flags = ["MODEL", "--out", "OUT", "--format", "onnx"]
        flags += shlex.split(self.options.export_flags)
        export = parse(ExportConfig, flags, prog="ziphubert export", description=None)
        require(
            export.format != "icefall" or not self.preset.endswith("-mel"),
            f"icefall has no log-mel front end: for --format icefall, give --preset "
            f"{self.preset.removesuffix('-mel')}",
        )

    def _size(self) -> None:
        seconds, audio = self.train.seconds, (self.train.audio, self.options.preset)

        def size_pretraining() -> list:
            preset = self.options.preset or self._inherited_preset()
            preset = preset or sizing.choose_preset(seconds.sum() / 3600, count_gpus())
            print(f"Measuring the preset {preset} on this device", flush=True)
            device = measure_device(preset, self.processes)
            return [preset, asdict(device), sizing.size_pretraining(seconds, preset, device)]

        self.preset, facts, self._sized[3] = self._remembered(identity(audio), size_pretraining)
        device = sizing.Device(**facts)
        forecasts = [
            self._forecast(3, "pretrain" + f"-{n}" * (n > 1), seconds, device)
            for n in range(1, self.options.iterations + 1)
        ]
        texts = Split(self.transcribed, "train")
        if len(spoken := texts.seconds[texts.transcribed]):
            self._sized[4] = self._remembered(
                identity(audio, texts.text),
                lambda: sizing.size_finetuning(spoken, self.preset, device),
            )
            if self.options.stop_stage >= 4:
                forecasts.append(self._forecast(4, "finetune", spoken, device))
                for suffix in self.refinements():
                    forecasts.append(self._forecast(3, f"pretrain{suffix}", seconds, device))
                    forecasts.append(self._forecast(4, f"finetune{suffix}", spoken, device))
        print(
            f"\nPlan for {length(seconds.sum())} of audio, {length(spoken.sum())} of it with text",
            f"{'model':<11}{self.preset}, {device.parameters / 1e6:.1f}M parameters",
            f"{'device':<11}{self.processes_for(3)} x {device.name}: "
            f"{device.speed:.0f} audio seconds per second each",
            *forecasts,
            sep="\n",
        )
        if self.options.stop_stage >= 3:
            print(check_disk(forecasts, self.work), end="\n\n", flush=True)

    def _inherited_preset(self) -> str | None:
        """That of the model which pretraining starts from, whose settings must suit it."""
        from ziphubert.train.models import open_model

        given = check_flags("pretrain", shlex.split(self.options.pretrain_flags))
        model = given.get("pretrained_dir")
        return open_model(model).settings.get("preset") if model else None

    def _remembered(self, name: str, decide: Callable[[], object]) -> Any:
        """Decided once for the same data, so that a run resumes as it began, on any device."""
        path = self.work / "sizing" / f"{name}.json"
        if not path.exists():
            if self.options.stop_stage < 3:  # perhaps on a machine that will not do the training
                return decide()
            write_text(path, json.dumps({"version": _VERSION, "sizing": decide()}, indent=2))
        try:
            stored = json.loads(path.read_text())
            require(stored["version"] == _VERSION, f"{path}: is of another version; delete it")
            return stored["sizing"]
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{path}: is damaged; delete it to size the run again") from None

    def _forecast(
        self, number: int, name: str, seconds: np.ndarray, device: sizing.Device
    ) -> Forecast:
        """Parses the flags as the command will, so a mistake in them shows before any training."""
        given = self.options.pretrain_flags if number == 3 else self.options.finetune_flags
        flags = [*as_flags(self._sized[number][0]), *shlex.split(given), "--preset", self.preset]
        flags += ["--manifest-dir", str(self.manifests)]
        flags += ["--exp-dir", str(self.work / self.preset / name)]
        kind = PretrainConfig if number == 3 else FinetuneConfig
        config: Any = parse(kind, flags, prog=f"ziphubert {name.split('-')[0]}", description=None)
        return Forecast.of(name, config.training, seconds.sum(), self.processes_for(number), device)


RECIPE = Custom
