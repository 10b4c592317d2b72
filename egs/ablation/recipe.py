"""Does pretraining pay? Small models on ten hours of LibriSpeech, with and without it."""

import platform
import sys
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from egs.ablation import split
from egs.ablation.chart import draw_scores
from egs.ablation.design import ARMS, SETTINGS, Arm, Design
from egs.ablation.jobs import Job, run_jobs
from egs.ablation.results import read_outcome, table
from egs.corpus import Split
from egs.ending import SCORES
from egs.options import Options
from egs.recipe import LABELS, METRICS, Recipe
from egs.stages import Stage, identity

from ziphubert.data.workers import usable_cores
from ziphubert.errors import UserError, require
from ziphubert.files import write_text
from ziphubert.settings import as_flags, flag

RESULTS, PLOT, CHART = "results.md", "results.png", "scores.png"
_OPTIONS = ("recipe", "audio", "stage", "stop_stage", "work_dir", "nproc")
_RESULT_OF = {"label": LABELS, "pretrain": METRICS, "finetune": METRICS, "decode": SCORES}


class Ablation(Recipe):
    takes = ("audio",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        for field in fields(options):
            require(
                field.name in _OPTIONS or getattr(options, field.name) == field.default,
                f"the ablation recipe takes no {flag(field.name)}; "
                f"it reads its settings from {self.work / SETTINGS}",
            )
        if options.audio is None:
            raise UserError("the ablation recipe needs --audio FOLDER, a copy of LibriSpeech")
        inner = options.audio / "LibriSpeech"
        self.corpus = (inner if inner.is_dir() else options.audio).resolve()
        for part in split.PARTS:
            require((self.corpus / part).is_dir(), f"{options.audio}: has no folder {part}")
        self.design = Design(self.work / SETTINGS)
        self.all_text = self.work / "manifests-all-text"

    def prepare_stages(self) -> Iterator[Stage]:
        audio = self.work / "audio"
        utterances = split.read_corpus(self.corpus / part for part in split.PARTS)
        texts = self.transcripts_file(split.transcripts(utterances))
        audio.mkdir(parents=True, exist_ok=True)
        for part in split.PARTS:  # links, which leave out the corpus's other parts
            (audio / part).unlink(missing_ok=True)
            (audio / part).symlink_to(self.corpus / part)
        yield self.folder_stage(audio, texts)
        texts = self.transcripts_file(split.transcripts(utterances, all_text=True), "all-text")
        yield self.folder_stage(audio, texts, self.all_text)

    def stages(self) -> Iterator[Stage]:
        options = self.options
        if options.stop_stage >= 1:
            yield from self.prepare_stages()
        if options.stop_stage < 2:
            return
        yield self._labelling(ARMS[0])
        if options.stop_stage < 3:
            return
        jobs = self.jobs()
        run_jobs(jobs, options.stage, options.nproc or usable_cores(), self._write_results)
        if options.stop_stage < 5:
            return
        runs = [self._pretrained(arm) for arm in ARMS if arm.pretrained]
        runs += [self._finetuned(arm, self.design.seeds[0]) for arm in ARMS]
        command = [sys.executable, "-m", "ziphubert", "report", *runs, "--x-axis", "time"]
        results = (self.work / RESULTS).read_text(encoding="utf-8")
        inputs = identity(results, *(job.stages[-1].inputs for job in jobs))
        yield Stage(5, "plot", [*command, "--out", self.work / PLOT], self.work, PLOT, inputs)
        print(f"\n{results}\nThis is {self.work / RESULTS}.")

    @cached_property
    def splits(self) -> dict[str, Split]:
        """Once stage 1 is done."""
        return {name: Split(self.manifests, name) for name in ("train", "dev", "test")}

    def jobs(self) -> list[Job]:
        return [job for arm in ARMS for job in self._jobs_of(arm)]

    def _jobs_of(self, arm: Arm) -> Iterator[Job]:
        """Its pretraining, and for each seed fine-tuning and decoding."""
        finetunes = self.options.stop_stage >= 4
        if (teacher := self._teaching(arm)) and not finetunes:
            return
        if teacher:
            yield self._job([self._labelling(arm), self._pretraining(arm)], teacher.folder.name)
        elif arm.pretrained:
            yield self._job([self._pretraining(arm)], None)
        for seed in self.design.seeds_of(arm) if finetunes else ():
            training, steps = self._finetuning(arm, seed), self.design.finetuning(arm, seed)
            search = {"iter": steps["max_steps"]} | self.design.values["decode"]
            folder, scored = training.folder, identity(training.inputs, self.splits["test"].text)
            decoding = self._stage(5, "decode", search, {"exp_dir": folder}, folder, scored)
            before = self._pretrained(arm).name if arm.pretrained else None
            yield self._job([training, decoding], before)

    def _job(self, stages: list[Stage], after: str | None) -> Job:
        name = stages[-1].folder.name
        wanted = [stage for stage in stages if stage.number <= self.options.stop_stage]
        return Job(name, wanted, self.work / "logs" / f"{name}.log", after)

    def _labelling(self, arm: Arm) -> Stage:
        folder = self.manifests / "labels"
        paths, inputs = {}, identity(self.splits["train"].audio, self.splits["dev"].audio)
        if teacher := self._teaching(arm):
            folder, inputs = self.work / "labels-2", teacher.inputs
            paths = {"teacher": teacher.folder}
        paths["label_dir"] = folder
        return self._stage(2, "label", self.design.labelling(arm), paths, folder, inputs)

    def _pretraining(self, arm: Arm) -> Stage:
        labels, folder = self._labelling(arm), self._pretrained(arm)
        settings, paths = self.design.pretraining(arm), {"label_dir": labels.folder}
        if teacher := self._teaching(arm):
            paths["pretrained_dir"] = teacher.folder
        return self._stage(
            3, "pretrain", settings, paths | {"exp_dir": folder}, folder, labels.inputs
        )

    def _finetuning(self, arm: Arm, seed: int) -> Stage:
        folder, settings = self._finetuned(arm, seed), self.design.finetuning(arm, seed)
        paths = {"exp_dir": folder}
        inputs = identity(self.splits["train"].text, self.splits["dev"].text)
        if arm.all_text:
            paths["manifest_dir"] = self.all_text
            inputs = identity(inputs, Split(self.all_text, "train").text)
        if arm.pretrained:
            paths["pretrained_dir"] = self._pretrained(arm)
            inputs = identity(inputs, self._pretraining(arm).inputs)
        return self._stage(4, "finetune", settings, paths, folder, inputs)

    def _teaching(self, arm: Arm) -> Stage | None:
        """The fine-tuning that makes its teacher."""
        teacher = _teacher(arm)
        return self._finetuning(teacher, self.design.seeds[0]) if teacher else None

    def _stage(
        self,
        number: int,
        command: str,
        settings: dict[str, Any],
        paths: dict[str, Path],
        folder: Path,
        inputs: str,
    ) -> Stage:
        """Settings count as input: a run that changed them midway would be of no arm at all."""
        line = [sys.executable, "-m", "ziphubert", command]
        line += as_flags({"manifest_dir": self.manifests} | paths | settings)
        inputs = identity(inputs, sorted(settings.items()))
        result, trains = _RESULT_OF[command], number in (3, 4)
        return Stage(number, command, line, folder, result, inputs, trains=trains)

    def _pretrained(self, arm: Arm) -> Path:
        return self.work / "runs" / f"{arm.name}-pretrain"

    def _finetuned(self, arm: Arm, seed: int) -> Path:
        return self.work / "runs" / f"{arm.name}-seed-{seed}"

    def _write_results(self, done: set[str]) -> None:
        """Of the arms that are complete, so the first comparison is there long before the end."""
        if self.options.stop_stage < 5:
            return
        outcomes, unfinished = [], []
        for arm in ARMS:
            folders = [self._finetuned(arm, seed) for seed in self.design.seeds_of(arm)]
            if done >= {folder.name for folder in folders}:
                behind = [self._pretrained(a) for a in (_teacher(arm), arm) if a and a.pretrained]
                behind += [teacher.folder] if (teacher := self._teaching(arm)) else []
                outcomes.append(read_outcome(arm, behind, folders))
            else:
                unfinished.append(arm.name)
        ending = f"Not finished: {', '.join(unfinished)}." if unfinished else f"![Curves]({PLOT})"
        parts = ["# Does pretraining pay?", self._conditions(), table(outcomes)]
        if outcomes:
            draw_scores(outcomes, self.work / CHART)
            parts.append(f"![Test CER of each arm]({CHART})")
        write_text(self.work / RESULTS, "\n\n".join([*parts, ending]) + "\n")

    def _conditions(self) -> str:
        train, dev, test = self.splits.values()
        sets = (train.seconds, train.seconds[train.transcribed], dev.seconds, test.seconds)
        hours = [f"{seconds.sum() / 3600:.2f}" for seconds in sets]
        steps = self.design.pretraining(ARMS[0]), self.design.finetuning(ARMS[0], 0)
        return (
            "Hours of audio: {} to pretrain on, {} to fine-tune on, {} of dev and {} of test.\n"
            "Steps of a mel model: {:,} of pretraining and {:,} of fine-tuning. Seeds: {}. "
            "Machine: {}, {} cores."
        ).format(
            *hours,
            *(settings["max_steps"] for settings in steps),
            ", ".join(map(str, self.design.seeds)),
            platform.machine(),
            usable_cores(),
        )


def _teacher(arm: Arm) -> Arm | None:
    return next((other for other in ARMS if other.name == arm.teacher), None)


RECIPE = Ablation
