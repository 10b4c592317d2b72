"""What all recipes share. A recipe is a subclass in `egs/<name>/recipe.py`.

A file `egs/<name>/<command>.toml` holds the recipe's settings for that command.
"""

import shlex
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from egs.corpus import Split, sources_identity
from egs.ending import SCORES, show_pretrained, show_results
from egs.options import Options
from egs.stages import Stage, identity
from ziphubert.errors import require
from ziphubert.files import write_text
from ziphubert.settings import as_text, flag

EGS = Path(__file__).parent
LOCAL = EGS.parent / "local"
LABELS = "labels.json"
METRICS = "metrics.jsonl"
EXPORTED = "export/config.json"
REFINING_NOMASK_WEIGHT = 0.3  # a recogniser's labels are worth learning where audio is heard too

Flags = Sequence[object]  # each becomes one word


class Recipe:
    default_preset = "base"
    takes: tuple[str, ...] = ()  # which of the options about a corpus it has a use for
    micro_batches_per_step: int | None = None  # over all GPUs, in the default preset's run

    def __init__(self, options: Options) -> None:
        for name in ("audio", "transcripts", "librispeech", "parts"):
            require(
                getattr(options, name) is None or name in self.takes,
                f"the recipe {options.recipe} takes no {flag(name)}; "
                "for your own recordings, use --recipe custom --audio FOLDER",
            )
        self.options = options
        self.preset = options.preset or self.default_preset
        self.work = options.work_dir or Path("work") / options.recipe
        self.manifests = self.work / "manifests"
        self.transcribed = self.manifests  # the manifests to fine-tune and decode on

    def download_stages(self) -> Iterator[Stage]:
        """Stage 0."""
        yield from ()

    def prepare_stages(self) -> Iterator[Stage]:
        """Stage 1, which leaves cuts in `self.manifests` and `self.transcribed`."""
        raise NotImplementedError

    def pretraining_manifests(self) -> Path:
        return self.manifests

    def label_flags(self, *, taught: bool) -> Flags:
        """`taught` is whether a model of this recipe makes the labels."""
        return []

    def pretrain_flags(self) -> Flags:
        """The published step stays the same on fewer GPUs."""
        if (
            not self.micro_batches_per_step
            or self.preset.removesuffix("-mel") != self.default_preset
        ):
            return []
        return ["--accum-grad", str(max(1, round(self.micro_batches_per_step / self.processes)))]

    def finetune_flags(self) -> Flags:
        return []

    def refinements(self) -> list[str]:
        """For each, what the names of its folders end in."""
        return [f"-refined-{n}" for n in range(1, self.options.refine + 1)]

    def stages(self) -> Iterator[Stage]:
        """Each is made once the one before it is done, because it depends on the results."""
        last = self.options.stop_stage
        yield from self.download_stages()
        if last < 1:
            return
        yield from self.prepare_stages()
        if last < 2:
            return
        pretrained = yield from self._pretraining_stages()
        if pretrained:
            yield from self._recogniser_stages(pretrained)

    def _pretraining_stages(self) -> Generator[Stage, None, Stage | None]:
        pretrained = None
        for iteration in range(1, self.options.iterations + 1):
            suffix = f"-{iteration}" if pretrained else ""
            yield (labels := self._label_stage(suffix, pretrained, f"iteration {iteration}"))
            if self.options.stop_stage < 3:
                return None
            yield (pretrained := self._pretrain_stage(suffix, labels))
        return pretrained

    def _label_stage(self, suffix: str, teacher: Stage | None, title: str) -> Stage:
        folder = (self.work / self.preset if teacher else self.manifests) / f"labels{suffix}"
        flags: list[object] = ["--manifest-dir", self.pretraining_manifests()]
        flags += ["--label-dir", folder, *self.label_flags(taught=teacher is not None)]
        flags += shlex.split(self.options.label_flags)
        if teacher is None:
            return self.stage(2, "label", flags, folder, LABELS, self._audio)
        # These come last: any other features or codebook are the first round's.
        flags += ["--teacher", teacher.folder, "--layer", as_text(self.options.layer)]
        flags += ["--codebook", "none", "--balanced", "0"]
        inputs = identity(self._audio, _model_identity(teacher))
        stage = self.stage(2, "label", flags, folder, LABELS, inputs)
        return replace(stage, title=f"label, {title}")

    def _pretrain_stage(self, suffix: str, labels: Stage, start: Stage | None = None) -> Stage:
        from ziphubert.labels.store import current_codebook

        flags = ["--manifest-dir", self.pretraining_manifests(), "--label-dir", labels.folder]
        flags += [*self.pretrain_flags(), "--preset", self.preset]
        inputs = identity(self._audio, current_codebook(labels.folder)["id"])
        if start is None:
            return self.training(3, "pretrain", suffix, flags, inputs)
        flags += ["--pred-nomask-weight", REFINING_NOMASK_WEIGHT]
        return _starting_from(start, self.training(3, "pretrain", suffix, flags, inputs))

    def _finetune_stage(self, suffix: str, pretrained: Stage, texts: Sequence[str]) -> Stage:
        flags = ["--manifest-dir", self.transcribed, "--pretrained-dir", pretrained.folder]
        inputs = identity(_model_identity(pretrained), *texts)
        stage = self.training(4, "finetune", suffix, [*flags, *self.finetune_flags()], inputs)
        return _starting_from(pretrained, stage) if suffix else stage

    @cached_property
    def _audio(self) -> str:
        manifests = self.pretraining_manifests()
        return identity(*(Split(manifests, split).audio for split in ("train", "dev")))

    def _recogniser_stages(self, pretrained: Stage) -> Iterator[Stage]:
        train, dev, test = (Split(self.transcribed, name) for name in ("train", "dev", "test"))
        if not len(train.transcribed):
            exported = yield from self._export_stage(pretrained, "safetensors")
            show_pretrained(pretrained.folder, exported)
            return
        if self.options.stop_stage < 4:
            return
        texts = train.text, dev.text
        yield (finetuned := self._finetune_stage("", pretrained, texts))
        for suffix in self.refinements():
            yield (labels := self._label_stage(suffix, finetuned, "by the recogniser"))
            yield (pretrained := self._pretrain_stage(suffix, labels, start=finetuned))
            yield (finetuned := self._finetune_stage(suffix, pretrained, texts))
        if self.options.stop_stage < 5:
            return
        if scored := bool(len(dev.transcribed) or len(test.transcribed)):
            data = ["--manifest-dir", self.transcribed]
            flags = [*data, "--exp-dir", finetuned.folder, *shlex.split(self.options.decode_flags)]
            inputs = identity(_model_identity(finetuned), dev.text, test.text)
            yield self.stage(5, "decode", flags, finetuned.folder, SCORES, inputs)
        exported = yield from self._export_stage(finetuned, "onnx")
        scant = train.seconds[train.transcribed].sum() < train.seconds.sum() / 2
        show_results(finetuned.folder, exported, self.options, scored=scored, little_text=scant)

    def _export_stage(self, model: Stage, form: str) -> Generator[Stage, None, Path | None]:
        if self.options.stop_stage < 6:
            return None
        out = self.work / self.preset / "export"
        flags = [model.folder, "--out", out, "--format", form]
        flags += shlex.split(self.options.export_flags)
        # The stage's record stays outside the folder, which is there to be handed on.
        yield self.stage(6, "export", flags, out.parent, EXPORTED, _model_identity(model))
        return out

    def transcripts_file(self, text: str, name: str = "transcripts") -> Path:
        """It is written only if it differs, as a new time of change would repeat stage 1."""
        path = self.work / f"{name}.tsv"
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            write_text(path, text)
        return path

    def folder_stage(self, audio: Path, transcripts: Path | None, out: Path | None = None) -> Stage:
        """Stage 1 for a folder that `ziphubert prepare` reads."""
        out = out or self.manifests
        flags = [audio, "--manifest-dir", out]
        flags += ["--transcripts", transcripts] if transcripts else []
        flags += shlex.split(self.options.prepare_flags)
        inputs = sources_identity(audio, transcripts)
        return self.stage(1, "prepare", flags, out, "train.jsonl.gz", inputs)

    def training(self, number: int, command: str, suffix: str, flags: Flags, inputs: str) -> Stage:
        folder = self.work / self.preset / f"{command}{suffix}"
        given = shlex.split(getattr(self.options, f"{command}_flags"))
        flags = [*flags, "--exp-dir", folder, *given]
        stage = self.stage(number, command, flags, folder, METRICS, inputs)
        return replace(stage, trains=True)

    def stage(
        self, number: int, command: str, flags: Flags, folder: Path, result: str, inputs: str
    ) -> Stage:
        """A stage that runs one ziphubert command, with the recipe's settings for it."""
        files = list((EGS / self.options.recipe).glob(f"{command}.toml"))
        config = ["--config", *files] if files else []
        line = [*self._launcher(number), "ziphubert", command, *config, *flags]
        settings = identity(*(file.read_text() for file in files))
        return Stage(number, command, line, folder, result, inputs, settings)

    def processes_for(self, number: int) -> int:
        return self.processes if number in (2, 3, 4) else 1

    def _launcher(self, number: int) -> list[str]:
        if (count := self.processes_for(number)) == 1:
            return [sys.executable, "-m"]
        torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        return [sys.executable, "-m", *torchrun, "-m"]

    @cached_property
    def processes(self) -> int:
        if self.options.nproc:
            return self.options.nproc
        import torch

        return max(1, torch.cuda.device_count())


def _starting_from(model: Stage, stage: Stage) -> Stage:
    """The flag comes last, as any starting point that the user gives is the first round's."""
    return replace(stage, command=[*stage.command, "--pretrained-dir", model.folder])


def _model_identity(stage: Stage) -> str:
    """The last line of its metrics, which changes with more training and with another run."""
    lines = (stage.folder / METRICS).read_bytes().rstrip()
    return identity(stage.inputs, lines.rpartition(b"\n")[2])
