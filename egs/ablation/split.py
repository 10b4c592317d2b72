"""Which utterances of LibriSpeech are for what, as a table for `ziphubert prepare`."""

import csv
import hashlib
import io
from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import NamedTuple

import soundfile

from ziphubert.data.folders import find_audio
from ziphubert.errors import UserError, require

PARTS = ("train-clean-5", "dev-clean")
TEST_SPEAKERS = frozenset({"422", "1673", "2086", "2277", "3170", "3853", "6295", "6345"})
SEED = 0
TUNING_SPEAKERS = 6
TUNING_SECONDS = 720
FINETUNING_SECONDS = 3600
LONGEST_SECONDS = 20  # of an utterance in either, so that `finetune` leaves none out


class Utterance(NamedTuple):
    name: str  # speaker-chapter-number
    seconds: float
    text: str

    @property
    def speaker(self) -> str:
        return self.name.partition("-")[0]


def read_corpus(folders: Iterable[Path]) -> list[Utterance]:
    files = find_audio(folders)
    texts = {
        name: text
        for chapter in {file.parent for file in files}
        for path in chapter.glob("*.trans.txt")
        for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        for name, _, text in [line.partition(" ")]
    }
    utterances: dict[str, Utterance] = {}
    for file in files:
        require(texts.get(file.stem), f"{file}: has no line in its folder's .trans.txt")
        require(file.stem not in utterances, f"{file}: is there twice; keep one format")
        try:
            seconds = soundfile.info(file).duration
        except soundfile.LibsndfileError as error:
            raise UserError(f"{file}: {error.error_string}") from None
        utterances[file.stem] = Utterance(file.stem, seconds, texts[file.stem])
    return list(utterances.values())


def choose(utterances: Sequence[Utterance]) -> dict[str, list[Utterance]]:
    """The transcribed sets, which share no speaker. Pretraining gets all but dev and test."""
    by_speaker: dict[str, list[Utterance]] = {}
    for utterance in sorted(utterances, key=lambda utterance: _lot(utterance.name)):
        by_speaker.setdefault(utterance.speaker, []).append(utterance)
    missing = sorted(TEST_SPEAKERS - by_speaker.keys(), key=int)
    require(not missing, f"dev-clean lacks the test speakers {', '.join(missing)}")
    others = [by_speaker[name] for name in sorted(by_speaker.keys() - TEST_SPEAKERS, key=_lot)]
    require(
        len(others) > TUNING_SPEAKERS,
        f"the corpus needs more than {TUNING_SPEAKERS} speakers besides those of the test set",
    )
    return {
        "train": _in_turns(others[TUNING_SPEAKERS:], FINETUNING_SECONDS),
        "dev": _in_turns(others[:TUNING_SPEAKERS], TUNING_SECONDS),
        "test": [utterance for name in TEST_SPEAKERS for utterance in by_speaker[name]],
    }


def transcripts(utterances: Sequence[Utterance], *, all_text: bool = False) -> str:
    """Those without text get a row too, or `prepare` would hold out all of dev-clean."""
    rows = {u: ("train", u.text if all_text else "") for u in sorted(utterances)}
    rows |= {u: (split, u.text) for split, chosen in choose(utterances).items() for u in chosen}
    text = io.StringIO()
    table = csv.writer(text, delimiter="\t", lineterminator="\n")
    table.writerow(["path", "speaker", "split", "text"])
    table.writerows([u.name, u.speaker, *row] for u, row in rows.items())
    return text.getvalue()


def _in_turns(speakers: Sequence[Sequence[Utterance]], seconds: float) -> list[Utterance]:
    """One utterance of each speaker after another, as many as fit."""
    turns = [utterance for turn in zip_longest(*speakers) for utterance in turn if utterance]
    turns = [utterance for utterance in turns if utterance.seconds <= LONGEST_SECONDS]
    totals = accumulate(utterance.seconds for utterance in turns)
    return [utterance for utterance, total in zip(turns, totals, strict=True) if total <= seconds]


def _lot(name: str) -> bytes:
    """A place in a random order that no version of any library changes."""
    return hashlib.sha256(f"{SEED} {name}".encode()).digest()
