"""The table that the experiment ends with."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from egs.ablation.design import MEL, Arm
from egs.ending import SCORES

from ziphubert.report.history import last, metrics_file, read_history

_HEADINGS = ("Front end", "Arm", "Minutes", "Dev CER", "Test CER", "Test WER", "Gain")
_NOTES = """\
Error rates are in percent: the mean over the fine-tuning seeds, with the lowest and the highest.
Minutes are those of training one recogniser on one core, with all the training behind it, at each
run's median speed."""


@dataclass(frozen=True)
class Outcome:
    arm: Arm
    minutes: float
    scores: Sequence[dict[str, dict[str, float]]]  # for each seed: set, then measure

    def rates(self, split: str, measure: str) -> list[float]:
        return [score[split][measure] for score in self.scores]

    @property
    def cer(self) -> float:
        return fmean(self.rates("test", "cer"))


def read_outcome(arm: Arm, behind: Sequence[Path], finetuning: Sequence[Path]) -> Outcome:
    minutes = sum(map(_minutes, behind)) + fmean(map(_minutes, finetuning))
    scores = [json.loads((folder / SCORES).read_text())["sets"] for folder in finetuning]
    return Outcome(arm, minutes, scores)


def table(outcomes: Sequence[Outcome]) -> str:
    scratch = [
        outcome for outcome in outcomes if not (outcome.arm.pretrained or outcome.arm.all_text)
    ]
    best = min(scratch, key=lambda outcome: outcome.cer, default=None)
    rows: list[Sequence[str]] = [_HEADINGS, ["---"] * 2 + ["---:"] * 5]
    for outcome in in_order(outcomes):
        rates = map(outcome.rates, ("dev", "test", "test"), ("cer", "cer", "wer"))
        gain = f"{1 - outcome.cer / best.cer:+.1%}" if best and best.cer else ""
        cells = [front_end(outcome.arm), outcome.arm.title, f"{outcome.minutes:.1f}"]
        rows.append([*cells, *map(_spread, rates), "reference" if outcome is best else gain])
    lines = [*(f"| {' | '.join(row)} |" for row in rows), "", _NOTES]
    if best:
        lines.append(
            "Gain is the relative fall in test CER from the best arm trained on the one hour alone "
            f"({front_end(best.arm)}: {best.arm.title})."
        )
    return "\n".join(lines)


def in_order(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return sorted(outcomes, key=lambda o: (o.arm.all_text, o.arm.preset != MEL, o.arm.pretrained))


def front_end(arm: Arm) -> str:
    return "mel" if arm.preset == MEL else "waveform"


def _minutes(folder: Path) -> float:
    """At the run's median speed, which a spell of other work on the machine does not move."""
    train = read_history(metrics_file(folder)).train
    return last(train["audio_seconds"]) / float(np.nanmedian(train["throughput"])) / 60


def _spread(rates: Sequence[float]) -> str:
    return f"{fmean(rates):.1f}" + (f" ({min(rates):.1f}–{max(rates):.1f})" if rates[1:] else "")
